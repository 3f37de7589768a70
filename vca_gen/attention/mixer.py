"""What mixers are made of: the layouts of tokens, the RMS norm, the projections and a depthwise convolution.

Tokens are flat as (batch, tokens, width), by head as (batch, heads, tokens, size), or on their grid.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.kernels.depthwise import shifted_sums
from vca_gen.attention.rotary import rotated
from vca_gen.runtime.devices import at_least_fp32, is_full_featured
from vca_gen.runtime.errors import UserError

NORM_EPS = 1e-5
"""Of the norms inside VCA and its rivals."""
BLOCK_NORM_EPS = 1e-6
"""Of a transformer block's norms."""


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


def _windows(side: int, cells: int, like: Tensor) -> Tensor:
    """(side, cells): each place's weight in each window of an adaptive average."""
    places, cell = torch.arange(side, device=like.device)[:, None], torch.arange(cells, device=like.device)
    is_inside = (places >= cell * side // cells) & (places * cells < (cell + 1) * side)
    return (is_inside / is_inside.sum(0)).to(like.dtype)


def average_pool(image: Tensor, size: Any) -> Tensor:
    sides = image.shape[2:]
    if torch.compiler.is_compiling() and all(side % cells == 0 for side, cells in zip(sides, size, strict=True)):
        # The compiler fuses a mean and its gradient, where it would call the adaptive pool's backward kernel.
        windows = [length for side, cells in zip(sides, size, strict=True) for length in (cells, side // cells)]
        in_windows = image.movedim(1, -1).reshape(image.shape[0], *windows, -1)
        return in_windows.mean(tuple(range(2, 1 + len(windows), 2))).movedim(-1, 1)
    if not is_full_featured(image.device):
        for axis, cells in enumerate(size, start=2):
            image = (image.movedim(axis, -1) @ _windows(image.shape[axis], cells, image)).movedim(-1, axis)
        return image
    return F.adaptive_avg_pool2d(image, size) if len(size) == 2 else F.adaptive_avg_pool3d(image, size)


def rms_norm(values: Tensor, gain: Tensor, eps: float = NORM_EPS) -> Tensor:
    """An RMS norm over the last axis, computed and returned in at least fp32."""
    values = at_least_fp32(values)
    return F.rms_norm(values, values.shape[-1:], gain.to(values.dtype), eps)


class RMSNorm(nn.Module):
    """An RMS norm over the last axis with a learned gain, computed in at least fp32."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return rms_norm(values, self.weight, BLOCK_NORM_EPS).to(values.dtype)


Grid = tuple[int, ...]


class ProjectedMixer(nn.Module):
    """A mixer between the usual `qkv` and `proj` layers. A subclass writes `mix`.

    Args:
        dim: The width of a token.
        num_heads: The number of heads, which must divide it.
    """

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        if dim % num_heads:
            raise UserError(f"{num_heads} heads do not divide the width {dim}.")
        self.dim, self.num_heads, self.head_dim = dim, num_heads, dim // num_heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        return self.proj(self.mix(self.qkv(tokens), tuple(grid)))

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        """Mixes the tokens: packed qkv (batch, tokens, 3 x width) to the input of `proj`, (batch, tokens, width)."""
        raise NotImplementedError

    def heads(self, qkv: Tensor) -> list[Tensor]:
        """q, k and v, each (batch, heads, tokens, head size)."""
        return [split_heads(part, self.num_heads) for part in qkv.chunk(3, dim=-1)]

    def values(self, qkv: Tensor) -> Tensor:
        return qkv[..., 2 * self.dim :]


class PositionalMixer(ProjectedMixer):
    """A mixer that can take the block's `rope` and `qk_norm`. Its `mix` also takes the tokens' positions."""

    qk_norm: bool | str = False

    def take_block_options(self, qk_norm: bool | str) -> None:
        self.qk_norm = qk_norm
        if qk_norm:
            norm = nn.LayerNorm if qk_norm == "layer" else RMSNorm
            self.q_norm, self.k_norm = norm(self.head_dim), norm(self.head_dim)

    def forward(self, tokens: Tensor, grid: Grid, positions: Tensor | None = None) -> Tensor:
        qkv = self.normed(self.qkv(tokens))
        return self.proj(self.mix(qkv, tuple(grid)) if positions is None else self.mix(qkv, tuple(grid), positions))

    def mix(self, qkv: Tensor, grid: Grid, positions: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def normed(self, qkv: Tensor) -> Tensor:
        if not self.qk_norm:
            return qkv
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, -1)).unbind(-3)
        return torch.stack([self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype), v], dim=-3).flatten(-3)

    def turned(self, qkv: Tensor, positions: Tensor | None) -> Tensor:
        if positions is None:
            return qkv
        both, values = qkv.split([2 * self.dim, self.dim], dim=-1)
        return torch.cat([rotated(both, positions, 2 * self.num_heads), values], dim=-1)


def depthwise_conv(channels: int, kernel: int = 3, axes: int = 2) -> nn.Conv2d | nn.Conv3d:
    return (nn.Conv2d if axes == 2 else nn.Conv3d)(channels, channels, kernel, padding=kernel // 2, groups=channels)


def _is_plain_depthwise(conv: Any) -> bool:
    if type(conv) is not nn.Conv2d or conv.bias is None or conv.padding_mode != "zeros":
        return False
    shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation
    return conv.groups == conv.in_channels == conv.out_channels and shape == ((3, 3), (1, 1), (1, 1), (1, 1))


def convolve_tokens(conv: Any, tokens: Tensor, grid: Grid) -> Tensor:
    """Applies a convolution to tokens that lie row-major on the grid. Prefix tokens get zero."""
    if torch.compiler.is_compiling() and _is_plain_depthwise(conv):
        return from_grid(shifted_sums(to_grid(tokens, grid), conv.weight, conv.bias), tokens.shape[1])
    return from_grid(conv(to_grid(tokens, grid)), tokens.shape[1])


def pool_tokens(tokens: Tensor, grid: Grid, size: Grid) -> Tensor:
    return from_grid(average_pool(to_grid(tokens, grid), size))
