"""The training loop: step, log, look, save."""

import logging
import math
import signal
import statistics
import time
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vca_gen.data.dataset import Dataset
from vca_gen.data.images import BrokenImage
from vca_gen.diffusion.base import Batch
from vca_gen.recipes.early_head import EARLY_WEIGHT
from vca_gen.runtime.errors import Diverged, UserError, side_job
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import Progress, on_a_terminal, say
from vca_gen.runtime.renamed import renamed_argument
from vca_gen.training.batches import advice_on_waiting, default_decode_workers, training_batches
from vca_gen.training.checkpoints import Checkpoints
from vca_gen.training.config import TrainConfig
from vca_gen.training.data_wait import DataWait
from vca_gen.training.identity import seen_so_far
from vca_gen.training.monitors import Monitors
from vca_gen.training.run_folder import AWAITS_AN_IMAGE, unfinished_side_jobs
from vca_gen.training.signals import Interrupted, stop_requests
from vca_gen.training.step import TrainStep
from vca_gen.training.tracking import RunLog
from vca_gen.weights.card import ModelCard
from vca_gen.weights.posthoc import write_snapshot

log = logging.getLogger(__name__)
_SNAPSHOTS_A_RUN = 60
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"
_LINE = "step {n_fmt}/{total_fmt}: {desc}{remaining} left"


@dataclass
class Loop:
    """Takes training steps until the run's end, logging, monitoring and saving on schedule and stopping on a signal."""

    config: TrainConfig
    card: ModelCard
    examples: Dataset
    trainer: TrainStep
    monitors: Monitors
    processes: Processes
    folder: Path
    record: dict[str, Any]
    """What each checkpoint says about the run, besides its progress."""
    step: int
    """Steps taken so far."""

    def run(self, end: int) -> None:
        config, processes, start = self.config, self.processes, self.step
        self._saved_step = start
        # Monitors put as many images through the model at a time as training does.
        self._chunk = config.micro_batch_size or config.global_batch_size // processes.count
        self._survived: set[str] = set()
        processes.on_main(lambda: self._open_log(end))
        batches = self._batches(range(start, end))
        bar = Progress(
            total=end, initial=start, desc="training" if on_a_terminal() else "", bar_format=_BAR, plain_format=_LINE,
            disable=not processes.is_main, mininterval=0.5,
        )  # fmt: skip
        self._saved_time = time.monotonic()
        self._rate_from = self.step, time.monotonic()
        try:
            with stop_requests() as signals, closing(batches), bar:
                if start and (
                    owed := processes.on_main(
                        lambda: unfinished_side_jobs(self.folder, start, start == end, self.monitors)
                    )
                ):
                    self._run_side_jobs(start == end, **owed)
                while self.step < end:
                    problem = None
                    try:
                        batch = next(batches)
                    except UserError as error:
                        problem = error
                    minutes = (time.monotonic() - self._saved_time) / 60
                    stop, save = processes.any(bool(problem or signals), 0 < config.save_every_minutes < minutes)
                    if stop:
                        self._stop(problem, signals)
                    if save:
                        self._save(permanent=False)
                    self.trainer(self.step, batch)
                    self.step += 1
                    self._after_step(bar, last=self.step == end)
        finally:
            if processes.is_main:
                self._log.close()

    def _batches(self, steps: range) -> Generator[Batch, None, None]:
        config, processes, objective = self.config, self.processes, self.trainer.objective
        self._wait = DataWait(processes.device, advice_on_waiting(self.examples, objective.wants_images(steps.start)))
        decoders = config.decode_workers
        if decoders is None:
            images = len(steps) * config.global_batch_size // processes.count
            decoders = default_decode_workers(images) if config.num_workers else 0
        return training_batches(
            self.examples, objective, config, processes, steps, config.num_workers, decoders, self._wait
        )

    def _logs_at(self, step: int) -> bool:
        return step % self.config.log_every == 0 or self.monitors.due(step)

    def _open_log(self, end: int) -> None:
        start = self.step
        # Drop the line that a shorter run logged only because it ended here: an uninterrupted run would not have it.
        keeps_last = start == end or self._logs_at(start)
        self._log = RunLog(self.folder, self.config, start, lambda step: step < start or (step == start and keeps_last))

    def _after_step(self, bar: Any, last: bool) -> None:
        config, processes, step = self.config, self.processes, self.step
        bar.update()
        logs, milestone = last or self._logs_at(step), last or step % config.ckpt_every == 0
        if logs:
            line = self._losses()
            # A self-weighted loss stays near 1 throughout, so its plain error is what shows progress.
            shown = "loss_error" if "loss_error" in line else "loss"
            value = math.nan if line[shown] is None else line[shown]
            news = f"{shown} {value:.4f}, {line['images_per_second']:,.0f} images/s"
            bar.set_postfix_str(news, refresh=False)
            bar.set_description_str("training" if on_a_terminal() else f"{news}, ", refresh=False)
            bar.write_plain_line()
            processes.on_main(lambda: self._log.write(line))
        # Reading the guard makes the host wait for a GPU, which it does at a log anyway.
        if logs or milestone or processes.device.type == "cpu":
            self._check_guard()
        if config.posthoc_ema and step % max(1, bar.total // _SNAPSHOTS_A_RUN) == 0:
            with side_job(f"EMA snapshot at step {step}"):
                processes.on_main(
                    lambda: write_snapshot(self.folder, self.card.replace(step=step), self.trainer.state())
                )
        # A side job can kill the process outright, so save before each kind of job until that kind has completed once.
        kinds = {*self.monitors.figures_at(step, last)} - {"val_loss"}
        kinds |= {"preview"} if self.monitors.preview_at(step, last, self.folder) else set()
        if milestone or kinds - self._survived:
            self._save(permanent=milestone)
        self._survived |= kinds
        self._run_side_jobs(last, plots=milestone)
        if logs:
            self._rate_from = step, time.monotonic()

    def _run_side_jobs(self, last: bool, plots: bool, logged: Collection[str] = (), previews: bool = True) -> None:
        """Runs the step's held-out loss, score, preview and plot, where due. An error in one is only a warning."""
        step = self.step
        figures = self.monitors.measure(self.trainer, step, last, self._chunk, logged)
        if not self.processes.is_main:
            return
        if figures and not on_a_terminal():
            say(f"step {step}: " + ", ".join(f"{name} {value:.5g}" for name, value in figures.items()))
        if figures:
            with side_job(f"line for {' and '.join(figures)} at step {step}"):
                self._log.amend(step, figures)
        if previews and (grid := self.monitors.preview(self.trainer, step, last, self._chunk, self.folder / "samples")):
            self._log.show(step, grid)
        if plots:
            with side_job("plot of the loss"):
                added = {"loss_align": self.config.align_weight, "loss_cosine": self.config.cosine_weight}
                added["loss_early"] = EARLY_WEIGHT
                self._log.plot(added if self.card.has_plain_objective else None)

    def _losses(self) -> dict[str, Any]:
        """This step's line of metrics.jsonl. Each loss is the mean since the last multiple of --log-every."""
        own = self.trainer.loss_totals.tolist()  # This waits for the device, so its timings are complete after it.
        all_totals, waits = zip(*self.processes.gather((own, self._wait.take_seconds())), strict=True)
        totals = [statistics.fmean(each) for each in zip(*all_totals, strict=True)]
        count, norm = totals.pop(1), self.trainer.grad_norm.item()
        means = [total / count if count and math.isfinite(total) else None for total in totals]
        if self.step % self.config.log_every == 0:
            self.trainer.loss_totals.zero_()
        images = (self.step - self._rate_from[0]) * self.config.global_batch_size
        elapsed = time.monotonic() - self._rate_from[1]
        self._wait.advise(max(waits), elapsed)  # Every rank waits for the slowest.
        return {
            "step": self.step,
            **{
                name if name == "loss" else f"loss_{name}": mean
                for name, mean in zip(self.trainer.loss_names, means, strict=False)
            },
            "lr": self.config.lr_at(self.step - 1),
            "grad_norm": norm if math.isfinite(norm) else None,
            "skipped_steps": int(self.trainer.guard.skipped),
            "epoch": self.step * self.config.global_batch_size / len(self.examples),
            "images_per_second": round(images / elapsed, 1),
            "data_wait": round(min(1, max(waits) / elapsed), 3),
        }

    def _check_guard(self) -> None:
        streak = int(self.trainer.guard.streak)
        if streak >= self.config.max_skipped_steps:
            self.trainer.guard.streak.zero_()
            self._save(permanent=False)
            raise Diverged(
                f"Stopping at step {self.step}: the last {streak} steps had a loss or gradient that was not finite. "
                "None touched the weights. Look for NaN in the data, or try a lower --lr, --max-grad-norm or bf16."
            )
        if streak:
            log.warning("Skipped step %d: its loss or gradient was not finite.", self.step)

    def _stop(self, problem: UserError | None, signals: list[int]) -> None:
        self._save(permanent=False)
        outcomes = self.processes.gather((problem, signals))
        if self.step and any(isinstance(problem, BrokenImage) for problem, _ in outcomes):
            self.processes.on_main((self.folder / AWAITS_AN_IMAGE).touch)
        kept = f"Step {self.step} is saved. " if self.step else ""
        hint = f"{kept}Continue with the same command and --run-dir {self.folder}"
        problems = [problem for problem, _ in outcomes if problem]
        # A scheduler's signal also kills the decoding processes, so the error that follows is not the user's.
        if problems and not any(numbers for _, numbers in outcomes):
            raise UserError(f"{problems[0]} {hint}" if self.step else str(problems[0]))
        raise Interrupted(hint, next((numbers[0] for _, numbers in outcomes if numbers), signal.SIGTERM))

    def _save(self, permanent: bool) -> None:
        if self.step > self._saved_step:
            share = 0.0 if self.config.init_from else self.config.ema_initial_share(self.step)
            card = self.card.replace(step=self.step, ema_initial_share=share)
            record = self.record | {"windows": self.processes.gather(self.trainer.loss_totals.tolist())}
            record["seen"] = seen_so_far(self.examples, self.config, self.step)
            self.processes.on_main(lambda: Checkpoints(self.folder).save(card, self.trainer.state(), record, permanent))
            self._saved_step = self.step
            self.processes.on_main(lambda: (self.folder / AWAITS_AN_IMAGE).unlink(missing_ok=True))
        self._saved_time = time.monotonic()


@renamed_argument(windows="totals")
def restore_loss_totals(trainer: TrainStep, totals: list[list[float]], processes: Processes) -> None:
    """Restores each rank's running loss totals. If the number of processes has changed, every rank takes their mean."""
    saved = torch.tensor(totals, dtype=torch.float64)
    trainer.loss_totals[: saved.shape[1]].copy_(
        saved[processes.rank] if len(saved) == processes.count else saved.mean(0)
    )
