"""Where a sampler starts and what follows each of its steps, which is how a picture is edited without training."""

from collections.abc import Sequence

from torch import Tensor


class Trajectory:
    """The plain trajectory, which runs the whole way from noise and leaves each step's result as it is.

    Times are the model's own. A flow's rise from 0 to 1, and a DiT's fall from 999 to -1, which stands for clean data.
    """

    def begin(self, noise: Tensor, times: Sequence[float], on_grid: bool = False) -> tuple[Tensor, list[float]]:
        """The first state and the times left to visit. With `on_grid`, those are a tail of `times`."""
        return noise, list(times)

    def after_step(self, x: Tensor, t: float) -> Tensor:
        """The state to go on from, once a step has reached x at time t."""
        return x


PLAIN = Trajectory()
