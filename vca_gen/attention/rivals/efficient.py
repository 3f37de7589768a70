"""Efficient attention (Shen et al., arXiv 1812.01243): one softmax over q's channels and one over k's tokens."""

from torch import Tensor

from vca_gen.attention.mixer import Grid, ProjectedMixer, join_heads
from vca_gen.attention.registry import Site, register_attention
from vca_gen.runtime.registry import NoOptions


@register_attention("efficient")
class EfficientAttention(ProjectedMixer):
    """Linear attention that computes softmax(q) @ (softmax(k)^T @ v)."""

    def __init__(self, site: Site, options: NoOptions) -> None:
        super().__init__(site.dim, site.num_heads)

    def mix(self, qkv: Tensor, grid: Grid) -> Tensor:
        q, k, v = self.heads(qkv)
        return join_heads(q.softmax(-1) @ (k.softmax(-2).mT @ v))
