"""The learned weight of a subtracted attention map, and the gain of the norm that follows it."""

import math

import torch
from torch import Tensor, nn

from vca_gen.ops.norms import at_least_fp32


class Contrast(nn.Module):
    """The learned lambda that weights a subtracted attention map, and the gain of the RMS norm that follows."""

    initial_lambda: Tensor

    def __init__(self, lambda_size: int, gain_size: int, depth: int) -> None:
        super().__init__()
        self.lambda_vectors = nn.Parameter(0.1 * torch.randn(4, lambda_size))
        self.gain = nn.Parameter(torch.ones(gain_size))
        # As a Python float it would make every block compile anew.
        self.register_buffer("initial_lambda", torch.tensor(0.8 - 0.6 * math.exp(-0.3 * depth)), persistent=False)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Lambda, a scalar, and the norm's multiplier, gain * (1 - initial lambda), of shape (gain_size,)."""
        a1, b1, a2, b2 = at_least_fp32(self.lambda_vectors)
        lam = (a1 * b1).sum().exp() - (a2 * b2).sum().exp() + self.initial_lambda
        return lam, at_least_fp32(self.gain) * (1 - self.initial_lambda)
