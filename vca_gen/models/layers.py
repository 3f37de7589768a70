"""The transformer's layers: the embeddings, the adaLN-Zero block and the output layer.

Attribute names are those of the original DiT's files.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.backend import HasKernels
from vca_gen.attention.kernels.adaln import WIDTH_MULTIPLE, fused_adaln
from vca_gen.attention.kernels.tiles import ADALN_TILES
from vca_gen.attention.mixer import BLOCK_NORM_EPS, RMSNorm
from vca_gen.attention.rotary import grid_positions
from vca_gen.models.config import BlockOptions, ModelConfig
from vca_gen.models.dropout import KeyedDropout
from vca_gen.runtime.devices import at_least_fp32, widest_float
from vca_gen.runtime.forward_mode import in_forward_mode

TIME_FEATURES = 256
_GELU_SLOPE, _GELU_CUBE = math.sqrt(8 / math.pi), 0.044715


def position_table(
    grid: tuple[int, int], width: int, stretched_from: tuple[int, int] | None = None, device: torch.device | None = None
) -> Tensor:
    """The fixed position embedding, (1, tokens, width), in quarters: sin(column), cos(column), sin(row), cos(row)."""
    dtype = widest_float(device or torch.get_default_device())
    frequencies = 10000.0 ** -(torch.arange(width // 4, dtype=dtype, device=device) / (width // 4))
    rows, columns = grid_positions(grid, frequencies.device, stretched_from, dtype)[0].T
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


def gelu(x: Tensor) -> Tensor:
    """GELU's tanh approximation. Where it pays, it is computed by the equivalent sigmoid, which costs far less."""
    if torch.compiler.is_compiling():
        wide = at_least_fp32(x)
        return (wide * torch.sigmoid(_GELU_SLOPE * (wide + _GELU_CUBE * wide**3))).to(x.dtype)
    if x.device.type == "cpu" and x.dtype == torch.float32 and not (torch.is_grad_enabled() or in_forward_mode()):
        # In place, since each new tensor of this size would cost as much as the saving.
        return x.square().mul_(_GELU_SLOPE * _GELU_CUBE).add_(_GELU_SLOPE).mul_(x).sigmoid_().mul_(x)
    return F.gelu(x, approximate="tanh")


class MLP(nn.Module):
    """The block's feed-forward network: two linear layers around a GELU, with a hidden size of 4 x width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        hidden = gelu(self.fc1(tokens))
        return self.fc2(dropout(hidden) if dropout else hidden)


class SwiGLU(nn.Module):
    """The SwiGLU feed-forward network, with LightningDiT's parameter names and hidden size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w12 = nn.Linear(width, 2 * (8 * width // 3))
        self.w3 = nn.Linear(8 * width // 3, width)

    def forward(self, tokens: Tensor, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        gate, values = self.w12(tokens).chunk(2, dim=-1)
        hidden = F.silu(gate) * values
        return self.w3(dropout(hidden) if dropout else hidden)


def _norm(width: int, options: BlockOptions) -> RMSNorm | None:
    """An `RMSNorm`, or None for the layer norm, which has no parameters and so needs no module."""
    return RMSNorm(width) if options.norm == "rms" else None


def _modulated(
    stream: Tensor, norm: RMSNorm | None, shift: Tensor, scale: Tensor, eps: float = BLOCK_NORM_EPS
) -> Tensor:
    normed = F.layer_norm(stream, stream.shape[-1:], eps=eps) if norm is None else norm(stream)
    return torch.addcmul(shift[:, None], normed, 1 + scale[:, None].to(normed.dtype))


class Block(HasKernels):
    """An adaLN-Zero transformer block: a token mixer and an MLP, each modulated and gated by the condition."""

    kernel_name, tile_choices = "adaLN", tuple(ADALN_TILES)

    def __init__(self, mixer: nn.Module, options: ModelConfig, index: int = 0) -> None:
        super().__init__()
        width = options.width
        self.width, self.mlp_norm_eps, self.rope = width, options.mlp_norm_eps, options.rope
        self.attn = mixer
        self.mlp = SwiGLU(width) if options.mlp == "swiglu" else MLP(width)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm1, self.norm2 = _norm(width, options), _norm(width, options)
        self.has_dropout = bool(share := options.dropout_of(index))
        if share:
            self.mixer_dropout = KeyedDropout(share, width, 2 * index)
            self.mlp_dropout = KeyedDropout(share, 4 * width, 2 * index + 1)

    def why_not_covered(self) -> str | None:
        if self.mlp_norm_eps != BLOCK_NORM_EPS:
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

    def _mixed(self, tokens: Tensor, place: tuple[Any, ...], keys: Tensor | None) -> Tensor:
        mixed = self.attn(tokens, *place)
        return self.mixer_dropout(mixed, keys) if self.has_dropout else mixed

    def _fed_forward(self, tokens: Tensor, keys: Tensor | None) -> Tensor:
        if self.has_dropout:
            return self.mlp(tokens, lambda hidden: self.mlp_dropout(hidden, keys))
        return self.mlp(tokens)

    def forward(
        self,
        stream: Tensor,
        condition: Tensor,
        grid: tuple[int, int],
        positions: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        """Updates the (batch, tokens, width) stream under a (batch, width) condition.

        `positions` holds the tokens' rows and columns, where those are not simply the grid's. `keys` are those of
        `KeyedDropout`.
        """
        modulation = self.adaLN_modulation(condition)
        if self.rope and positions is None:
            positions = grid_positions(grid, stream.device)
        place = (grid, positions) if self.rope else (grid,)  # Only a mixer that takes rope takes positions.
        if self.why_plain(stream.device, modulation.dtype):
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=1)
            tokens = _modulated(stream, self.norm1, shift, scale)
            stream = torch.addcmul(stream, self._mixed(tokens, place, keys), gate[:, None])
            tokens = _modulated(stream, self.norm2, mlp_shift, mlp_scale, self.mlp_norm_eps)
            return torch.addcmul(stream, self._fed_forward(tokens, keys), mlp_gate[:, None])
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self._with_gains(modulation).chunk(6, dim=1)
        centred = self.norm1 is None  # A layer norm subtracts the mean, and an RMS norm does not.
        options = self.tiles, centred
        stream, tokens = fused_adaln(stream, None, None, shift, scale, *options)
        stream, tokens = fused_adaln(stream, self._mixed(tokens, place, keys), gate, mlp_shift, mlp_scale, *options)
        return fused_adaln(stream, self._fed_forward(tokens, keys), mlp_gate, None, None, *options)[0]


class FinalLayer(nn.Module):
    """The output layer: an adaLN-modulated norm, and a linear map from each token to its patch's values."""

    def __init__(self, options: ModelConfig) -> None:
        super().__init__()
        width = options.width
        self.linear = nn.Linear(width, options.patch_size**2 * options.head_channels)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))
        self.norm_final = _norm(width, options)

    def forward(self, stream: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition).chunk(2, dim=1)
        return self.linear(_modulated(stream, self.norm_final, shift, scale))
