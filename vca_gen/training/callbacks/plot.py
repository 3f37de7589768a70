"""A run's loss.png."""

from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.tracking import PLOT, read_metrics
from vca_gen.weights.native import checkpoints_in

_SECONDS = 0.5


class LossPlot(Callback):
    """Plots the logged losses and distances as often as there is something new to look at, on the first rank."""

    title = "plot of the loss"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.every = self.config.steps_between_looks

    def was_left_undone(self) -> bool:
        folder = self.run.folder
        if not any(line["step"] == self.schedule.step for line in read_metrics(folder)):
            return False
        saved_at = checkpoints_in(folder / "checkpoints")[-1].stat().st_mtime
        return not (folder / PLOT).exists() or (folder / PLOT).stat().st_mtime < saved_at

    def expected_seconds(self) -> float:
        return _SECONDS

    def __call__(self) -> None:
        plan = self.run.plan
        if self.processes.is_main:
            weights = {term.name: term.weight for term in plan.loss.terms}
            self.run.log.plot(weights if plan.card.has_plain_objective and not self.config.distil else None)
