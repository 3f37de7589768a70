"""Where a flow's training times fall: logit-normal times and the time shift (Esser et al., arXiv 2403.03206)."""

import torch
from torch import Tensor

from vca_gen.diffusion.base import Objective
from vca_gen.diffusion.flow import shifted
from vca_gen.recipes.base import Recipe


class Times(Recipe):
    """Draws training times from a logit-normal, or uniformly if `logit_mean` is None, and applies the time shift."""

    def __init__(self, inner: Objective, logit_mean: float | None, logit_std: float, shift: float) -> None:
        super().__init__(inner)
        self.logit_mean, self.logit_std, self.shift = logit_mean, logit_std, shift

    def spread(self, uniform: Tensor) -> Tensor:
        return uniform  # No shift here, since `times` applies it.

    def times(self, uniform: Tensor) -> Tensor:
        if self.logit_mean is not None:
            uniform = torch.sigmoid(self.logit_mean + self.logit_std * torch.special.ndtri(uniform))
        return self.inner.times(shifted(uniform, self.shift))
