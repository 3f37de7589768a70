"""Token routing: in training the middle blocks see one random token of each 2 x 2 cell, and the rest skip them.

The skip is from TREAD (Krause et al., arXiv 2501.04765). The choice by cell is from SPRINT, and keeps a grid for VCA.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.recipes.base import Recipe

GridAt = Callable[[int], tuple[int, int]]
"""Under --buckets, gives the token grid of a step."""


def random_route(grid: tuple[int, int], size: int, generator: torch.Generator | None) -> Tensor:
    """(size, tokens / 4): for each example, the index of one random token in each 2 x 2 cell of the grid."""
    height, width = grid
    down, across = torch.randint(2, (2, size, height // 2, width // 2), generator=generator)
    rows, columns = torch.arange(0, height, 2)[:, None] + down, torch.arange(0, width, 2) + across
    return (rows * width + columns).flatten(1)


class Routing(Recipe):
    """Draws a random route for each example until step `until`. After that the model is dense, as it is in sampling."""

    def __init__(
        self, inner: Objective, grid: tuple[int, int], until: int | None, grid_at: GridAt | None = None
    ) -> None:
        super().__init__(inner)
        self.grid, self.until, self.grid_at = grid, until, grid_at

    def draw(self, size: int, generator: torch.Generator | None, step: int) -> dict[str, Tensor]:
        drawn = self.inner.draw(size, generator, step)
        if self.until is not None and step >= self.until:
            return drawn
        return drawn | {"route": random_route(self.grid_at(step) if self.grid_at else self.grid, size, generator)}

    def needs(self, batch: Batch) -> dict[str, Any]:
        return {"route": batch.extras["route"]} if "route" in batch.extras else {}
