"""--posthoc-ema: the snapshots from which an average of any width is mixed after the run."""

from vca_gen.training.callbacks.base import Callback
from vca_gen.weights.posthoc import write_snapshot

_SNAPSHOTS_A_RUN = 60
# A snapshot has two averages in fp16, and is written at about this rate.
_BYTES_A_PARAMETER, _BYTES_A_SECOND = 4, 2e8


class Snapshots(Callback):
    """Saves the two tracked averages about sixty times in a run."""

    title = "EMA snapshot"

    def is_due(self) -> bool:
        return self.schedule.is_at_a_part(_SNAPSHOTS_A_RUN)

    def expected_seconds(self) -> float:
        return self.run.plan.parameters * _BYTES_A_PARAMETER / _BYTES_A_SECOND

    def seconds_until(self, end: int) -> float:
        steps = max(0, end - self.schedule.step)
        return min(steps, _SNAPSHOTS_A_RUN * steps / max(1, end)) * super().seconds_until(end)

    def __call__(self) -> None:
        run = self.run
        self.processes.on_main(lambda: write_snapshot(run.folder, run.plan.card_now(), run.trainer.state()))
