"""A loss on the velocity's direction, as LightningDiT has it (Yao et al., arXiv 2501.01423)."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.recipes.base import ModelCall, Recipe


class Cosine(Recipe):
    def __init__(self, inner: Objective, flow: FlowConfig, weight: float) -> None:
        super().__init__(inner)
        self.plain, self.weight = FlowObjective(flow), weight

    def losses(self, trained: Callable[[], ModelCall], batch: Batch) -> dict[str, tuple[float, Tensor]]:
        predicted, true = self.plain.velocities(trained().output.float(), batch.data, batch.noise, batch.t)
        # A fresh model predicts zero, whose direction has a gradient of 1 / eps. Adam would remember that for long.
        return {"cosine": (self.weight, 1 - F.cosine_similarity(predicted, true, dim=1, eps=1e-2).mean((1, 2)))}
