"""Parameters and multiply-adds, counted without computing anything."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vca_gen.attention.counting import traced_multiply_adds
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import build_network
from vca_gen.models.transformer import Backbone


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def example_inputs(config: ModelConfig, input_size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty(1, config.in_channels, *input_size), torch.empty(1), torch.empty(1, dtype=torch.long)


def multiply_adds(config: ModelConfig) -> int:
    """The multiply-adds of matrix products and convolutions in one image's forward pass. A mixer may state its own."""
    with torch.device("meta"):
        model = build_network(config)
        tokens = torch.empty(1, math.prod(config.grid), config.width)
        example = example_inputs(config, config.input_size)
    total = traced_multiply_adds(model, *example)
    if isinstance(model, Backbone):
        for block in model.blocks:
            mixer: Any = block.attn
            if callable(getattr(mixer, "multiply_adds", None)):
                total += mixer.multiply_adds(config.grid) - traced_multiply_adds(mixer, tokens, config.grid)
    return total
