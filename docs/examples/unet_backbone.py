"""A small U-Net as the backbone.

vca-gen train --plugin docs/examples/unet_backbone.py --backbone unet --backbone-options width=64 --model SiT-S/2 ...

The model's name still gives the family, and so the objective and the samplers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import vca_gen


class Options(vca_gen.Settings):
    width: int = 32
    """The channels at full resolution. Twice as many are used at half of it."""
    dropout: float = 0.1


class Residual(nn.Module):
    def __init__(self, channels: int, condition_width: int, dropout: float) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm, self.dropout = nn.GroupNorm(1, channels), nn.Dropout(dropout)
        self.modulation = nn.Linear(condition_width, 2 * channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[..., None, None].chunk(2, dim=1)
        hidden = self.norm(self.first(F.silu(x))) * (1 + scale) + shift
        return x + self.second(self.dropout(F.silu(hidden)))


@vca_gen.register_backbone("unet", Options)
class UNet(nn.Module):
    def __init__(self, site: vca_gen.BackboneSite, options: Options) -> None:
        super().__init__()
        width = options.width
        self.last_time = 999 if site.config.family == "DiT" else 1
        self.time = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.label = nn.Embedding(site.num_classes + 1, width)  # The last row is for no class.
        self.enter = nn.Conv2d(site.shape[0], width, 3, padding=1)
        self.down, self.up = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.Conv2d(2 * width, width, 1)
        self.early, self.middle, self.late = (Residual(size * width, width, options.dropout) for size in (1, 2, 1))
        self.leave = nn.Conv2d(width, site.output_channels, 3, padding=1)

    def init_weights(self) -> None:
        """vca-gen calls this once, for a new model."""
        nn.init.zeros_(self.leave.weight)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        angles = t[:, None] / self.last_time * 2.0 ** torch.arange(8, device=t.device)
        condition = F.silu(self.time(torch.cat([angles.sin(), angles.cos()], dim=1)) + self.label(y))
        skip = self.early(self.enter(x), condition)
        coarse = self.up(self.middle(self.down(skip), condition))
        return self.leave(self.late(skip + F.interpolate(coarse, skip.shape[2:]), condition))
