"""Ordinary attention, with VCA's depthwise term as an option: the control for how much that term alone gives."""

import torch.nn.functional as F
from torch import Tensor

from vca_gen.attention.mixer import Grid, PositionalMixer, convolve_tokens, depthwise_conv, join_heads
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.settings.base import Settings


class SoftmaxOptions(Settings):
    """The options of softmax attention."""

    local: bool = False
    """Add a 3x3 depthwise convolution of V."""


@register_attention("softmax", SoftmaxOptions)
class SoftmaxAttention(PositionalMixer):
    """Standard multi-head softmax attention, optionally plus a depthwise convolution of V."""

    def __init__(self, site: Site, options: SoftmaxOptions) -> None:
        super().__init__(site.dim, site.num_heads)
        self.local = depthwise_conv(site.dim) if options.local else None

    def mix(self, qkv: Tensor, grid: Grid, positions: Tensor | None = None) -> Tensor:
        q, k, v = self.heads(self.turned(qkv, positions))
        mixed = join_heads(F.scaled_dot_product_attention(q, k, v))
        return mixed if self.local is None else mixed + convolve_tokens(self.local, self.values(qkv), grid)
