"""Our reading of soft clustering by EM (Ghosh and Kisku, arXiv 2606.14753): tokens mix through a Gaussian mixture.

Its abstract and a summary were all that was available, so the equations are ours. docs/attention.md has them.
"""

import math

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from vca_gen.attention.mixer import Grid, join_heads, pool_tokens, split_heads
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.devices import at_least_fp32
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import MOST_MIXER_SIZE, MOST_POOL_CELLS

_VARIANCE_FLOOR = 1e-2


class GMMOptions(Settings):
    """The options of Gaussian-mixture attention."""

    side: int = Field(4, gt=0, le=math.isqrt(MOST_POOL_CELLS))
    """The clusters start from a pooled grid of this side."""
    iterations: int = Field(2, ge=0, le=MOST_MIXER_SIZE)
    """Rounds of EM."""
    temperature: PositiveFloat = 1.0
    """Divides the responsibilities' logits. 1 is true EM. One as large as attention's merges all the clusters."""


@register_attention("gmm", GMMOptions)
class MixtureAttention(nn.Module):
    """Fits a diagonal Gaussian mixture to each head's tokens by EM, and gives each token its clusters' mean values."""

    def __init__(self, site: Site, options: GMMOptions) -> None:
        super().__init__()
        self.num_heads, self.pool = site.num_heads, (options.side, options.side)
        self.iterations, self.temperature = options.iterations, options.temperature
        self.features_and_values = nn.Linear(site.dim, 2 * site.dim)
        self.proj = nn.Linear(site.dim, site.dim)
        self.position_weight = nn.Parameter(torch.zeros(site.num_heads, math.prod(site.grid), 1))
        self.moment_weight = nn.Parameter(torch.zeros(2, site.num_heads, 1, 1))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        projected = self.features_and_values(tokens)
        # The expanded square below cancels badly in half precision.
        with torch.autocast("cuda" if tokens.is_cuda else "cpu", enabled=False):
            mixed = self._cluster(at_least_fp32(projected), tuple(grid))
        return self.proj(mixed.to(projected.dtype))

    def _cluster(self, projected: Tensor, grid: Grid) -> Tensor:
        features, values = projected.chunk(2, dim=-1)
        z, v, means = (
            split_heads(x, self.num_heads) for x in (features, values, pool_tokens(features, grid, self.pool))
        )
        moments = torch.stack([z.mean(-1, keepdim=True), z.var(-1, correction=0, keepdim=True)], dim=1)
        emphasis = 2 * torch.sigmoid(self.position_weight + (self.moment_weight * moments).sum(1))
        squares, variances, log_prior = z * z, torch.ones_like(means), torch.zeros_like(means[..., :1].mT)
        for iteration in range(self.iterations + 1):
            constant = (means * means / variances + variances.log()).sum(-1)[..., None, :]
            distances = squares @ variances.reciprocal().mT - 2 * z @ (means / variances).mT + constant
            responsibility = ((log_prior - distances / 2) / self.temperature).softmax(-1)
            mass = (emphasis * responsibility).sum(-2, keepdim=True) + 1e-6
            membership = (emphasis * responsibility / mass).mT
            if iteration < self.iterations:
                means = membership @ z
                variances = (membership @ squares - means * means).clamp(min=0) + _VARIANCE_FLOOR
                log_prior = mass.log()  # Its normaliser would cancel in the softmax.
        return join_heads(responsibility @ (membership @ v))
