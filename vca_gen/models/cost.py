"""Parameters and multiply-adds, counted without computing anything."""

import math

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from vca_gen.models.backbone import Backbone
from vca_gen.models.config import ModelConfig


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _traced(module: nn.Module, *inputs: object) -> int:
    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops() // 2


def multiply_adds(config: ModelConfig) -> int:
    """Of the matrix products and convolutions in one image's forward pass. A mixer may state its own count."""
    with torch.device("meta"):
        model = Backbone(config)
        tokens = torch.empty(1, math.prod(config.grid), config.width)
        example = (
            torch.empty(1, config.in_channels, *config.input_size),
            torch.empty(1),
            torch.empty(1, dtype=torch.long),
        )
    total = _traced(model, *example)
    for block in model.blocks:
        mixer = block.get_submodule("attn")
        if callable(stated := getattr(mixer, "multiply_adds", None)):
            total += stated(config.grid) - _traced(mixer, tokens, config.grid)
    return total
