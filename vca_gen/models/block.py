"""The adaLN-Zero block and the output layer. Attribute names are those of the original DiT's files."""

import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.ops.adaln import NORM_EPS, WIDTH_MULTIPLE, add_gated, fused_adaln, modulate
from vca_gen.ops.backend import HasKernels


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens), approximate="tanh"))


class Block(HasKernels):
    kernel_name = "adaLN"

    def __init__(self, width: int, mixer: nn.Module, mlp_norm_eps: float = NORM_EPS) -> None:
        super().__init__()
        self.width, self.mlp_norm_eps = width, mlp_norm_eps
        self.attn = mixer
        self.mlp = MLP(width)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def shape_obstacle(self) -> str | None:
        if self.mlp_norm_eps != NORM_EPS:
            return "the kernel does not cover diffusers' norm epsilon"
        return f"the kernel needs a width that {WIDTH_MULTIPLE} divides" if self.width % WIDTH_MULTIPLE else None

    def forward(self, stream: Tensor, condition: Tensor, grid: tuple[int, int]) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition).chunk(6, dim=1)
        if self.obstacle(stream.device, shift.dtype):
            stream = add_gated(stream, self.attn(modulate(stream, shift, scale), grid), gate)
            return add_gated(stream, self.mlp(modulate(stream, mlp_shift, mlp_scale, self.mlp_norm_eps)), mlp_gate)
        stream, tokens = fused_adaln(stream, None, None, shift, scale)
        stream, tokens = fused_adaln(stream, self.attn(tokens, grid), gate, mlp_shift, mlp_scale)
        return fused_adaln(stream, self.mlp(tokens), mlp_gate, None, None)[0]


class FinalLayer(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))

    def forward(self, stream: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition).chunk(2, dim=1)
        return self.linear(modulate(stream, shift, scale))
