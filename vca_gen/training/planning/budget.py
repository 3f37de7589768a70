"""The time that all of a run's work will take, and the refusal of a limit that cannot be kept."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.launchers import cores_of_this_rank
from vca_gen.runtime.progress import duration
from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.planning.costs import measure_costs
from vca_gen.training.planning.plan import UnitCosts
from vca_gen.training.preparation.fitting import fitting_seconds
from vca_gen.training.preparation.own_cache import encoding_seconds, has_own_cache
from vca_gen.training.preparation.source_samples import drawing_seconds
from vca_gen.training.trials import TrainingJob

# A run ends this share of its limit early, and these seconds, which the process takes to exit.
_SHARE_TO_SPARE, _SECONDS_TO_EXIT = 0.02, 1
_SECONDS_TO_COMPILE = 30
# A limit that leaves fewer steps than this cannot be kept in any useful sense.
_FEWEST_STEPS = 2
# However long the other work takes, an automatic run trains for this share of its planned time.
_LEAST_SHARE_OF_TRAINING = 0.5
# Work that takes less than this share of the whole is not named.
_SHARE_WORTH_NAMING = 0.05


def deadline_of(began: float, minutes: float | None) -> float:
    """When the work of a job that began then must be over, by `time.monotonic`."""
    return began + 60 * minutes * (1 - _SHARE_TO_SPARE) - _SECONDS_TO_EXIT if minutes else math.inf


def deadline_of_training(run: Run, began: float, now: float) -> float:
    """As `deadline_of`, for a run whose first step comes at `now`. A run with no limit of the user's goes past its
    planned minutes where its other work would leave too few of them for training."""
    schedule, deadline = run.schedule, deadline_of(began, run.schedule.minutes)
    if schedule.planned_minutes:
        closing = schedule.side_seconds(schedule.step + 1)
        return max(deadline, now + 60 * schedule.planned_minutes * _LEAST_SHARE_OF_TRAINING + closing)
    return deadline


class Budget(NamedTuple):
    """What a run is expected to do in its time."""

    seconds: dict[str, float]
    """The time of each part of the work, by its name."""
    end: int
    """The step that it is expected to reach."""
    seconds_for_steps: float = 0
    """The time that its limit leaves for the steps, and for a self-check that speeds them up."""

    def in_words(self) -> str:
        """Such as `5.0 minutes (encoding 4.0 minutes, training 60 seconds)`."""
        total = sum(self.seconds.values())
        named = {name: own for name, own in self.seconds.items() if own > max(1, _SHARE_WORTH_NAMING * total)}
        if named.keys() <= {"training"}:
            return duration(total)
        return f"{duration(total)} ({', '.join(f'{name} {duration(own)}' for name, own in named.items())})"


def _time_the_work(run: Run) -> None:
    plan, config, processes = run.plan, run.config, run.processes

    def measure() -> UnitCosts:
        scores = config.keep_best or config.score_ref or config.distil
        autoencoder = plan.examples.autoencoder
        if scores or config.sample_every:
            with suppress(UserError):  # Whatever needs it says so.
                autoencoder = run.drawer.autoencoder
        return measure_costs(plan, processes, autoencoder, run.scorer.extractor if scores else None)

    costs = plan.costs = processes.on_main(measure)
    step = costs.step
    if plan.examples.decodes_files(with_images=False) and not has_own_cache(plan):
        images = config.global_batch_size / processes.count
        step = max(step + images * costs.encode, images * costs.read / cores_of_this_rank())
    run.schedule.pace.expected = step


def _self_check_seconds(run: Run, seconds: float) -> float:
    config, device = run.config, run.processes.device
    images = math.ceil(config.global_batch_size / run.processes.count)
    job = TrainingJob.of_run(config, run.plan.card.model, images, device)
    most = job.images_in(run.schedule.end * images, seconds, device)
    return job.self_check_seconds(most, device) if config.leaves_a_choice() else 0.0


def budget_of(run: Run, callbacks: Sequence[Callback], began: float) -> Budget:
    """Times the run's work, and raises if --max-minutes has no room for it. Every rank takes part."""
    _time_the_work(run)
    plan, schedule, processes = run.plan, run.schedule, run.processes

    def budget() -> Budget:
        seconds = {
            "planning": time.monotonic() - began,
            "encoding": encoding_seconds(plan, run.folder) / processes.count,
            "drawing the source's samples": drawing_seconds(plan, run.folder) / processes.count,
            "fitting": fitting_seconds(plan, processes),
            "compiling": _SECONDS_TO_COMPILE if run.config.compile is True else 0,
            "reading the real pictures": sum(each.preparation_seconds() for each in callbacks),
        }
        first_step, fewest = began + sum(seconds.values()), min(schedule.end, schedule.step + _FEWEST_STEPS)
        closing = schedule.side_seconds(schedule.step + 1)
        left = deadline_of_training(run, began, first_step) - first_step

        def ending_at(end: int) -> Budget:
            rest = {"training": schedule.seconds_until(end) - closing, "the closing reports": closing}
            return Budget(seconds | rest, end, left - closing)

        if run.config.max_minutes and schedule.seconds_until(fewest) > left:
            least = ending_at(fewest)
            less = "--no-keep-best --sample-every 0" if run.config.keep_best else "a smaller --image-size or model"
            raise UserError(
                f"--max-minutes {run.config.max_minutes:g} cannot be kept. With only {_FEWEST_STEPS} steps, "
                f"this run needs about {least.in_words()}. Allow more time, or ask for less work, as with {less}."
            )
        seconds["the self-check"] = _self_check_seconds(run, left - closing)
        return ending_at(schedule.last_step_within(left - seconds["the self-check"]))

    return processes.on_main(budget)
