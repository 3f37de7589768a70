"""--posthoc-ema: the snapshots from which an average of any width is mixed after the run."""

from vca_gen.training.callbacks.base import Callback
from vca_gen.training.callbacks.saving import SAVED_BYTES_A_SECOND
from vca_gen.weights.posthoc import write_snapshot

_SNAPSHOTS_A_RUN = 60
_BYTES_A_PARAMETER = 4  # Two averages in fp16.


class Snapshots(Callback):
    """Saves the two tracked averages about sixty times in a run."""

    title = "EMA snapshot"

    def is_due(self) -> bool:
        return self.schedule.ends_one_of(_SNAPSHOTS_A_RUN)

    def expected_seconds(self) -> float:
        return self.run.plan.parameters * _BYTES_A_PARAMETER / SAVED_BYTES_A_SECOND

    def seconds_until(self, end: int) -> float:
        steps = max(0, end - self.schedule.step)
        return min(steps, _SNAPSHOTS_A_RUN * steps / max(1, end)) * super().seconds_until(end)

    def __call__(self) -> None:
        run = self.run
        self.processes.on_main(lambda: write_snapshot(run.folder, run.plan.card_now(), run.trainer.state()))
