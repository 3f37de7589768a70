"""Internal guidance (CVL-UESTC/Internal-Guidance): an early, weaker output that sampling can push away from."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from vca_gen.diffusion.base import Batch
from vca_gen.recipes.base import ModelCall, Recipe, base_of

EARLY_WEIGHT = 0.5


class EarlyHead(Recipe):
    """Trains the model's early head on the same target as its last layer."""

    def needs(self, batch: Batch) -> dict[str, Any]:
        return {"early": True}

    def losses(self, trained: Callable[[], ModelCall], batch: Batch) -> dict[str, tuple[float, Tensor]]:
        early = cast(Tensor, trained().early).float()
        return {"early": (EARLY_WEIGHT, base_of(self).loss(early, batch.data, batch.noise, batch.t))}
