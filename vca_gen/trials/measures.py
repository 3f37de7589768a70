"""How a trial measures error."""

import math

import torch
from torch import Tensor

# A relative error that rounding alone can reach: two units in the last place, and for fp32 a long sum's worth.
ROUNDING = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.6e-2}


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Infinite if either tensor is not finite."""
    gap = torch.linalg.vector_norm(found.float() - expected.float()).item()
    error = gap and gap / max(torch.linalg.vector_norm(expected.float()).item(), 1e-30)
    return error if math.isfinite(error) else math.inf
