"""Prints the time of a routed training step over that of a dense one, at 256 tokens and 12 blocks.

Run it as `python benchmarks/measure_routing.py`. The two take turns, each on the path that a long run would choose.
"""

from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.devices import device_name
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.runtime.selfcheck.decide import choose_speedups
from vca_gen.runtime.selfcheck.speedups import SpeedupConfig
from vca_gen.runtime.timing import Work, milliseconds_by_turns
from vca_gen.training.config import RunConfig
from vca_gen.training.trials import TrainingJob

_MODEL, _STEPS_OF_A_RUN, _ROUNDS = "SiT-S/2", 400_000, 40


def _step(route: bool, batch: int, processes: Processes) -> Work:
    model, device = ModelConfig.parse(shape_of(_MODEL)), processes.device
    job = TrainingJob.of_run(RunConfig(data_path="unread", route=route), model, batch, device)
    return job.step_to_time(
        choose_speedups(job, SpeedupConfig(), device, _STEPS_OF_A_RUN * batch).speedups, batch, device
    )


if __name__ == "__main__":
    processes = current_processes()
    batch = 256 if processes.device.type == "cuda" else 8
    steps = [_step(route, batch, processes) for route in (True, False)]
    routed, dense = milliseconds_by_turns(steps, _ROUNDS)
    setting = f"{device_name(processes.device)}, {_MODEL}, batch {batch}"
    print(f"{setting}: a routed step takes {routed / dense:.2f} of a dense one's time")
