"""Token routing: in training the middle blocks see one random token of each 2 x 2 cell, and the rest pass them by.

Passing by is TREAD's (Krause et al., arXiv 2501.04765). The choice by cell is SPRINT's, and keeps a grid for VCA.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.recipes.wrapper import Wrapper


class Routing(Wrapper):
    """From step `until` on the model is dense, as it is in sampling."""

    def __init__(self, inner: Objective, grid: tuple[int, int], until: int | None) -> None:
        super().__init__(inner)
        self.grid, self.until = grid, until

    def draw(self, size: int, generator: torch.Generator | None, step: int) -> dict[str, Tensor]:
        drawn, (height, width) = self.inner.draw(size, generator, step), self.grid
        if self.until is not None and step >= self.until:
            return drawn
        down, across = torch.randint(2, (2, size, height // 2, width // 2), generator=generator)
        rows, columns = torch.arange(0, height, 2)[:, None] + down, torch.arange(0, width, 2) + across
        return drawn | {"route": (rows * width + columns).flatten(1)}

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        return self.inner(functools.partial(model, route=batch.extras.get("route")), batch)
