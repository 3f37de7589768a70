"""The layouts of tokens: flat as (batch, tokens, width), by head as (batch, heads, tokens, size), and on their grid."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    return tokens.unflatten(-1, (heads, -1)).transpose(-3, -2)


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(-3, -2).flatten(-2)


def to_grid(tokens: Tensor, grid: tuple[int, ...]) -> Tensor:
    """(batch, tokens, width) to (batch, width, *grid), without the prefix."""
    return tokens[:, tokens.shape[1] - math.prod(grid) :].unflatten(1, grid).movedim(-1, 1)


def from_grid(image: Tensor, tokens: int | None = None) -> Tensor:
    """The inverse of `to_grid`, with zeros for the prefix that brings the count up to `tokens`."""
    flat = image.movedim(1, -1).flatten(1, -2)
    return flat if tokens in (None, flat.shape[1]) else F.pad(flat, (0, 0, tokens - flat.shape[1], 0))


def average_pool(image: Tensor, size: Any) -> Tensor:
    sides = image.shape[2:]
    if torch.compiler.is_compiling() and all(side % cells == 0 for side, cells in zip(sides, size, strict=True)):
        # The compiler fuses a mean and its gradient, where it would call the adaptive pool's backward kernel.
        windows = [length for side, cells in zip(sides, size, strict=True) for length in (cells, side // cells)]
        in_windows = image.movedim(1, -1).reshape(len(image), *windows, -1)
        return in_windows.mean(tuple(range(2, 1 + len(windows), 2))).movedim(-1, 1)
    return F.adaptive_avg_pool2d(image, size) if len(size) == 2 else F.adaptive_avg_pool3d(image, size)
