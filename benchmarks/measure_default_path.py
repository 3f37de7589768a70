"""Prints the speed of a training step under the default flags, over that of `vca-gen bench`'s other contenders.

Run it as `python benchmarks/measure_default_path.py`. They take turns, because a shared CPU's speed drifts by more
than they differ. It also times a flow map's step.
"""

import argparse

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

RIVALS = ("original", "softmax", "diffusers")


def against_the_others(flags, device):
    contenders, side = ("vca-auto" if flags.compile else "vca-plain", *RIVALS), flags.matrix_side
    configs = [ModelConfig.parse(shape_of(flags.model) | attention_of(each)) for each in contenders]
    steps = [
        training_step(each, config, flags.batch, device, flags.compile)
        for each, config in zip(contenders, configs, strict=True)
    ]
    matrix = torch.randn(side, side, device=device, dtype=DTYPES[resolve_precision("auto", device)])
    ours, *others, product = milliseconds_by_turns([*steps, lambda: matrix @ matrix], flags.rounds, flags.seconds)
    for rival, theirs in zip(RIVALS, others, strict=True):
        print(f"{flags.model}: {theirs / ours:.3g} times the speed of {rival}")
    rate = 3 * flags.batch * multiply_adds(configs[0]) / ours
    print(f"That is {rate / (side**3 / product):.2g} of the rate of one large matrix product")


def flow_map_over_plain(name, side, batch, rounds, device):
    def step(objective, **options):
        model = ModelConfig.parse(shape_of(name) | {"input_size": side, "flow_map": bool(objective)})
        loss = LossPlan(objective=objective, options=options)
        job = TrainingJob(model=model, precision=resolve_precision("auto", device), batch=batch, loss=loss)
        return job.step_to_time(Speedups(), batch, device)

    plain, unguided, guided = milliseconds_by_turns([step(None), step(FLOW_MAP), step(FLOW_MAP, cfg_scale=2)], rounds)
    print(f"{name}: a flow map's step takes {unguided / plain:.2f} plain ones, and {guided / plain:.2f} with guidance")


if __name__ == "__main__":
    device = default_device()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="DiT-S/2", help="The model whose steps are compared.")
    add("--batch", type=int, default=8, help="Its batch.")
    add("--rounds", type=int, default=9, help="Turns of each contender.")
    add("--seconds", type=float, default=1, help="The length of a turn.")
    add("--matrix-side", type=int, default=8192 if device.type == "cuda" else 2048, help="Of the large product.")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="Without it, every contender is eager.")
    add("--flow-map-batch", type=int, default=32, help="The batch of the flow map's SiT-Nano/1.")
    add("--flow-map-rounds", type=int, default=15, help="Turns of each of its steps.")
    flags = parser.parse_args()
    print(device_name(device))
    flow_map_over_plain("SiT-Nano/1", 8, flags.flow_map_batch, flags.flow_map_rounds, device)
    with torch._dynamo.config.patch(recompile_limit=32):
        against_the_others(flags, device)
