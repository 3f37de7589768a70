"""The convolutions that give the transformer a U's shape: an encoder before its blocks, and a decoder after them.

Each level of the U has half the sides of the one before, and its map skips across to the decoder. Detail and noise go
that way, so the tokens are left for what the whole picture shows. Maps are (batch, channels, height, width).
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.mixer import BLOCK_NORM_EPS
from vca_gen.models.config import ModelConfig


def _normed(features: Tensor) -> Tensor:
    """A layer norm over each place's channels. It needs no other place, so the model takes any size."""
    return F.layer_norm(features.movedim(1, -1), features.shape[1:2], eps=BLOCK_NORM_EPS).movedim(-1, 1)


def _on_its_grid(stream: Tensor, skips: list[Tensor]) -> Tensor:
    return stream.unflatten(1, (skips[-1].shape[2] // 2, skips[-1].shape[3] // 2)).movedim(-1, 1)


def _modulation(width: int, values: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), nn.Linear(width, values))


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions, modulated and gated by the (batch, width) condition as a transformer block is."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.adaLN_modulation = _modulation(width, 3 * channels)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.adaLN_modulation(condition)[..., None, None].chunk(3, dim=1)
        modulated = torch.addcmul(shift, _normed(features), 1 + scale)
        return torch.addcmul(features, self.conv2(F.silu(self.conv1(modulated))), gate)


class Encoder(nn.Module):
    """From the model's input to (batch, tokens, width), and each level's map."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        stride, widths = config.stem_stride, [*config.stem, config.width]
        self.first = nn.Conv2d(config.in_channels, widths[0], stride + 2, stride, padding=1)
        self.levels = nn.ModuleList(ResidualBlock(channels, config.width) for channels in config.stem)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in itertools.pairwise(widths))

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, list[Tensor]]:
        features, skips = self.first(x).contiguous(memory_format=torch.channels_last), []
        for level, down in zip(self.levels, self.down, strict=True):
            skips.append(level(features, condition))
            features = down(skips[-1])
        return features.movedim(1, -1).flatten(1, 2), skips


class EarlyHead(nn.Module):
    """A weak prediction for internal guidance: one convolution on each of the encoder's maps and on the stream. No
    gradient goes back from it, so the model learns as it would without it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = [*config.stem, config.width]
        self.strides = [config.stem_stride << level for level in range(len(widths))]
        self.adaLN_modulation = nn.ModuleList(_modulation(config.width, 2 * channels) for channels in widths)
        self.last = nn.ModuleList(
            nn.Conv2d(channels, config.output_channels * stride**2, kernel, padding=kernel // 2)
            for channels, stride, kernel in zip(widths, self.strides, [3] * len(config.stem) + [1], strict=True)
        )

    def forward(self, stream: Tensor, condition: Tensor, skips: list[Tensor]) -> Tensor:
        maps, parts = [*skips, _on_its_grid(stream, skips)], []
        for features, modulation, last, stride in zip(
            maps, self.adaLN_modulation, self.last, self.strides, strict=True
        ):
            shift, scale = modulation(condition.detach())[..., None, None].chunk(2, dim=1)
            parts.append(F.pixel_shuffle(last(torch.addcmul(shift, _normed(features.detach()), 1 + scale)), stride))
        return torch.stack(parts).sum(0)


class Decoder(nn.Module):
    """From the last block's (batch, tokens, width) stream and the encoder's maps to the model's output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.stride, widths = config.stem_stride, [*config.stem, config.width]
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in itertools.pairwise(widths))
        self.levels = nn.ModuleList(ResidualBlock(channels, config.width) for channels in config.stem)
        self.adaLN_modulation = _modulation(config.width, 2 * widths[0])
        self.last = nn.Conv2d(widths[0], config.output_channels * self.stride**2, 3, padding=1)

    def forward(self, stream: Tensor, condition: Tensor, skips: list[Tensor]) -> Tensor:
        features = _normed(_on_its_grid(stream, skips))
        for level, up, skip in reversed(list(zip(self.levels, self.up, skips, strict=True))):
            features = level(skip + F.pixel_shuffle(up(features), 2), condition)
        shift, scale = self.adaLN_modulation(condition)[..., None, None].chunk(2, dim=1)
        return F.pixel_shuffle(self.last(torch.addcmul(shift, _normed(features), 1 + scale)), self.stride).contiguous()
