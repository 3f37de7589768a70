"""Saves the run's checkpoints, and stops a run whose steps are no longer finite."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack

from vca_gen.data.images import BrokenImage
from vca_gen.runtime.errors import Diverged, UserError
from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.checkpoints import Checkpoints
from vca_gen.training.planning.resuming import seen_so_far
from vca_gen.training.run_folder import BROKEN_IMAGE_MARKER

log = logging.getLogger(__name__)
# A checkpoint has the weights, their average and two moments, and is copied, summed and written at about this rate.
_BYTES_A_PARAMETER, SAVED_BYTES_A_SECOND = 16, 2e8


class Saving(Callback):
    """Saves a checkpoint that stays every --ckpt-every steps and at the end, and a rolling one as time passes.

    It also saves before the first turn of each of the `risky` callbacks, which a lack of memory could kill.
    """

    title, is_essential = "checkpoint", True

    def __init__(self, run: Run, risky: Sequence[Callback]) -> None:
        super().__init__(run)
        self.every, self._risky = self.config.ckpt_every, risky
        self._saved_step = self._kept_step = self.schedule.step

    def start(self, stack: ExitStack) -> None:
        self._saved_at = time.monotonic()

    def expected_seconds(self) -> float:
        return self.run.plan.parameters * _BYTES_A_PARAMETER / SAVED_BYTES_A_SECOND

    def is_pending(self) -> bool:
        step = self.schedule.step
        if self.is_due():
            return step > self._kept_step
        return step > self._saved_step and any(not each.has_had_a_turn and each.is_due() for each in self._risky)

    def is_overdue(self) -> bool:
        return 0 < 60 * self.config.save_every_minutes < time.monotonic() - self._saved_at

    def __call__(self) -> None:
        self.save(permanent=self.is_due())

    def save(self, permanent: bool) -> None:
        run, processes, step = self.run, self.processes, self.schedule.step
        if step > (self._kept_step if permanent else self._saved_step):
            plan, trainer = run.plan, run.trainer
            record = plan.record_now() | {
                "folder": str(run.folder.resolve()),
                "monitors": run.fingerprint,
                # The speed-ups, under the key that checkpoints have always had for them.
                "path": {"device": processes.device.type, "path": trainer.speedups.model_dump()},
                "windows": processes.gather(trainer.loss_totals.tolist()),
                "seen": seen_so_far(plan.examples, self.config, step),
            }

            def write() -> None:
                Checkpoints(run.folder).save(plan.card_now(), trainer.state(), record, plan.origin, permanent)
                (run.folder / BROKEN_IMAGE_MARKER).unlink(missing_ok=True)

            processes.on_main(write)
            self._saved_step = step
            if permanent:
                self._kept_step = step
        self._saved_at = time.monotonic()

    def on_stop(self, problems: Sequence[UserError]) -> str | None:
        self.save(permanent=False)
        step, advice = self.schedule.step, "Continue with the same command."
        if not self.config.run_dir:
            advice = f"Continue with the same command and --run-dir {self.run.folder}"
        if not step:
            return None if problems else advice
        if any(isinstance(each, BrokenImage) for each in problems):
            self.processes.on_main((self.run.folder / BROKEN_IMAGE_MARKER).touch)
        return f"Step {step} is saved. {advice}"


class DivergenceGuard(Callback):
    """Saves and stops after --max-skipped-steps steps in a row that were not finite.

    Reading that count makes the host wait for a GPU, so there it is read only at the turns of the `waiting` callbacks,
    which wait anyway.
    """

    is_part_of_a_step = True

    def __init__(self, run: Run, saving: Saving, waiting: Sequence[Callback]) -> None:
        super().__init__(run)
        self._saving, self._waiting = saving, waiting

    def is_due(self) -> bool:
        return self.processes.device.type == "cpu" or any(each.is_due() for each in self._waiting)

    def __call__(self) -> None:
        scaler, step = self.run.trainer.scaler, self.schedule.step
        streak = int(scaler.streak)
        if streak >= self.config.max_skipped_steps:
            scaler.streak.zero_()
            self._saving.save(permanent=False)
            raise Diverged(
                f"Stopping at step {step}: the last {streak} steps had a loss or gradient that was not finite. "
                "None touched the weights. Look for NaN in the data, or try a lower --lr, --max-grad-norm or bf16."
            )
        if streak:
            log.warning("Skipped step %d: its loss or gradient was not finite.", step)
