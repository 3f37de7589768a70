"""The run's lines of metrics.jsonl, and the bar or the plain lines that show its progress."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from tqdm import tqdm

from vca_gen.runtime.progress import on_a_terminal, say
from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.tracking import RunLog, read_metrics

_SECONDS_BETWEEN_LINES = 30
_TIMED_BAR = "training: step {n_fmt} [{elapsed}{postfix}]"
_BAR = "training {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class Measurement(Callback):
    """A callback that adds figures to its step's line of the log. Its title is the key of the first."""

    def add_to_the_log(self, figures: dict[str, float], words: str | None) -> None:
        """Also shows the `words`, if there are any."""
        if self.processes.is_main:
            if words:
                say(f"step {self.schedule.step}: {words}")
            self.run.log.amend(self.schedule.step, figures)

    def was_left_undone(self) -> bool:
        lines = [line for line in read_metrics(self.run.folder) if line["step"] == self.schedule.step]
        return bool(lines) and self.title not in lines[0]


class LogLine(Callback):
    """Writes a line of metrics.jsonl every --log-every steps, and at each step that has a measurement."""

    is_part_of_a_step = True

    def __init__(self, run: Run, measurements: Sequence[Measurement]) -> None:
        super().__init__(run)
        self.every, self._measurements = self.config.log_every, measurements
        self.news = ""
        """The latest loss and speed, in words."""

    def is_due(self) -> bool:
        return super().is_due() or any(each.is_due() for each in self._measurements)

    def start(self, stack: ExitStack) -> None:
        run, step = self.run, self.schedule.step

        def open_log() -> None:
            # Drop the line that a shorter run logged only because it ended here: an uninterrupted run has none.
            last_kept = step if self.is_due() or self.schedule.is_over else step - 1
            run.log = stack.enter_context(closing(RunLog(run.folder, self.config, step, last_kept)))

        self.processes.on_main(open_log)
        self.time_from_here()

    def time_from_here(self) -> None:
        """Makes the next line's speed that of the steps from this one on."""
        self._since = self.schedule.step, self.schedule.pace.clock()

    def __call__(self) -> None:
        """Each loss is the mean since the last multiple of --log-every."""
        config, trainer, wait, step = self.config, self.run.trainer, self.run.data_wait, self.schedule.step
        own = trainer.loss_totals.tolist()  # This waits for the device, so its timings are complete after it.
        all_totals, waits = zip(*self.processes.gather((own, wait.take_seconds())), strict=True)
        totals = [statistics.fmean(each) for each in zip(*all_totals, strict=True)]
        count, norm = totals.pop(1), trainer.grad_norm.item()
        if step % config.log_every == 0:
            trainer.loss_totals.zero_()
        elapsed = max(1e-6, self.schedule.pace.clock() - self._since[1])  # Windows' clock ticks only every 16 ms.
        rate = (step - self._since[0]) * config.global_batch_size / elapsed
        wait.advise(max(waits), elapsed)  # Every rank waits for the slowest.
        line: dict[str, Any] = {"step": step}
        for name, total in zip(trainer.loss_names, totals, strict=False):
            key = name if name == "loss" else f"loss_{name}"
            line[key] = total / count if count and math.isfinite(total) else None
        line |= {
            "lr": self.schedule.lr_at(step - 1),
            "grad_norm": norm if math.isfinite(norm) else None,
            "skipped_steps": int(trainer.scaler.skipped),
            "epoch": step * config.global_batch_size / len(self.run.plan.examples),
            "images_per_second": round(rate, 1),
            "data_wait": round(min(1, max(waits) / elapsed), 3),
        }
        self.processes.on_main(lambda: self.run.log.write(line))
        # A self-weighted loss stays near 1 throughout, so its plain error is what shows progress.
        shown = "loss_error" if "loss_error" in line else "loss"
        self.news = f"{shown} {math.nan if line[shown] is None else line[shown]:.4f}, {rate:,.0f} images/s"
        self.time_from_here()


class Progress(Callback):
    """A bar on a terminal. Where the output goes to a file, it is a plain line at each log and every half minute."""

    every, is_part_of_a_step = 1, True

    def __init__(self, run: Run, log_line: LogLine) -> None:
        super().__init__(run)
        self._log_line, self._was_warm = log_line, False

    def start(self, stack: ExitStack) -> None:
        schedule, is_shown = self.schedule, self.processes.is_main and on_a_terminal()
        form = _TIMED_BAR if self.config.max_minutes else _BAR
        bar = tqdm(total=schedule.end, initial=schedule.step, bar_format=form, mininterval=0.5, disable=not is_shown)
        self._bar, self._said_at = stack.enter_context(bar), time.monotonic()

    def __call__(self) -> None:
        schedule, has_logged = self.schedule, self._log_line.done_at == self.schedule.step
        if schedule.pace.is_warm and not self._was_warm:
            self._was_warm = True
            self._log_line.time_from_here()
        if not self._bar.disable:
            self._bar.total = schedule.end
            self._bar.set_postfix_str(self._log_line.news, refresh=False)
            self._bar.update()
            if schedule.is_over:
                self._bar.close()
        elif self.processes.is_main and (has_logged or time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES):
            self._say_a_line()

    def _say_a_line(self) -> None:
        schedule, news = self.schedule, [self._log_line.news]
        if schedule.pace.is_known and not schedule.is_over:
            left = max(0, min(schedule.seconds_until(schedule.end), schedule.seconds_left()))
            news.append(f"{tqdm.format_interval(left)} left")
        is_open_ended = self.config.max_minutes and schedule.end == schedule.most
        place = schedule.step if is_open_ended else f"{schedule.step}/{schedule.end}"
        say(f"step {place}: {', '.join(filter(None, news))}".removesuffix(": "))
        self._said_at = time.monotonic()
