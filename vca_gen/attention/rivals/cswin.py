"""CSWin's cross-shaped stripes (Dong et al., arXiv 2107.00652). Putting VCA inside a stripe is our reading."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from vca_gen.attention.mixer import Grid, ProjectedMixer
from vca_gen.attention.registry import Site, create_attention, register_attention
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import MOST_MIXER_SIZE


class CSwinOptions(Settings):
    """The options of CSWin's stripe attention."""

    stripe: int = Field(2, gt=0, le=MOST_MIXER_SIZE)
    """A stripe's width, in tokens."""
    inner: Literal["vca", "softmax"] = "vca"
    """The attention within a stripe."""
    local: bool = True
    """Add a depthwise convolution of V within each stripe, which is CSWin's positional encoding."""


@register_attention("cswin", CSwinOptions)
class StripeAttention(ProjectedMixer):
    """Half of the heads attend within bands of rows, and the rest within bands of columns."""

    def __init__(self, site: Site, options: CSwinOptions) -> None:
        super().__init__(site.dim, site.num_heads)
        if site.num_heads < 2:
            raise UserError("cswin needs at least two heads, one for each direction.")
        self.stripe, self.halves = options.stripe, nn.ModuleList()
        for heads, (across, along) in (((site.num_heads + 1) // 2, site.grid), (site.num_heads // 2, site.grid[::-1])):
            within = Site(heads * self.head_dim, heads, (min(self.stripe, across), along), site.block_index)
            inner: Any = create_attention(options.inner, within, {"local": options.local})
            del inner.qkv, inner.proj  # Both directions share this layer's own.
            self.halves.append(inner)

    def _within_rows(self, inner: Any, image: Tensor) -> Tensor:
        """Attention within each band of rows: (batch, height, width, 3 x dim) to (batch, height, width, dim).

        A narrower last stripe is run separately, so that no padding is attended to.
        """
        batch, height, width, _ = image.shape
        left_over, mixed = height % self.stripe, []
        for part, rows in zip(image.split([height - left_over, left_over], 1), (self.stripe, left_over), strict=True):
            if part.shape[1]:
                stripes = part.reshape(-1, rows * width, part.shape[-1]).contiguous()
                mixed.append(inner.mix(stripes, (rows, width)).reshape(batch, -1, width, inner.dim))
        return torch.cat(mixed, 1)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        of_rows: Any = self.halves[0]
        image = qkv.unflatten(1, grid).unflatten(-1, (3, self.dim))
        rows = self._within_rows(of_rows, image[..., : of_rows.dim].flatten(-2))
        columns = self._within_rows(self.halves[1], image[..., of_rows.dim :].flatten(-2).transpose(1, 2))
        return torch.cat([rows, columns.transpose(1, 2)], -1).flatten(1, 2)
