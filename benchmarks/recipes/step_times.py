"""What each variant's steps cost. A machine's speed drifts between runs, so all are timed by turns, in one process."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from runs import Runs

from vca_gen.commands.parsing import layers_of
from vca_gen.models.building import fresh_model
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.timing import milliseconds_by_turns
from vca_gen.training.batches import Batches
from vca_gen.training.config import TrainConfig
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.step import TrainStep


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
    plan = plan_run(layers_of(settings, TrainConfig), None, processes)
    config, model = plan.config, fresh_model(plan.card.model, 0).to(processes.device)
    trainer = TrainStep(model, plan.loss, config, config, config.asked_speedups(processes.device))
    edges = sorted({0, plan.schedule.end} | {until for until in (config.route_until, config.align_until) if until})
    for steps in itertools.starmap(range, itertools.pairwise(edges)):
        batches = Batches(plan.examples, plan.loss, config, processes, steps, plan.schedule.is_routed)
        endless = itertools.chain.from_iterable(itertools.repeat(batches))  # A short phase is timed more than once.
        yield steps, plan.loss.wants_images(steps.start), (trainer(0, batch) for batch in endless)


def _take_step(runs: Runs, steps: Iterator[Any]) -> None:
    with runs.stored_teacher:
        next(steps)


def time_steps(runs: Runs, variants: dict[str, dict[str, Any]]) -> tuple[dict[str, list[Phase]], float]:
    """Each variant's phases under the stored teacher, and the seconds that the real one would add to a step."""
    settings = {name: runs.settings(own) | {"run_dir": runs.folder / "runs"} for name, own in variants.items()}
    phases = [(name, *phase) for name in variants for phase in _work_by_phase(settings[name])]
    works = [*(partial(_take_step, runs, steps) for *_, steps in phases), runs.run_the_real_teacher]
    *medians, teacher_seconds = (each / 1000 for each in milliseconds_by_turns(works, runs.flags.rounds, seconds=1e-9))
    timed = {name: [] for name in variants}
    for (name, steps, aligned, _), median in zip(phases, medians, strict=True):
        timed[name].append(Phase(steps, aligned, median))
    return timed, teacher_seconds
