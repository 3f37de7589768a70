"""Augmentation that the model is told of (Karras et al., arXiv 2206.00364).

The model is told how each example was mirrored, shifted and zoomed. Sampling tells it nothing, and so asks for a
picture that was left as it is. A small warp is much like none, so a little of it still shows in the samples.
"""

from collections.abc import Collection, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Augmentation = Literal["flip", "shift", "zoom"]
AMOUNTS = "the augmentation's amounts"
"""The key in `batch.extras` of each example's (mirrored, shift across, shift down, zoom). All are 0 for no change."""
# About half of the examples then get neither warp, as under EDM's six.
_CHANCE = 0.3
_SHIFT_DEVIATION, _ZOOM_OCTAVES = 0.125, 0.2


def draw_amounts(kinds: Collection[str], size: int, generator: torch.Generator | None) -> Tensor:
    """(size, 4): a 0 or 1 for the mirror, and standard normal draws, or else zeros, for the warps."""
    chances, normal = torch.rand(size, 3, generator=generator), torch.randn(size, 3, generator=generator)
    mirrored = (chances[:, :1] < 0.5) & ("flip" in kinds)
    shifted = (chances[:, 1:2] < _CHANCE) & ("shift" in kinds)
    zoomed = (chances[:, 2:] < _CHANCE) & ("zoom" in kinds)
    return torch.cat([mirrored, shifted * normal[:, :2], zoomed * normal[:, 2:]], dim=1)


def warped(pictures: Tensor, amounts: Tensor, sides: Sequence[int]) -> Tensor:
    """Shifts and zooms (batch, channels, height, width) pictures, which were mirrored when they were read.

    A shift is a whole number of the cells of `sides`, the model's input, so that it blurs nothing.
    """
    scale = 2 ** (_ZOOM_OCTAVES * amounts[:, 3])
    across, down = (
        2 / side * (_SHIFT_DEVIATION * side * amounts[:, at]).round() for at, side in ((1, sides[1]), (2, sides[0]))
    )
    zero = torch.zeros_like(scale)
    affine = torch.stack([scale, zero, across, zero, scale, down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(pictures.shape), align_corners=False)
    moved = F.grid_sample(pictures.float(), grid, padding_mode="reflection", align_corners=False)
    moved = moved if pictures.is_floating_point() else moved.round().to(pictures.dtype)
    return torch.where(amounts[:, 1:].any(1)[:, None, None, None], moved, pictures)


class AugmentationEmbedding(nn.Module):
    """Embeds the amounts as (batch, width). It has no bias, so sampling needs no such layer, and no export holds it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.augmentation = nn.Linear(4, width, bias=False)
        nn.init.normal_(self.augmentation.weight, std=0.25)

    def forward(self, amounts: Tensor) -> Tensor:
        return self.augmentation(amounts)
