"""A SiT with a wide head of two blocks, as in RAE (Zheng et al., "Diffusion Transformers with Representation
Autoencoders"). The head embeds the input afresh, and the transformer's stream is its condition, token by token.

vca-gen train --plugin docs/examples/wide_head.py --backbone wide-head --backbone-options width=2048 heads=16 ...

As a subclass of our transformer it keeps alignment, routing, Muon and the kernels.
"""

import torch.nn.functional as F
from torch import Tensor, nn

import vca_gen


class Options(vca_gen.Settings):
    width: int = 256
    heads: int = 4


def modulated(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:]) * (1 + scale) + shift


class WideBlock(nn.Module):
    def __init__(self, width: int, heads: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.attn = vca_gen.VisualContrastAttention(width, heads, pool=[min(8, (side + 1) // 2) for side in grid])
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.adaLN_modulation = nn.Linear(width, 6 * width)  # A layer of this name starts at zero.

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition).chunk(6, dim=-1)
        tokens = tokens + gate * self.attn(modulated(tokens, shift, scale), self.grid)
        return tokens + mlp_gate * self.mlp(modulated(tokens, mlp_shift, mlp_scale))


@vca_gen.register_backbone("wide-head", Options)
class WideHead(vca_gen.Backbone):
    def __init__(self, site: vca_gen.BackboneSite, options: Options) -> None:
        super().__init__(config := site.config)
        width, patch = options.width, config.patch_size
        self.widen = nn.Linear(config.width, width)
        self.wide_embedder = nn.Conv2d(config.in_channels, width, patch, stride=patch)
        self.wide_blocks = nn.ModuleList(WideBlock(width, options.heads, config.grid) for _ in range(2))
        self.adaLN_modulation = nn.Linear(width, 2 * width)
        self.final_layer = nn.Linear(width, patch**2 * site.output_channels)

    def head(self, stream: Tensor, condition: Tensor, x: Tensor, t: Tensor) -> Tensor:
        by_token = F.silu(self.widen(F.silu(stream + self.t_embedder(t)[:, None])))
        tokens = self.wide_embedder(x).flatten(2).mT
        for block in self.wide_blocks:
            tokens = block(tokens, by_token)
        return self.final_layer(modulated(tokens, *self.adaLN_modulation(by_token).chunk(2, dim=-1)))
