"""Focused linear attention (FLatten, arXiv 2308.00442)."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from vca_gen.attention.mixer import Grid, ProjectedMixer, convolve_tokens, depthwise_conv, join_heads, split_heads
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.devices import at_least_fp32
from vca_gen.runtime.settings.base import Settings


class FocusedLinearOptions(Settings):
    """The options of focused linear attention."""

    power: PositiveFloat = 3
    """How sharply the feature map focuses."""


@register_attention("focused_linear", FocusedLinearOptions)
class FocusedLinearAttention(ProjectedMixer):
    """Linear attention whose ReLU features are sharpened by a power, plus a depthwise convolution of V."""

    def __init__(self, site: Site, options: FocusedLinearOptions) -> None:
        super().__init__(site.dim, site.num_heads)
        self.power = options.power
        self.key_positions = nn.Parameter(torch.zeros(math.prod(site.grid), site.dim))
        self.temperature = nn.Parameter(torch.zeros(site.dim))
        self.local = depthwise_conv(self.head_dim, kernel=5)

    def _focus(self, tokens: Tensor) -> Tensor:
        positive = (F.relu(at_least_fp32(tokens)) + 1e-6) / F.softplus(self.temperature)
        length = positive.norm(dim=-1, keepdim=True)
        # Taking the power of the unit vector gives the same direction, and cannot underflow.
        return split_heads(length * F.normalize((positive / length) ** self.power, dim=-1), self.num_heads)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        q, k, _ = qkv.chunk(3, dim=-1)
        v = self.heads(qkv)[2]
        # The focused features span more than fp16's range.
        with torch.autocast("cuda" if qkv.is_cuda else "cpu", enabled=False):
            q, k = self._focus(q), self._focus(k + self.key_positions)
            mixed = q @ (k.mT @ at_least_fp32(v) / k.shape[-2]) / (q @ k.mean(-2, keepdim=True).mT + 1e-6)
        return join_heads(
            mixed.to(v.dtype) + convolve_tokens(self.local, v.flatten(0, 1), grid).unflatten(0, v.shape[:2])
        )
