"""Prints the speed of a training step under the default flags, over that of `vca-gen bench`'s other contenders.

Run it as `python benchmarks/measure_default_path.py`. They take turns, because a shared CPU's speed drifts by more
than they differ. It also times a flow map's step.
"""

import torch

from vca_gen.commands.contenders import attention_of, training_step
from vca_gen.diffusion.flow_map import FLOW_MAP
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.models.cost import multiply_adds
from vca_gen.runtime.devices import DTYPES, default_device, device_name, resolve_precision
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.timing import milliseconds_by_turns
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.trials import TrainingJob

CONTENDERS, BATCH = ("vca-auto", "original", "softmax", "diffusers"), 8


def against_the_others(device):
    torch._dynamo.config.recompile_limit = 32
    configs = [ModelConfig.parse(shape_of("DiT-S/2") | attention_of(each)) for each in CONTENDERS]
    steps = [training_step(each, config, BATCH, device) for each, config in zip(CONTENDERS, configs, strict=True)]
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=DTYPES[resolve_precision("auto", device)])
    ours, *others, product = milliseconds_by_turns([*steps, lambda: matrix @ matrix], 9, seconds=1)
    for contender, theirs in zip(CONTENDERS[1:], others, strict=True):
        print(f"DiT-S/2: {theirs / ours:.2f} times the speed of {contender}")
    rate = 3 * BATCH * multiply_adds(configs[0]) / ours
    print(f"That is {rate / (side**3 / product):.0%} of the rate of one large matrix product")


def flow_map_over_plain(name, side, batch, device):
    def step(objective, **options):
        model = ModelConfig.parse(shape_of(name) | {"input_size": side, "flow_map": bool(objective)})
        loss = LossPlan(objective=objective, options=options)
        job = TrainingJob(model=model, precision=resolve_precision("auto", device), batch=batch, loss=loss)
        return job.step_to_time(Speedups(), batch, device)

    plain, unguided, guided = milliseconds_by_turns([step(None), step(FLOW_MAP), step(FLOW_MAP, cfg_scale=2)], 15)
    print(f"{name}: a flow map's step takes {unguided / plain:.2f} plain ones, and {guided / plain:.2f} with guidance")


if __name__ == "__main__":
    print(device_name(default_device()))
    flow_map_over_plain("SiT-Nano/1", 8, 32, default_device())
    against_the_others(default_device())
