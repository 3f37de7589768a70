"""The training loop: take a batch, step, log, save, and look at the model. It reads from top to bottom."""

import copy
import logging
import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from vca_gen.data.images import BrokenImage
from vca_gen.runtime.errors import Diverged, Interrupted, UserError, side_job
from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import on_a_terminal, say
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.training.batches import Batches
from vca_gen.training.callbacks.best import COPIES, IS_COPYING, has_converged, keep_if_best
from vca_gen.training.callbacks.verdict import SCORES_AT_THE_END
from vca_gen.training.checkpoints import Checkpoints
from vca_gen.training.monitors import Monitors
from vca_gen.training.planning.plan import Plan
from vca_gen.training.planning.resuming import seen_so_far
from vca_gen.training.run_folder import BROKEN_IMAGE_MARKER
from vca_gen.training.step import TrainStep
from vca_gen.training.tracking import PLOT, RunLog, read_metrics
from vca_gen.weights.card import is_stale
from vca_gen.weights.native import checkpoints_in
from vca_gen.weights.posthoc import write_snapshot

log = logging.getLogger(__name__)

_SNAPSHOTS_A_RUN, _SECONDS_BETWEEN_LINES = 60, 30
# Left before --max-minutes for the last save and the plot, in seconds and as a share of the limit.
_SECONDS_TO_END, _SHARE_TO_END = 2, 0.02
_PREVIEW, _PLOT = "preview", "plot of the loss"
_TIMED_BAR = "training: step {n_fmt} [{elapsed}{postfix}]"
_BAR = "training {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the list of signals received. Launchers repeat a signal, so a second one does not cut the save short."""
    received: list[int] = []
    # Python lets only the main thread set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def side_job_intervals(plan: Plan) -> dict[str, int]:
    """The steps between the turns of each side job that the run has. A figure's job is named by its key in the log."""
    config = plan.config
    every = {
        "val_loss": config.val_every if plan.held_out is not None else 0,
        config.score_key: config.score_every if config.score_ref or config.keep_best else 0,
        _PREVIEW: config.sample_every,
        _PLOT: config.ckpt_every,
    }
    return {job: steps for job, steps in every.items() if steps}


def side_jobs_at(step: int, end: int, intervals: Mapping[str, int]) -> list[str]:
    """The side jobs that are due after a step. The last step gets them all."""
    return [job for job, steps in intervals.items() if step == end or step % steps == 0]


def _preview_path(folder: Path, step: int) -> Path:
    return folder / "samples" / f"{step:07d}.png"


def unfinished_side_jobs(folder: Path, plan: Plan) -> list[str]:
    """The side jobs that a kill left undone just after the save that the run resumes from."""
    step, plot = plan.first_step, folder / PLOT
    due = side_jobs_at(step, plan.end, side_job_intervals(plan))
    undone = set()
    if not _preview_path(folder, step).exists():
        undone.add(_PREVIEW)
    if line := next((line for line in read_metrics(folder) if line["step"] == step), None):
        figures = set(due) - {_PREVIEW, _PLOT} - line.keys()
        undone |= figures
        saved_at = checkpoints_in(folder / "checkpoints")[-1].stat().st_mtime
        # The plot comes last, and shows the figures that are made up for.
        if figures or not plot.exists() or plot.stat().st_mtime < saved_at:
            undone.add(_PLOT)
    return [job for job in due if job in undone]


class Loop:
    """Takes training steps until the run's end, logging, monitoring and saving on schedule and stopping on a signal."""

    def __init__(
        self, plan: Plan, trainer: TrainStep, monitors: Monitors, processes: Processes, folder: Path, began: float
    ) -> None:
        """`began` is when the job did, by `time.monotonic`."""
        self.plan, self.config, self.trainer, self.monitors = plan, plan.config, trainer, monitors
        self.processes, self.folder = processes, folder
        self.step = self._saved_step = plan.first_step
        """The number of steps taken so far."""
        self.end, self._began = plan.end, began
        """The last step, which comes sooner if the time runs out or the samples stop improving."""
        self._seconds_of: dict[str, float] = {}
        self._batches = Batches(plan.examples, plan.loss, plan.config, processes, range(self.step, plan.end))
        self._intervals, self._score_key = side_job_intervals(plan), plan.config.score_key
        self._survived = {"val_loss", _PLOT}
        """The side jobs that are known not to kill the process, as a lack of memory can."""
        self._saved_time = self._said_time = time.monotonic()
        self._rate_from = self.step, self._saved_time
        self._first_timed_step = self.step
        """The steps before this one compile or capture, so their time says nothing of the later ones'."""
        if trainer.speedups.warms_up:
            self._first_timed_step += CALLS_UNTIL_STEADY
        self._news = ""

    def run(self) -> None:
        config, processes = self.config, self.processes
        batches = iter(self._batches)
        with ExitStack() as stack:
            processes.on_main(lambda: self._open_log(stack))
            signals = stack.enter_context(stop_requests())
            stack.enter_context(closing(batches))
            shows_bar = processes.is_main and on_a_terminal()
            self._bar = stack.enter_context(
                tqdm(
                    total=self.end,
                    initial=self.step,
                    bar_format=_TIMED_BAR if config.max_minutes else _BAR,
                    mininterval=0.5,
                    disable=not shows_bar,
                )
            )
            if self.step:
                self._run_side_jobs(processes.on_main(lambda: unfinished_side_jobs(self.folder, self.plan)))
                self._end_if_converged()
            self._first_time = time.monotonic()
            while self.step < self.end:
                problem = None
                try:
                    batch = next(batches)
                except UserError as error:
                    problem = error
                minutes = (time.monotonic() - self._saved_time) / 60
                is_due = 0 < config.save_every_minutes < minutes
                stop, save, is_late = processes.any(bool(problem or signals), is_due, self._is_out_of_time())
                if is_late:
                    self.end = self.step + 1
                if stop:
                    self._stop(problem, signals)
                if save:
                    self._save(permanent=False)
                self.trainer(self.step, batch)
                self.step += 1
                self._after_step()

    def _after_step(self) -> None:
        config, step, end = self.config, self.step, self.end
        jobs = side_jobs_at(step, end, self._intervals)
        logs, is_milestone = self._logs_at(step), step == end or step % config.ckpt_every == 0
        if logs:
            self._write_line()
        self._bar.update()
        line_is_due = logs or time.monotonic() - self._said_time > _SECONDS_BETWEEN_LINES
        if line_is_due and self._bar.disable and self.processes.is_main and step > self._first_timed_step:
            self._say_progress()
        # Reading the count of skipped steps makes the host wait for a GPU, which it does at a log anyway.
        if logs or is_milestone or self.processes.device.type == "cpu":
            self._check_skipped_steps()
        if config.posthoc_ema and step % max(1, self.plan.end // _SNAPSHOTS_A_RUN) == 0:
            with side_job(f"EMA snapshot at step {step}"):
                card = self.plan.card.replace(step=step)
                self.processes.on_main(lambda: write_snapshot(self.folder, card, self.trainer.state()))
        if is_milestone or not self._survived.issuperset(jobs):
            self._save(permanent=is_milestone)
        self._run_side_jobs(jobs)
        self._survived.update(jobs)
        if self._score_key in jobs and self._end_if_converged():
            self._save(permanent=True)
            self._run_side_jobs([job for job in (_PREVIEW, _PLOT) if job in self._intervals and job not in jobs])
        if step == self._first_timed_step:
            self._first_time = time.monotonic()
        if logs or step == self._first_timed_step:
            self._rate_from = step, time.monotonic()

    def _is_out_of_time(self) -> bool:
        """Whether one more step must be the last, for all that follows it to end within --max-minutes."""
        config, now = self.config, time.monotonic()
        if config.max_minutes is None:
            return False
        timed_steps = self.step - self._first_timed_step
        step = (now - self._first_time) / timed_steps if timed_steps > 0 else 0
        score = self._seconds_of.get(self._score_key)
        if score is None and (self._score_key in self._intervals or config.distil):
            # A step costs about three forward passes.
            score = step * config.score_samples * config.preview_steps / (3 * config.global_batch_size)
        left = 2 * step + sum(self._seconds_of.values())
        report = SCORES_AT_THE_END * (score or 0)
        if config.keep_best:
            left += report
        if config.distil:
            left += report
        return now + left + _SECONDS_TO_END > self._began + 60 * config.max_minutes * (1 - _SHARE_TO_END)

    def _end_if_converged(self) -> bool:
        if self.config.keep_best and self.processes.on_main(lambda: has_converged(self.folder, self.config)):
            self.end = self.step
            return True
        return False

    def _logs_at(self, step: int) -> bool:
        has_figure = set(side_jobs_at(step, self.end, self._intervals)) - {_PREVIEW, _PLOT}
        return step == self.end or step % self.config.log_every == 0 or bool(has_figure)

    def _open_log(self, stack: ExitStack) -> None:
        # Drop the line that a shorter run logged only because it ended here: an uninterrupted run would not have it.
        last_kept = self.step if self._logs_at(self.step) else self.step - 1
        self._log = stack.enter_context(closing(RunLog(self.folder, self.config, self.step, last_kept)))

    def _write_line(self) -> None:
        """Writes this step's line of metrics.jsonl. Each loss is the mean since the last multiple of --log-every."""
        config, trainer, wait = self.config, self.trainer, self._batches.wait
        own = trainer.loss_totals.tolist()  # This waits for the device, so its timings are complete after it.
        all_totals, waits = zip(*self.processes.gather((own, wait.take_seconds())), strict=True)
        totals = [statistics.fmean(each) for each in zip(*all_totals, strict=True)]
        count, norm = totals.pop(1), trainer.grad_norm.item()
        if self.step % config.log_every == 0:
            trainer.loss_totals.zero_()
        since_step, since = self._rate_from
        elapsed = time.monotonic() - since
        rate = (self.step - since_step) * config.global_batch_size / elapsed
        wait.advise(max(waits), elapsed)  # Every rank waits for the slowest.
        line: dict[str, Any] = {"step": self.step}
        for name, total in zip(trainer.loss_names, totals, strict=False):
            key = name if name == "loss" else f"loss_{name}"
            line[key] = total / count if count and math.isfinite(total) else None
        line |= {
            "lr": config.lr_at(self.step - 1),
            "grad_norm": norm if math.isfinite(norm) else None,
            "skipped_steps": int(trainer.scaler.skipped),
            "epoch": self.step * config.global_batch_size / len(self.plan.examples),
            "images_per_second": round(rate, 1),
            "data_wait": round(min(1, max(waits) / elapsed), 3),
        }
        self.processes.on_main(lambda: self._log.write(line))
        # A self-weighted loss stays near 1 throughout, so its plain error is what shows progress.
        shown = "loss_error" if "loss_error" in line else "loss"
        value = math.nan if line[shown] is None else line[shown]
        self._news = f"{shown} {value:.4f}, {rate:,.0f} images/s"
        self._bar.set_postfix_str(self._news, refresh=False)

    def _say_progress(self) -> None:
        """The plain line that stands in for the bar where the output goes to a file."""
        now, (since_step, since) = time.monotonic(), self._rate_from
        left = (self.end - self.step) * (now - since) / (self.step - since_step)
        if self.config.max_minutes:
            left = min(left, max(0, self._began + 60 * self.config.max_minutes - now))
        news = filter(None, [self._news, f"{tqdm.format_interval(left)} left"])
        place = self.step if self.config.max_minutes else f"{self.step}/{self.end}"
        say(f"step {place}: {', '.join(news)}")
        self._said_time = now

    def _check_skipped_steps(self) -> None:
        streak = int(self.trainer.scaler.streak)
        if streak >= self.config.max_skipped_steps:
            self.trainer.scaler.streak.zero_()
            self._save(permanent=False)
            raise Diverged(
                f"Stopping at step {self.step}: the last {streak} steps had a loss or gradient that was not finite. "
                "None touched the weights. Look for NaN in the data, or try a lower --lr, --max-grad-norm or bf16."
            )
        if streak:
            log.warning("Skipped step %d: its loss or gradient was not finite.", self.step)

    def _save(self, permanent: bool) -> None:
        config, processes, trainer = self.config, self.processes, self.trainer
        if self.step > self._saved_step:
            card = self.plan.card.replace(step=self.step, ema_initial_share=config.ema_initial_share(self.step))
            record = self.plan.record | {
                "monitors": self.monitors.fingerprint,
                "path": {"device": processes.device.type, "path": trainer.speedups.model_dump()},
                "windows": processes.gather(trainer.loss_totals.tolist()),
                "seen": seen_so_far(self.plan.examples, config, self.step),
            }
            processes.on_main(lambda: Checkpoints(self.folder).save(card, trainer.state(), record, permanent))
            self._saved_step = self.step
            processes.on_main(lambda: (self.folder / BROKEN_IMAGE_MARKER).unlink(missing_ok=True))
        self._saved_time = time.monotonic()

    def _run_side_jobs(self, jobs: list[str]) -> None:
        """An error in one is only a warning. Every rank takes part in a figure, and the first does the rest."""
        for job in jobs:
            began = time.monotonic()
            with side_job(f"{job} at step {self.step}"):
                if job not in (_PREVIEW, _PLOT) or self.processes.is_main:
                    self._run_side_job(job)
            seconds = time.monotonic() - began
            self._seconds_of[job] = min(seconds, self._seconds_of.get(job, seconds))  # The first also loads libraries.

    def _run_side_job(self, job: str) -> None:
        config, plan, step = self.config, self.plan, self.step
        if job == _PLOT:
            weights = {term.name: term.weight for term in plan.loss.terms}
            self._log.plot(weights if plan.card.has_plain_objective and not config.distil else None)
            return
        trainer = self.trainer
        model = trainer.ema.current()
        if is_stale(config.ema_initial_share(step)):  # The weights that sampling would take.
            model = copy.deepcopy(model)
            model.load_state_dict(trainer.model.state_dict())
        denoiser = Denoiser(model, trainer.precision, Speedups(backend=trainer.speedups.backend))
        chunk = config.images_at_a_time(self.processes.count)
        if job == _PREVIEW:
            grid = self.monitors.preview(denoiser, chunk)
            save_picture(grid, _preview_path(self.folder, step), "preview")
            self._log.show(step, grid)
            return
        if job == "val_loss":
            figures = {job: self.monitors.held_out_loss(denoiser, chunk)}
        else:
            score = self.monitors.judged(self.monitors.samples(denoiser, chunk))
            figures = {job: score.distance}
            if config.keep_best:
                figures |= {COPIES: score.copies, IS_COPYING: int(score.is_copying)}
                self.processes.on_main(lambda: keep_if_best(self.folder, plan, step, trainer, score))
        if self.processes.is_main:
            if not on_a_terminal():
                say(
                    f"step {step}: "
                    + ", ".join(f"{name} {figures[name]:.5g}" for name in figures if name != IS_COPYING)
                )
            self._log.amend(step, figures)

    def _stop(self, problem: UserError | None, signals: list[int]) -> NoReturn:
        self._save(permanent=False)
        problems = [each for each in self.processes.gather(problem) if each]
        numbers = [number for own in self.processes.gather(signals) for number in own]
        if self.step and any(isinstance(each, BrokenImage) for each in problems):
            self.processes.on_main((self.folder / BROKEN_IMAGE_MARKER).touch)
        hint = f"Continue with the same command and --run-dir {self.folder}"
        if self.step:
            hint = f"Step {self.step} is saved. {hint}"
        if numbers:
            raise Interrupted(hint, numbers[0])
        raise UserError(f"{problems[0]} {hint}" if self.step else str(problems[0]))
