"""Which callbacks a run has, in which order, and which of them a kill left undone."""

from collections.abc import Sequence

from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.callbacks.conversion import ConversionReport
from vca_gen.training.callbacks.held_out_loss import HeldOutLoss
from vca_gen.training.callbacks.page import Page
from vca_gen.training.callbacks.plot import LossPlot
from vca_gen.training.callbacks.preview import Preview
from vca_gen.training.callbacks.progress import LogLine, Measurement, Progress
from vca_gen.training.callbacks.saving import DivergenceGuard, Saving
from vca_gen.training.callbacks.score import OwnScore, ReferenceScore
from vca_gen.training.callbacks.snapshots import Snapshots
from vca_gen.training.callbacks.verdict import Verdict


def callbacks_of(run: Run) -> list[Callback]:
    """A step is logged, then saved, and only then looked at, so that a failure in looking loses nothing."""
    config = run.config
    held_out_loss = [HeldOutLoss(run)] if run.plan.held_out is not None else []
    score = [kind(run) for kind, asked in ((ReferenceScore, config.score_ref), (OwnScore, config.keep_best)) if asked]
    preview = [Preview(run)] if config.sample_every else []
    measurements: list[Measurement] = [*held_out_loss, *score]
    log_line, saving = LogLine(run, measurements), Saving(run, risky=[*score, *preview])
    callbacks = [log_line, Progress(run, log_line), DivergenceGuard(run, saving, waiting=[log_line, saving])]
    if config.posthoc_ema:
        callbacks.append(Snapshots(run))
    callbacks += [saving, *measurements, *preview, LossPlot(run), Page(run)]
    if config.distil:
        callbacks.append(ConversionReport(run))
    if config.keep_best:
        callbacks.append(Verdict(run))
    return callbacks


def take_up_undone(run: Run, callbacks: Sequence[Callback]) -> bool:
    """Gives a turn at a resumed run's first step to each callback that a kill cut off there, and to those after it,
    which may show its work. Returns whether there is any."""

    def first_undone() -> int | None:
        return next((place for place, each in enumerate(callbacks) if each.is_due() and each.was_left_undone()), None)

    first = run.processes.on_main(first_undone)
    if first is not None:
        for callback in callbacks[first:]:
            callback.done_at = None
    return first is not None
