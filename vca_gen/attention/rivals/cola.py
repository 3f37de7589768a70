"""Our reading of COLAFormer (Pattern Recognition, 2025): window attention that also sees a few condensed global tokens.

Its abstract was all that was available, so the equations are ours. docs/attention.md has them.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vca_gen.attention.mixer import Grid, ProjectedMixer, join_heads
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import MOST_MIXER_SIZE, MOST_POOL_CELLS


class ColaOptions(Settings):
    """The options of COLA attention."""

    window: int = Field(8, gt=0, le=math.isqrt(MOST_POOL_CELLS))
    """A window's side, at most the grid's."""
    global_tokens: int = Field(16, ge=0, le=MOST_MIXER_SIZE)
    """The number of condensed tokens."""


@register_attention("cola", ColaOptions)
class ColaAttention(ProjectedMixer):
    """Softmax attention within windows, where each window also attends to a few tokens condensed from the image."""

    def __init__(self, site: Site, options: ColaOptions) -> None:
        super().__init__(site.dim, site.num_heads)
        self.window = options.window
        self.condense = nn.Linear(site.dim, options.global_tokens, bias=False) if options.global_tokens else None

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        height, width = (min(self.window, side) for side in grid)
        down, across = -(-grid[0] // height), -(-grid[1] // width)

        def windows(flat: Tensor) -> Tensor:
            padded = F.pad(flat.unflatten(1, tuple(grid)), (0, 0, 0, -grid[1] % width, 0, -grid[0] % height))
            cut = padded.reshape(flat.shape[0], down, height, across, width, -1).transpose(2, 3)
            return cut.reshape(flat.shape[0] * down * across, height * width, -1)

        q, k, v = self.heads(windows(self.qkv(tokens)))
        if self.condense is not None:
            condensed = self.qkv(self.condense(tokens).softmax(-2).mT @ tokens)
            _, global_k, global_v = self.heads(condensed.repeat_interleave(down * across, dim=0))
            k, v = torch.cat([k, global_k], dim=-2), torch.cat([v, global_v], dim=-2)
        real = None
        if grid[0] % height or grid[1] % width:
            in_window = windows(torch.ones_like(tokens[..., :1])).mT
            real = F.pad(in_window, (0, k.shape[-2] - height * width), value=1)[:, None] > 0
        mixed = join_heads(F.scaled_dot_product_attention(q, k, v, real))
        padded = mixed.reshape(tokens.shape[0], down, across, height, width, -1).transpose(2, 3)
        padded = padded.reshape(tokens.shape[0], down * height, across * width, -1)
        return self.proj(padded[:, : grid[0], : grid[1]].flatten(1, 2))
