"""Agent attention (Han et al.), which is also the operator of attention mediators (Pu et al., arXiv 2408.05710)."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vca_gen.attention.mixer import (
    Grid,
    ProjectedMixer,
    convolve_tokens,
    depthwise_conv,
    join_heads,
    pool_tokens,
    split_heads,
)
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import MOST_POOL_CELLS

_COARSE_SIDE = 7


class AgentOptions(Settings):
    """The options of agent attention."""

    side: int = Field(8, gt=0, le=math.isqrt(MOST_POOL_CELLS))
    """The agents form a grid of this side."""


class PositionBias(nn.Module):
    """A learned position bias for each head and agent: a resized coarse map, plus a row term and a column term."""

    def __init__(self, heads: int, agents: int, grid: Grid) -> None:
        super().__init__()
        sides = ((_COARSE_SIDE, _COARSE_SIDE), (grid[0], 1), (1, grid[1]))
        tables = (nn.init.trunc_normal_(torch.empty(heads, agents, *each), std=0.02) for each in sides)
        self.coarse, self.rows, self.columns = map(nn.Parameter, tables)

    def forward(self, grid: Grid) -> Tensor:
        """The bias, as (1, heads, agents, tokens)."""
        return (F.interpolate(self.coarse, grid, mode="bilinear") + self.rows + self.columns).flatten(2)[None]


@register_attention("agent", AgentOptions)
class AgentAttention(ProjectedMixer):
    """Agent tokens, pooled from q, attend to all tokens, and then each token attends to the agents."""

    def __init__(self, site: Site, options: AgentOptions) -> None:
        super().__init__(site.dim, site.num_heads)
        self.pool = (options.side, options.side)
        self.gather_bias = PositionBias(site.num_heads, math.prod(self.pool), site.grid)
        self.spread_bias = PositionBias(site.num_heads, math.prod(self.pool), site.grid)
        self.local = depthwise_conv(site.dim)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        q, k, v = self.heads(qkv)
        agents = split_heads(pool_tokens(qkv[..., : self.dim], grid, self.pool), self.num_heads)
        scale = self.head_dim**-0.5
        gathered = (agents @ k.mT * scale + self.gather_bias(grid)).softmax(-1) @ v
        spread = (q @ agents.mT * scale + self.spread_bias(grid).mT).softmax(-1) @ gathered
        return join_heads(spread) + convolve_tokens(self.local, self.values(qkv), grid)
