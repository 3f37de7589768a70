"""Hydra attention (Bolya et al., arXiv 2209.07484): as many heads as channels."""

import torch.nn.functional as F
from torch import Tensor

from vca_gen.attention.mixer import Grid, ProjectedMixer
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.devices import at_least_fp32
from vca_gen.runtime.registry import NoOptions


@register_attention("hydra")
class HydraAttention(ProjectedMixer):
    """Linear attention with a head per channel: the normalised q gates the sum over tokens of normalised k times v."""

    def __init__(self, site: Site, options: NoOptions) -> None:
        super().__init__(site.dim, site.num_heads)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        q, k, v = at_least_fp32(qkv).chunk(3, dim=-1)
        pooled = (F.normalize(k, dim=-1, eps=1e-6) * v).sum(1, keepdim=True)
        return (F.normalize(q, dim=-1, eps=1e-6) * pooled).to(qkv.dtype)
