"""Parameters and multiply-adds, counted without computing anything."""

import math

import torch
from torch import nn

from vca_gen.models.backbone import Backbone
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import build_network
from vca_gen.ops.counting import traced_multiply_adds


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def multiply_adds(config: ModelConfig) -> int:
    """The multiply-adds of matrix products and convolutions in one image's forward pass. A mixer may state its own."""
    with torch.device("meta"):
        model = build_network(config)
        tokens = torch.empty(1, math.prod(config.grid), config.width)
        example = (
            torch.empty(1, config.in_channels, *config.input_size),
            torch.empty(1),
            torch.empty(1, dtype=torch.long),
        )
    total = traced_multiply_adds(model, *example)
    for block in model.blocks if isinstance(model, Backbone) else ():
        mixer = block.get_submodule("attn")
        if callable(stated := getattr(mixer, "multiply_adds", None)):
            total += stated(config.grid) - traced_multiply_adds(mixer, tokens, config.grid)
    return total
