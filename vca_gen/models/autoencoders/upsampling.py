"""The upsampling layers of diffusers' decoders, in four ninths of their arithmetic on a CPU."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class FusedUpsampling(nn.Module):
    """Doubles a (batch, channels, height, width) image by repeating its pixels, and applies a 3 x 3 convolution.

    It takes the place of diffusers' `Upsample2D`, under the same parameter names.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, image: Tensor) -> Tensor:
        if image.device.type != "cpu":  # cuDNN's transposed convolution may not give the same bits twice.
            return self.conv(F.interpolate(image, scale_factor=2.0))
        # Taps that would read the same pixel are added up first, which leaves a transposed convolution of 4 x 4.
        taps = F.pad(self.conv.weight.flip(2, 3), (1, 1, 1, 1))
        taps = taps[..., 1:] + taps[..., :-1]
        taps = taps[..., 1:, :] + taps[..., :-1, :]
        return F.conv_transpose2d(image, taps.transpose(0, 1), self.conv.bias, stride=2, padding=1)


def fuse_upsampling(decoder: Any) -> None:
    """Changes the decoder of an AutoencoderKL in place."""
    for block in decoder.up_blocks:
        if type(block).__name__ == "UpDecoderBlock2D" and block.upsamplers:
            block.upsamplers = nn.ModuleList(FusedUpsampling(each.conv) for each in block.upsamplers)
