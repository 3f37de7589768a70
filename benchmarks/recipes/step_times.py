"""What each variant's steps cost. A machine's speed drifts between runs, so all are timed by turns, in one process."""

import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from runs import Runs

from vca_gen.api.settings import over_configs
from vca_gen.models.backbone import fresh_model
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.training.batches import training_batches
from vca_gen.training.config import TrainConfig
from vca_gen.training.preparation import plan_run
from vca_gen.training.step import TrainStep

_ROUNDS = 40


@dataclass
class Phase:
    """A stretch of a run whose steps all do the same work, such as those that are routed and aligned."""

    steps: range
    aligned: bool
    seconds: float
    """Of one step, with its data loading."""


def seconds_until(step: int, phases: list[Phase], teacher_seconds: float = 0.0) -> float:
    return sum(
        len(range(phase.steps.start, min(step, phase.steps.stop))) * (phase.seconds + phase.aligned * teacher_seconds)
        for phase in phases
    )


def _work_by_phase(settings: dict[str, Any]) -> Iterator[tuple[range, bool, Iterator[Any]]]:
    processes = current_processes()
    plan = plan_run(over_configs(settings, TrainConfig), None, processes)
    config, model = plan.config, fresh_model(plan.card.model, 0).to(processes.device)
    trainer = TrainStep(model, plan.objective, config, config.on_device(processes.device))
    edges = sorted({0, plan.end} | {until for until in (config.route_until, config.align_until) if until})
    for steps in itertools.starmap(range, itertools.pairwise(edges)):
        batches = training_batches(plan.examples, plan.objective, config, processes, steps, 0)
        yield steps, plan.objective.wants_images(steps.start), (trainer(0, batch) for batch in batches)


def _seconds_of(work: Iterator[Any]) -> float:
    start = time.perf_counter()
    next(work)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_steps(runs: Runs, variants: dict[str, dict[str, Any]]) -> tuple[dict[str, list[Phase]], float]:
    """Each variant's phases under the stored teacher, and the seconds that the real one would add to a step."""
    settings = {name: runs.settings(own) | {"run_dir": runs.folder / "runs"} for name, own in variants.items()}
    phases = [(name, *phase) for name in variants for phase in _work_by_phase(settings[name])]
    teacher, rounds = (runs.run_the_real_teacher() for _ in itertools.count()), []
    for _ in Progress(range(_ROUNDS), desc="timing the steps", unit=" rounds"):
        with runs.stored_teacher:
            seconds = [_seconds_of(work) for *_, work in phases]
        rounds.append([*seconds, _seconds_of(teacher)])
    *medians, teacher_seconds = map(statistics.median, zip(*rounds, strict=True))
    timed = {name: [] for name in variants}
    for (name, steps, aligned, _), median in zip(phases, medians, strict=True):
        timed[name].append(Phase(steps, aligned, median))
    return timed, teacher_seconds
