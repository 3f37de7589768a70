"""A loss on the velocity's direction, as LightningDiT has it (Yao et al., arXiv 2501.01423)."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.diffusion.flow import FlowConfig, FlowObjective
from vca_gen.recipes.wrapper import Wrapper, trained_call


class Cosine(Wrapper):
    def __init__(self, inner: Objective, flow: FlowConfig, weight: float) -> None:
        super().__init__(inner)
        self.plain, self.weight = FlowObjective(flow), weight

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        outputs = []

        def watched(*inputs: Tensor, **options: Any) -> Any:
            result = model(*inputs, **options)
            outputs.append(result[0] if isinstance(result, tuple) else result)
            return result

        losses = self.inner(watched, batch)
        output = outputs[trained_call(outputs, losses["loss"], "--cosine-weight")]
        predicted, true = self.plain.velocities(output.float(), batch.data, batch.noise, batch.t)
        # A fresh model predicts zero, whose direction has a gradient of 1 / eps. Adam would remember that for long.
        cosine = 1 - F.cosine_similarity(predicted, true, dim=1, eps=1e-2).mean((1, 2))
        return losses | {"loss": losses["loss"] + self.weight * cosine, "cosine": cosine}
