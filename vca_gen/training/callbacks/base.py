"""What a run's callbacks share, and the interface through which the loop gives them their turns."""

import copy
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.training.callbacks.drawing import Drawer
from vca_gen.training.callbacks.scorer import RunScorer
from vca_gen.training.data_wait import DataWait
from vca_gen.training.planning.plan import Plan
from vca_gen.training.step import TrainStep
from vca_gen.training.tracking import RunLog
from vca_gen.weights.card import is_stale


class Run:
    """One start of a run. The attributes without a value are set once the plan has been accepted."""

    trainer: TrainStep
    log: RunLog
    data_wait: DataWait

    def __init__(self, plan: Plan, processes: Processes) -> None:
        self.plan, self.config, self.schedule, self.processes = plan, plan.config, plan.schedule, processes
        self.folder: Path = plan.config.run_dir or plan.config.results_dir
        self.drawer = Drawer(plan, processes)
        self.scorer = RunScorer(self.drawer)
        self.fingerprint: dict[str, Any] = {}
        """Digests and settings of the held-out data and the reference, so that a resumed run notices a change."""

    def denoiser_of(self, weights: Mapping[str, Tensor]) -> Denoiser:
        """Calls a model with other weights of this run."""
        model = copy.deepcopy(self.trainer.ema.current())
        model.load_state_dict(weights)
        return self.denoiser(model)

    def denoiser(self, model: Backbone | None = None) -> Denoiser:
        """Calls that model as training computes. By default it has the weights that sampling would take now."""
        trainer = self.trainer
        if model is None:
            if is_stale(self.config.ema_initial_share(self.schedule.step)):
                return self.denoiser_of(trainer.model.tensors())
            model = trainer.ema.current()
        return Denoiser(model, trainer.precision, Speedups(backend=trainer.speedups.backend))


class Callback:
    """Work between a run's steps. It is due every `every` steps and after the last. Every rank gives it its turns."""

    title = ""
    """What it makes, for the plan and for the warning that it failed."""
    files: tuple[str, ...] = ()
    """What it adds to the run's folder, beyond what every run writes."""
    every = 0
    is_essential = False
    """Whether an error in it ends the run. Otherwise that is only a warning."""
    is_part_of_a_step = False
    """Whether its time counts as the steps' own."""
    closes_the_run = False
    """Whether it comes only after the last step's other callbacks, when Ctrl-C can no longer lose anything."""

    def __init__(self, run: Run) -> None:
        self.run, self.config, self.schedule, self.processes = run, run.config, run.schedule, run.processes
        self.done_at: int | None = self.schedule.step
        """The step of its last turn."""
        self._quickest_turn: float | None = None

    def check(self) -> None:
        """Called before any of the run's work. It raises if its own cannot be done, and may end the schedule."""

    def start(self, stack: ExitStack) -> None:
        """Prepares for the first step. `stack` is closed when the run ends."""

    def __call__(self) -> None:
        """One turn."""
        raise NotImplementedError

    def on_stop(self, problems: Sequence[UserError]) -> str | None:
        """Called where a signal or a problem with the data stops the run. It may return advice for the user."""
        return None

    def is_due(self) -> bool:
        if self.closes_the_run:
            return self.schedule.is_over
        return self.schedule.is_last or bool(self.every and self.schedule.step % self.every == 0)

    def is_overdue(self) -> bool:
        """Whether this rank's clock asks for a turn. It gets one if any rank's does."""
        return False

    def was_left_undone(self) -> bool:
        """For a resumed run, at a step where it was due: whether the run's folder lacks what it makes."""
        return False

    def preparation_seconds(self) -> float:
        """The time that `start` is expected to take."""
        return 0.0

    def expected_seconds(self) -> float:
        """The time that a turn is expected to take, before any has been timed."""
        return 0.0

    @property
    def has_had_a_turn(self) -> bool:
        return self._quickest_turn is not None

    def is_pending(self) -> bool:
        return self.done_at != self.schedule.step and self.is_due()

    def take_turn(self) -> None:
        self.done_at = step = self.schedule.step
        if self.is_part_of_a_step:
            return self()
        began = time.monotonic()
        with nullcontext() if self.is_essential else side_job(f"{self.title} at step {step}"):
            self()
        seconds = time.monotonic() - began
        self.schedule.pace.set_aside(seconds)
        self._quickest_turn = min(seconds, self._quickest_turn or seconds)  # The first also loads libraries.

    def seconds_until(self, end: int) -> float:
        """The time of its remaining turns, if the run ended at that step."""
        earlier_turns = max(0, (end - 1) // self.every - self.schedule.step // self.every) if self.every else 0
        seconds = self.expected_seconds() if self._quickest_turn is None else self._quickest_turn
        return (earlier_turns + 1) * seconds


class ClosingReport(Callback):
    """A callback that comes once, when the run is over. The first of its `files` is written last, and marks it done."""

    closes_the_run = True

    def start(self, stack: ExitStack) -> None:
        self.processes.on_main(lambda: (self.run.folder / self.files[0]).unlink(missing_ok=True))

    def was_left_undone(self) -> bool:
        return not (self.run.folder / self.files[0]).exists()
