"""The adaLN-Zero block and the output layer. Attribute names are those of the original DiT's files."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.ops.adaln import NORM_EPS, WIDTH_MULTIPLE, add_gated, fused_adaln, modulate
from vca_gen.ops.backend import HasKernels
from vca_gen.ops.norms import at_least_fp32
from vca_gen.ops.tiles import ADALN_TILES


def gelu(x: Tensor) -> Tensor:
    """The tanh form. Compiled, it is written with the equal sigmoid, which costs a fraction of a tanh."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    wide = at_least_fp32(x)
    return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(gelu(self.fc1(tokens)))


class Block(HasKernels):
    kernel_name, tile_choices = "adaLN", tuple(ADALN_TILES)

    def __init__(self, width: int, mixer: nn.Module, mlp_norm_eps: float = NORM_EPS) -> None:
        super().__init__()
        self.width, self.mlp_norm_eps = width, mlp_norm_eps
        self.attn = mixer
        self.mlp = MLP(width)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def why_not_covered(self) -> str | None:
        if self.mlp_norm_eps != NORM_EPS:
            return "the kernel does not cover diffusers' norm epsilon"
        return f"the kernel needs a width that {WIDTH_MULTIPLE} divides" if self.width % WIDTH_MULTIPLE else None

    def forward(self, stream: Tensor, condition: Tensor, grid: tuple[int, int]) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition).chunk(6, dim=1)
        if self.why_plain(stream.device, shift.dtype):
            stream = add_gated(stream, self.attn(modulate(stream, shift, scale), grid), gate)
            return add_gated(stream, self.mlp(modulate(stream, mlp_shift, mlp_scale, self.mlp_norm_eps)), mlp_gate)
        stream, tokens = fused_adaln(stream, None, None, shift, scale, self.tiles)
        stream, tokens = fused_adaln(stream, self.attn(tokens, grid), gate, mlp_shift, mlp_scale, self.tiles)
        return fused_adaln(stream, self.mlp(tokens), mlp_gate, None, None, self.tiles)[0]


class FinalLayer(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))

    def forward(self, stream: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition).chunk(2, dim=1)
        return self.linear(modulate(stream, shift, scale))
