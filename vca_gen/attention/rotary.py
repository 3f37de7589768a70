"""The positions of tokens on their grid, and 2-D rotary embeddings of those."""

import torch
from torch import Tensor

from vca_gen.runtime.devices import at_least_fp32


def grid_positions(
    grid: tuple[int, ...],
    device: torch.device,
    stretched_from: tuple[int, ...] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """(1, tokens, 2): each token's row and column. With `stretched_from`, where its centre lies on that other grid."""
    axes = [torch.arange(side, device=device, dtype=dtype) for side in grid]
    if stretched_from:
        axes = [(axis + 0.5) * (first / len(axis)) - 0.5 for axis, first in zip(axes, stretched_from, strict=True)]
    return torch.cartesian_prod(*axes)[None]


def rotated(tokens: Tensor, positions: Tensor, heads: int) -> Tensor:
    """Applies 2-D rotary positions to (batch, tokens, width), given `positions` as (batch or 1, tokens, 2).

    Adjacent pairs of channels are rotated: in the first half of each head by the row, and in the second by the column.
    """
    pairs = at_least_fp32(tokens).unflatten(-1, (heads, 2, -1, 2))
    count = pairs.shape[-2]
    frequencies = 10000.0 ** -(torch.arange(count, device=tokens.device, dtype=pairs.dtype) / count)
    angles = positions[..., None, :, None] * frequencies
    cosine, sine, (first, second) = angles.cos(), angles.sin(), pairs.unbind(-1)
    turned = torch.stack([first * cosine - second * sine, first * sine + second * cosine], dim=-1)
    return turned.flatten(-4).to(tokens.dtype)
