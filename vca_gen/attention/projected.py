"""What most mixers share: the four projections, and a depthwise convolution on the token grid."""

from typing import Any

import torch
from torch import Tensor, nn

from vca_gen.attention.rotary import RMSNorm, rotated
from vca_gen.ops.depthwise import shifted_sums
from vca_gen.ops.tokens import average_pool, from_grid, split_heads, to_grid
from vca_gen.runtime.errors import UserError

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
