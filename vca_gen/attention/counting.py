"""Counts a module's arithmetic by running it, which costs nothing on the meta device."""

from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def traced_multiply_adds(module: nn.Module, *inputs: object) -> int:
    """The multiply-adds of the matrix products and convolutions in one call of the module."""
    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops() // 2
