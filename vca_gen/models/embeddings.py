"""How patches, positions, times and labels enter the model. Attribute names are those of the original DiT's files."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.rotary import grid_positions

TIME_FEATURES = 256


def position_table(
    grid: tuple[int, int], width: int, stretched_from: tuple[int, int] | None = None, device: torch.device | None = None
) -> Tensor:
    """The fixed position embedding, (1, tokens, width), in quarters: sin(column), cos(column), sin(row), cos(row)."""
    frequencies = 10000.0 ** -(torch.arange(width // 4, dtype=torch.float64, device=device) / (width // 4))
    rows, columns = grid_positions(grid, frequencies.device, stretched_from, torch.float64)[0].T
    angles = [position.reshape(-1, 1) * frequencies for position in (columns, rows)]
    return torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], dim=1).float()[None]


class PatchEmbedding(nn.Module):
    """Projects the patches of (batch, channels, height, width) images to (batch, tokens, width).

    With `bottleneck`, as in JiT, each patch passes through that many values, with no bias and no activation.
    """

    def __init__(self, channels: int, width: int, patch_size: int, bottleneck: int | None = None) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(channels, bottleneck or width, patch_size, stride=patch_size, bias=not bottleneck)
        self.widen = nn.Linear(bottleneck, width) if bottleneck else None

    def forward(self, images: Tensor) -> Tensor:
        # The convolution as one matrix product: it leaves the tokens contiguous and its backward pass deterministic.
        patches = images.unfold(2, self.patch_size, self.patch_size).unfold(3, self.patch_size, self.patch_size)
        tokens = F.linear(patches.movedim(1, 3).flatten(3).flatten(1, 2), self.proj.weight.flatten(1), self.proj.bias)
        return tokens if self.widen is None else self.widen(tokens)


class TimeEmbedding(nn.Module):
    """Embeds (batch,) times as (batch, width), by sinusoidal features and an MLP."""

    def __init__(self, width: int, frequency_shift: int) -> None:
        super().__init__()
        self.frequency_shift = frequency_shift
        self.mlp = nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, t: Tensor) -> Tensor:
        half = TIME_FEATURES // 2
        exponents = -math.log(10000) * torch.arange(half, device=t.device, dtype=torch.float32)
        angles = t[:, None].float() * torch.exp(exponents / (half - self.frequency_shift))
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1).to(next(self.parameters()).dtype))


class LabelEmbedding(nn.Module):
    """Embeds (batch,) class labels as (batch, width)."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(rows, width)

    def forward(self, labels: Tensor) -> Tensor:
        return self.embedding_table(labels)
