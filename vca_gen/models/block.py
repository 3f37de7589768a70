"""The adaLN-Zero block and the output layer. Attribute names are those of the original DiT's files."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.rotary import RMSNorm, grid_positions
from vca_gen.models.config import BlockOptions
from vca_gen.ops.adaln import NORM_EPS, WIDTH_MULTIPLE, add_gated, fused_adaln, modulate
from vca_gen.ops.backend import HasKernels
from vca_gen.ops.norms import at_least_fp32
from vca_gen.ops.tiles import ADALN_TILES

_PLAIN = BlockOptions()


def gelu(x: Tensor) -> Tensor:
    """GELU's tanh approximation. When compiled it uses the equivalent sigmoid, which costs a fraction of a tanh."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    wide = at_least_fp32(x)
    return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))).to(x.dtype)


class MLP(nn.Module):
    """The block's feed-forward network: two linear layers around a GELU, with a hidden size of 4 x width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(gelu(self.fc1(tokens)))


class SwiGLU(nn.Module):
    """The SwiGLU feed-forward network, with LightningDiT's parameter names and hidden size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w12 = nn.Linear(width, 2 * (8 * width // 3))
        self.w3 = nn.Linear(8 * width // 3, width)

    def forward(self, tokens: Tensor) -> Tensor:
        gate, values = self.w12(tokens).chunk(2, dim=-1)
        return self.w3(F.silu(gate) * values)


def _norm(width: int, options: BlockOptions) -> RMSNorm | None:
    """An `RMSNorm`, or None for the layer norm, which has no parameters and so needs no module."""
    return RMSNorm(width) if options.norm == "rms" else None


def _modulated(stream: Tensor, norm: RMSNorm | None, shift: Tensor, scale: Tensor, eps: float = NORM_EPS) -> Tensor:
    if norm is None:
        return modulate(stream, shift, scale, eps)
    return torch.addcmul(shift[:, None], norm(stream), 1 + scale[:, None].to(stream.dtype))


class Block(HasKernels):
    """An adaLN-Zero transformer block: a token mixer and an MLP, each modulated and gated by the condition."""

    kernel_name, tile_choices = "adaLN", tuple(ADALN_TILES)

    def __init__(
        self, width: int, mixer: nn.Module, mlp_norm_eps: float = NORM_EPS, options: BlockOptions = _PLAIN
    ) -> None:
        super().__init__()
        self.width, self.mlp_norm_eps, self.rope = width, mlp_norm_eps, options.rope
        self.attn = mixer
        self.mlp = SwiGLU(width) if options.mlp == "swiglu" else MLP(width)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm1, self.norm2 = _norm(width, options), _norm(width, options)

    def why_not_covered(self) -> str | None:
        if self.mlp_norm_eps != NORM_EPS:
            return "the kernel does not cover diffusers' norm epsilon"
        return f"the kernel needs a width that {WIDTH_MULTIPLE} divides" if self.width % WIDTH_MULTIPLE else None

    def _with_gains(self, modulation: Tensor) -> Tensor:
        """The modulation with the RMS norms' gains folded into its two scales, since the kernel has no gain."""
        if self.norm1 is None or self.norm2 is None:
            return modulation
        parts = list(modulation.chunk(6, dim=1))
        for index, norm in ((1, self.norm1), (4, self.norm2)):
            parts[index] = (norm.weight * (1 + at_least_fp32(parts[index])) - 1).to(modulation.dtype)
        return torch.cat(parts, dim=1)

    def forward(
        self, stream: Tensor, condition: Tensor, grid: tuple[int, int], positions: Tensor | None = None
    ) -> Tensor:
        """Updates the (batch, tokens, width) stream under a (batch, width) condition.

        `positions` holds the tokens' rows and columns, where they are stretched or a route has chosen them.
        """
        modulation = self.adaLN_modulation(condition)
        place = (
            (grid, grid_positions(grid, stream.device) if positions is None else positions) if self.rope else (grid,)
        )
        if self.why_plain(stream.device, modulation.dtype):
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=1)
            stream = add_gated(stream, self.attn(_modulated(stream, self.norm1, shift, scale), *place), gate)
            tokens = _modulated(stream, self.norm2, mlp_shift, mlp_scale, self.mlp_norm_eps)
            return add_gated(stream, self.mlp(tokens), mlp_gate)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self._with_gains(modulation).chunk(6, dim=1)
        options = self.tiles, self.norm1 is None
        stream, tokens = fused_adaln(stream, None, None, shift, scale, *options)
        stream, tokens = fused_adaln(stream, self.attn(tokens, *place), gate, mlp_shift, mlp_scale, *options)
        return fused_adaln(stream, self.mlp(tokens), mlp_gate, None, None, *options)[0]


class FinalLayer(nn.Module):
    """The output layer: an adaLN-modulated norm, and a linear map from each token to its patch's values."""

    def __init__(self, width: int, outputs: int, options: BlockOptions = _PLAIN) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.norm_final = _norm(width, options)

    def forward(self, stream: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition).chunk(2, dim=1)
        return self.linear(_modulated(stream, self.norm_final, shift, scale))
