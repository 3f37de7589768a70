"""A 3 x 3 depthwise convolution as nine shifted products, which the compiler fuses with the work around them.

A library's convolution would be a kernel of its own, with a copy of each whole tensor into the layout that it wants.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.runtime.devices import at_least_fp32


def _shifted(image: Tensor) -> list[Tensor]:
    """The nine shifted views of a zero-padded (batch, height, width, channels) image, one for each tap."""
    padded, (height, width) = F.pad(at_least_fp32(image), (0, 0, 1, 1, 1, 1)), image.shape[1:3]
    return [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]


class _ShiftedSums(torch.autograd.Function):
    """The depthwise convolution, with an explicit backward pass, since autograd's would pad and add nine gradients."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(image, taps)
        return sum((view * tap for view, tap in zip(_shifted(image), taps, strict=True)), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        image, taps = ctx.saved_tensors
        # The output that read a place through a tap lies under the opposite tap.
        readers = _shifted(upstream)[::-1]
        products = [reader * tap for reader, tap in zip(readers, taps, strict=True)]
        dtaps = torch.stack([(reader * image).sum((0, 1, 2)) for reader in readers])
        return sum(products[1:], products[0]).to(image.dtype), dtaps, readers[4].sum((0, 1, 2))


def shifted_sums(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Equals `conv2d(image, weight, bias, padding=1, groups=channels)`."""
    sums = _ShiftedSums.apply(image.movedim(1, -1), weight.flatten(1).T.contiguous(), bias)
    # Were a cast that changes nothing the Function's last step, torch 2.11 would compile its gradients to zeros.
    return sums.to(image.dtype).movedim(-1, 1)
