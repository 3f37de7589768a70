"""Runs a convolutional network over a large image in overlapping tiles, which bounds its memory."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from vca_gen.runtime.progress import progress


def _spans(length: int, tile: int, overlap: int) -> list[slice]:
    """The fewest equal spans of at most `tile` that cover `length` and share at least `overlap` with each neighbour."""
    count = max(1, math.ceil((length - overlap) / (tile - overlap)))
    size = math.ceil((length + (count - 1) * overlap) / count)
    starts = [index * (length - size) // max(1, count - 1) for index in range(count)]
    return [slice(start, start + size) for start in starts]


def _fading(size: int, ramp: int, device: torch.device) -> Tensor:
    """Weights that fall smoothly to almost nothing over the `ramp` places at each end, where padding spoils a tile."""
    places = torch.arange(size, device=device) + 0.5
    return (math.pi / 2 * (torch.minimum(places, size - places) / ramp).clamp(max=1)).sin() ** 4


def in_tiles(
    work: Callable[[Tensor], Tensor], batch: Tensor, stride_in: int, stride_out: int, tile: int, overlap: int
) -> Tensor:
    """What `work` gives for (batch, channels, height, width), as a weighted mean of its results on tiles.

    Args:
        stride_in: The side of one latent in the input, which is 1 for a decoder.
        stride_out: Its side in the output, which is 1 for an encoder.
        tile: The longest side of a tile, in latents.
        overlap: What neighbouring tiles share, in latents.
    """
    sides = [side // stride_in for side in batch.shape[2:]]
    weights = torch.zeros([side * stride_out for side in sides], device=batch.device)
    total = None
    tiles = list(itertools.product(*(_spans(side, tile, overlap) for side in sides)))
    for spans in progress(tiles, desc="running the VAE", unit=" tiles"):
        source, target = ([slice(span.start * by, span.stop * by) for span in spans] for by in (stride_in, stride_out))
        result = work(batch[..., source[0], source[1]])
        weight = torch.outer(*(_fading(side, overlap * stride_out, batch.device) for side in result.shape[2:]))
        if total is None:
            total = weights.new_zeros(*result.shape[:2], *weights.shape)
        total[..., target[0], target[1]] += weight * result
        weights[target[0], target[1]] += weight
    assert total is not None
    return total / weights
