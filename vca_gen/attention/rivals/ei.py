"""Our reading of EI-ViT (arXiv 2412.18778): convolutional pooling and a concept transformation, ahead of any mixer.

The paper's abstract and opening were all that was available, so the equations are ours. docs/attention.md has them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, field_validator
from torch import Tensor, nn

from vca_gen.attention.mixer import Grid, convolve_tokens, depthwise_conv, from_grid, to_grid
from vca_gen.attention.registry import MIXERS, Site, create_attention, register_attention
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import MOST_MIXER_SIZE


class EIOptions(Settings):
    """The options of EI-ViT's enhanced interaction."""

    inner: str = "softmax"
    """The mixer that follows."""
    inner_options: dict[str, Any] = {}
    """That mixer's options."""
    concepts: int = Field(64, gt=0, le=MOST_MIXER_SIZE)
    """The number of concept tokens."""
    levels: NonNegativeInt | None = None
    """The most times to halve the grid. By default until a side is 1."""
    norm: bool = True
    """A LayerNorm between the two parts. It partly undoes adaLN's shift and scale."""

    @field_validator("inner")
    @classmethod
    def _registered(cls, name: str) -> str:
        return MIXERS.require(name)


def _zeroed(conv: nn.Module) -> nn.Module:
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv


class ConvolutionalPooling(nn.Module):
    """Adds a pyramid of max-pooled, convolved copies of the token grid to the tokens. It starts as the identity."""

    def __init__(self, dim: int, levels: int) -> None:
        super().__init__()
        self.first = _zeroed(depthwise_conv(dim))
        self.down = nn.ModuleList(depthwise_conv(dim) for _ in range(levels))
        self.up = nn.ModuleList(_zeroed(depthwise_conv(dim)) for _ in range(levels))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        image = to_grid(tokens, grid)
        total = level = image + self.first(image)
        for down, up in zip(self.down, self.up, strict=True):
            level = F.max_pool2d(level, 2)
            level = level + down(level)
            total = total + up(F.interpolate(level, grid, mode="nearest"))
        return from_grid(total)


class ConceptTransformation(nn.Module):
    """Softly pools the tokens into concept tokens, transforms those and adds them back. It starts as the identity."""

    def __init__(self, dim: int, concepts: int) -> None:
        super().__init__()
        self.position = depthwise_conv(dim)
        self.assign = nn.Linear(dim, concepts, bias=False)
        self.transform = nn.Linear(dim, dim)
        self.back_weight, self.back_bias = nn.Parameter(torch.zeros(dim, dim)), nn.Parameter(torch.zeros(dim))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        placed = tokens + convolve_tokens(self.position, tokens, grid)
        scores = self.assign(placed)
        flow = scores.softmax(-1) @ self.transform(scores.softmax(-2).mT @ placed)
        return tokens + F.linear(F.gelu(flow), self.back_weight, self.back_bias)


@register_attention("ei", EIOptions)
class EnhancedInteraction(nn.Module):
    """Convolutional pooling and a concept transformation, followed by an inner mixer."""

    def __init__(self, site: Site, options: EIOptions) -> None:
        super().__init__()
        most = min(site.grid).bit_length() - 1
        self.pooling = ConvolutionalPooling(site.dim, most if options.levels is None else min(most, options.levels))
        self.norm = nn.LayerNorm(site.dim, 1e-6, elementwise_affine=False) if options.norm else nn.Identity()
        self.concepts = ConceptTransformation(site.dim, options.concepts)
        self.inner = create_attention(options.inner, site, options.inner_options)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        return self.inner(self.concepts(self.norm(self.pooling(tokens, grid)), grid), grid)
