"""Linear-angular attention (Castling-ViT, arXiv 2211.10526), as its released code has it."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.mixer import Grid, ProjectedMixer, join_heads
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.settings.base import Settings

_TAPS, _SPARSE_THRESHOLD = 9, 0.02


class LinearAngularOptions(Settings):
    """The options of linear-angular attention."""

    sparse: bool = False
    """Add the entries of the full softmax map that pass 0.02. The cost is then quadratic."""


@register_attention("linear_angular", LinearAngularOptions)
class LinearAngularAttention(ProjectedMixer):
    """Attention by the linear terms of the angular kernel, plus a depthwise convolution of V."""

    def __init__(self, site: Site, options: LinearAngularOptions) -> None:
        super().__init__(site.dim, site.num_heads)
        self.sparse, heads = options.sparse, site.num_heads
        # It runs along the flattened tokens, with one filter for all of a head's channels.
        self.local = nn.Conv2d(heads, heads, (_TAPS, 1), padding=(_TAPS // 2, 0), groups=heads, bias=False)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        q, k, v = self.heads(qkv)
        mixed = 0.5 * v + F.normalize(q, dim=-1, eps=1e-6) @ (F.normalize(k, dim=-1, eps=1e-6).mT @ v) / math.pi
        if self.sparse:
            weights = (q @ k.mT * self.head_dim**-0.5).softmax(-1)
            mixed = mixed + (weights * (weights > _SPARSE_THRESHOLD)) @ v
        return join_heads(F.normalize(mixed, dim=-1, eps=1e-6) + self.local(v))
