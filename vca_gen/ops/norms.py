"""The norm that VCA and its rivals share. It computes in fp32 at least."""

import torch
from torch import Tensor

NORM_EPS = 1e-5


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rms_norm(values: Tensor, gain: Tensor, eps: float = NORM_EPS) -> Tensor:
    values = at_least_fp32(values)
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * gain
