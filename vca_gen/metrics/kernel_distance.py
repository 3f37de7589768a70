"""The kernel distance of KID (Bińkowski et al., arXiv 1801.01401), on torch-fidelity's subsets."""

import numpy as np
from torch import Tensor

from vca_gen.runtime.progress import Progress

_SEED = 2020


def _mean_kernel(first: Tensor, second: Tensor) -> Tensor:
    """The mean of the cubic kernel over all pairs, leaving out a point's pair with itself."""
    values = (first @ second.T).div_(first.shape[1]).add_(1).pow_(3)
    if first is not second:
        return values.mean()
    return (values.sum() - values.trace()) / (len(first) * (len(first) - 1))


def squared_mmd(samples: Tensor, reference: Tensor) -> float:
    """The unbiased estimate of the squared maximum mean discrepancy between two sets of (points, features)."""
    samples, reference = samples.double(), reference.double().clone()
    within = _mean_kernel(samples, samples) + _mean_kernel(reference, reference)
    return (within - 2 * _mean_kernel(samples, reference)).item()


def kernel_distance(samples: Tensor, reference: Tensor, subsets: int = 100, size: int = 1000) -> tuple[float, float]:
    """KID's mean and standard deviation over random subsets. It has no bias, and so can be negative.

    Args:
        samples: Features of the generated images, one row each.
        reference: Features of the real ones.
        subsets: The number of subsets.
        size: The images in each, from each side. A smaller side lowers it.
    """
    size, random = min(size, len(samples), len(reference)), np.random.RandomState(_SEED)
    subsets = 1 if len(samples) == len(reference) == size else subsets
    values = [
        squared_mmd(*(points[random.choice(len(points), size, replace=False)] for points in (samples, reference)))
        for _ in Progress(range(subsets), desc="KID", unit=" subsets", delay=2, leave=False)
    ]
    return float(np.mean(values)), float(np.std(values))
