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
    sides = image.shape[2:]
    if torch.compiler.is_compiling() and all(side % cells == 0 for side, cells in zip(sides, size, strict=True)):
        # The compiler fuses a mean and its gradient, where it would call the adaptive pool's backward kernel.
        windows = [length for side, cells in zip(sides, size, strict=True) for length in (cells, side // cells)]
        in_windows = image.movedim(1, -1).reshape(len(image), *windows, -1)
        return in_windows.mean(tuple(range(2, 1 + len(windows), 2))).movedim(-1, 1)
    return F.adaptive_avg_pool2d(image, size) if len(size) == 2 else F.adaptive_avg_pool3d(image, size)


def rms_norm(values: Tensor, gain: Tensor) -> Tensor:
    values = at_least_fp32(values)
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + NORM_EPS) * gain


def _norm_heads(heads: Tensor, gain: Tensor) -> Tensor:
    """Token by token, as attention lays its output out. Across that layout the compiler writes far slower loops."""
    return rms_norm(heads.transpose(-3, -2), gain).transpose(-3, -2)


def _subtracts_maps(heads: Tensor) -> bool:
    """Whether to form the maps and subtract them before their one product. That takes two thirds of the arithmetic of
    fused attention, which is what counts on a CPU once the passes over the maps are fused. On a GPU the maps' trip
    through memory would cost more."""
    return torch.compiler.is_compiling() and heads.device.type == "cpu" and heads.dtype == torch.float32


def summarise(contrast: Tensor, k: Tensor, v: Tensor, lam: Tensor, gain: Tensor, scale: float) -> Tensor:
    """Stage I. `contrast` holds the n positive tokens and then the n negative ones."""
    if _subtracts_maps(v):
        positive, negative = (contrast * scale @ k.mT).softmax(-1).chunk(2, dim=-2)
        return rms_norm((positive - lam * negative) @ v, gain)
    positive, negative = at_least_fp32(F.scaled_dot_product_attention(contrast, k, v, scale=scale)).chunk(2, dim=-2)
    return _norm_heads(positive - lam * negative, gain).to(v.dtype)


def read_out(
    q: Tensor, contrast: Tensor, summary: Tensor, lam: Tensor, gain: Tensor, scale: float, joint: bool
) -> Tensor:
    """Stage II."""
    if _subtracts_maps(q):
        logits = q @ (contrast * scale).mT
        maps = logits.softmax(-1).chunk(2, dim=-1) if joint else [half.softmax(-1) for half in logits.chunk(2, dim=-1)]
        return rms_norm((maps[0] - lam * maps[1]) @ summary, gain)
    if joint:
        values = torch.cat([summary, (-lam * at_least_fp32(summary)).to(summary.dtype)], dim=-2)
        mixed = F.scaled_dot_product_attention(q, contrast, values, scale=scale)
    else:
        positive, negative = (
            at_least_fp32(F.scaled_dot_product_attention(q, keys, summary, scale=scale))
            for keys in contrast.chunk(2, dim=-2)
        )
        mixed = positive - lam * negative
    return _norm_heads(mixed, gain).to(q.dtype)
