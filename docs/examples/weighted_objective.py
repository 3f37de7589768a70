"""A new objective: it learns how hard each time is, and weights the flow loss by that.

Use it as `vca-gen train --plugin docs/examples/weighted_objective.py --objective weighted --model SiT-S/2 ...`.
"""

from collections.abc import Callable

import torch

import vca_gen


class Options(vca_gen.Settings):
    bins: int = 16
    """The number of spans of time that each get a weight."""


@vca_gen.register_objective("weighted", Options)
class Weighted(vca_gen.FlowObjective):
    def __init__(self, site: vca_gen.ObjectiveSite, options: Options) -> None:
        super().__init__(site.flow)
        self.log_difficulty = torch.nn.Embedding.from_pretrained(torch.zeros(options.bins, 1), freeze=False)

    def forward(self, model: Callable[..., torch.Tensor], batch: vca_gen.Batch) -> dict[str, torch.Tensor]:
        plain = super().forward(model, batch)["loss"]
        bins = self.log_difficulty.num_embeddings
        log_difficulty = self.log_difficulty((batch.t * bins).long().clamp(max=bins - 1))[:, 0]
        return {"loss": plain / log_difficulty.exp() + log_difficulty, "plain": plain}
