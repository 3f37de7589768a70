"""A loss on the velocity's direction, as LightningDiT has it (Yao et al., arXiv 2501.01423)."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.recipes.base import ModelCall, Recipe


class Cosine(Recipe):
    """Adds 1 minus the cosine similarity, over channels, between the predicted and the true velocity."""

    def __init__(self, inner: Objective, flow: FlowConfig, weight: float) -> None:
        super().__init__(inner)
        self.plain, self.weight = FlowObjective(flow), weight

    def losses(self, trained: Callable[[], ModelCall], batch: Batch) -> dict[str, tuple[float, Tensor]]:
        predicted, true = self.plain.velocities(trained().output.float(), batch.data, batch.noise, batch.t)
        # A fresh model predicts zero, where the gradient is 1 / eps. A large eps keeps that spike out of Adam's state.
        return {"cosine": (self.weight, 1 - F.cosine_similarity(predicted, true, dim=1, eps=1e-2).mean((1, 2)))}
