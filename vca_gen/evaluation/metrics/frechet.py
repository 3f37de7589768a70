"""The Fréchet distance between two Gaussians, fitted in float64 a batch at a time."""

from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    """The mean and covariance of a set of features, in float64."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> "Gaussian":
        """Fits a Gaussian to features of shape (examples, size)."""
        moments = RunningMoments()
        moments.add(features)
        return moments.gaussian()


class RunningMoments:
    """Accumulates the mean and covariance of features in float64, a batch at a time."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, features: Tensor) -> None:
        features = features.double()
        if self.count == 0:
            # Summing around a point near the mean avoids catastrophic cancellation.
            self._origin = features.mean(0)
            self._sum = torch.zeros_like(self._origin)
            self._products = torch.outer(self._sum, self._sum)
        centred = features - self._origin
        self.count += len(features)
        self._sum += centred.sum(0)
        self._products.addmm_(centred.T, centred)

    def gaussian(self) -> Gaussian:
        offset = self._sum / self.count
        covariance = (self._products - self.count * torch.outer(offset, offset)) / (self.count - 1)
        return Gaussian((self._origin + offset).cpu(), covariance.cpu())


def _root(eigenvalues: Tensor) -> Tensor:
    """The square roots of eigenvalues. Those at rounding level count as zero, since their roots would add up."""
    floor = eigenvalues.max() * torch.finfo(torch.float64).eps * 8
    return torch.where(eigenvalues > floor, eigenvalues, 0).sqrt()


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """The squared Fréchet distance, as in FID. It uses symmetric eigenvalues, so it is real however few the samples.

    Args:
        first: Of one set, as `Gaussian.fit` gives it.
        second: Of the other.
    """
    values, vectors = torch.linalg.eigh(first.covariance)
    half = vectors * _root(values)
    overlap = _root(torch.linalg.eigvalsh(half.T @ second.covariance @ half)).sum()
    spread = first.covariance.trace() + second.covariance.trace() - 2 * overlap
    return max(0.0, ((first.mean - second.mean).square().sum() + spread).item())


def frechet_distance_of_points(first: Tensor, second: Tensor) -> float:
    """The distance between the Gaussians of two sets of (points, features). For few points it is far quicker than
    fitting them, since it never forms a covariance."""
    sets = [each.double() for each in (first, second)]
    if min(map(len, sets)) > first.shape[1]:
        return frechet_distance(*map(Gaussian.fit, sets))
    ours, theirs = ((each - each.mean(0)) / (len(each) - 1) ** 0.5 for each in sets)
    spread = ours.square().sum() + theirs.square().sum() - 2 * torch.linalg.svdvals(ours @ theirs.T).sum()
    return max(0.0, ((sets[0].mean(0) - sets[1].mean(0)).square().sum() + spread).item())
