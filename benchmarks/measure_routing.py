"""Prints the time of a routed training step over that of a dense one, at 256 tokens and 12 blocks.

Run it as `python benchmarks/measure_routing.py`. The two take turns, each on the path that a long run would choose.
"""

from vca_gen.bench.contenders import our_training_step
from vca_gen.bench.timing import Work, seconds_by_turns
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.recipes.config import ObjectivePlan, RecipeConfig
from vca_gen.runtime.precision import device_name
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.training.speed import SpeedConfig, choose_path

_MODEL, _STEPS_OF_A_RUN, _ROUNDS = "SiT-S/2", 400_000, 40


def _step(route: bool, batch: int, processes: Processes) -> Work:
    model, plan = ModelConfig.parse(shape_of(_MODEL)), ObjectivePlan(recipes=RecipeConfig(route=route))
    path = choose_path(SpeedConfig(), model, batch, _STEPS_OF_A_RUN, processes, objective=plan).path
    return our_training_step(model, batch, SpeedConfig().on_path(path), processes.device, path.tiles, plan)


if __name__ == "__main__":
    processes = current_processes()
    batch = 256 if processes.device.type == "cuda" else 8
    steps = [_step(route, batch, processes) for route in (True, False)]
    routed, dense = seconds_by_turns(steps, _ROUNDS, processes.device)
    setting = f"{device_name(processes.device)}, {_MODEL}, batch {batch}"
    print(f"{setting}: a routed step takes {routed / dense:.2f} of a dense one's time")
