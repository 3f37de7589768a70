"""The pieces of Visual-Contrast Attention in plain PyTorch. Heads are (batch, heads, tokens, head size)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-5


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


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
    return F.adaptive_avg_pool2d(image, size) if len(size) == 2 else F.adaptive_avg_pool3d(image, size)


def rms_norm(values: Tensor, gain: Tensor) -> Tensor:
    values = at_least_fp32(values)
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + NORM_EPS) * gain


def summarise(contrast: Tensor, k: Tensor, v: Tensor, lam: Tensor, gain: Tensor, scale: float) -> Tensor:
    """Stage I. `contrast` holds the n positive tokens and then the n negative ones."""
    positive, negative = at_least_fp32(F.scaled_dot_product_attention(contrast, k, v, scale=scale)).chunk(2, dim=-2)
    return rms_norm(positive - lam * negative, gain).to(v.dtype)


def read_out(
    q: Tensor, contrast: Tensor, summary: Tensor, lam: Tensor, gain: Tensor, scale: float, joint: bool
) -> Tensor:
    """Stage II."""
    if joint:
        values = torch.cat([summary, (-lam * at_least_fp32(summary)).to(summary.dtype)], dim=-2)
        mixed = F.scaled_dot_product_attention(q, contrast, values, scale=scale)
    else:
        positive, negative = (
            at_least_fp32(F.scaled_dot_product_attention(q, keys, summary, scale=scale))
            for keys in contrast.chunk(2, dim=-2)
        )
        mixed = positive - lam * negative
    return rms_norm(mixed, gain).to(q.dtype)
