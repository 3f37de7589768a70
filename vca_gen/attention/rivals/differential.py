"""Differential attention (Ye et al., arXiv 2410.05258): the difference of two full softmax maps."""

import torch.nn.functional as F
from torch import Tensor

from vca_gen.attention.mixer import Grid, ProjectedMixer, join_heads, rms_norm
from vca_gen.attention.registry import Site, register_attention
from vca_gen.attention.vca import Contrast
from vca_gen.runtime.devices import at_least_fp32
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings


class DifferentialOptions(Settings):
    """The options of differential attention."""

    halve_heads: bool = True
    """Use half as many heads of twice the size, as its authors do. The VCA paper's recap keeps them all."""


@register_attention("differential", DifferentialOptions)
class DifferentialAttention(ProjectedMixer):
    """Splits each head's q and k in two, and subtracts lambda times the second softmax map from the first."""

    def __init__(self, site: Site, options: DifferentialOptions) -> None:
        if options.halve_heads and site.num_heads % 2:
            raise UserError(f"{site.num_heads} heads cannot be halved. Set the option halve_heads to false.")
        super().__init__(site.dim, site.num_heads // (2 if options.halve_heads else 1))
        self.contrast = Contrast(self.head_dim // 2, self.head_dim, site.block_index)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        q, k, v = self.heads(qkv)
        halves = zip(q.chunk(2, dim=-1), k.chunk(2, dim=-1), strict=True)
        first, second = (at_least_fp32(F.scaled_dot_product_attention(*pair, v)) for pair in halves)
        lam, gain = self.contrast()
        return join_heads(rms_norm(first - lam * second, gain).to(v.dtype))
