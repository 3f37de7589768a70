"""The Fréchet distance between two Gaussians, fitted in float64 a batch at a time."""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from vca_gen.evaluation.metrics.inputs import as_features
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import generator_for

_MOST_PARTS = 4


class Gaussian(NamedTuple):
    """The mean and covariance of a set of features, in float64."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> "Gaussian":
        """Fits a Gaussian to features of shape (examples, size)."""
        moments = RunningMoments()
        moments.add(as_features(features, 2, "A Gaussian"))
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


def _checked(gaussian: Gaussian) -> Gaussian:
    if not isinstance(gaussian, Gaussian):
        raise UserError("frechet_distance takes two Gaussians. Make each with Gaussian.fit(features).")
    mean, covariance = (torch.as_tensor(each).double().cpu() for each in gaussian)
    if mean.ndim != 1 or covariance.shape != mean.shape * 2:
        raise UserError("A Gaussian needs a vector as its mean, and a square matrix of that size as its covariance.")
    return Gaussian(mean, covariance)


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """The squared Fréchet distance, as in FID. It uses symmetric eigenvalues, so it is real however few the samples.

    Args:
        first: Of one set, as `Gaussian.fit` gives it.
        second: Of the other.
    """
    first, second = _checked(first), _checked(second)
    if first.mean.shape != second.mean.shape:
        raise UserError(f"One Gaussian has {len(first.mean)} features, and the other {len(second.mean)}.")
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


def parts_of(points: Tensor, count: int) -> list[Tensor]:
    """A few seeded parts of the (points, features), each of `count` points."""
    shuffled = points[torch.randperm(len(points), generator=generator_for("equal counts"))]
    return [part for part in shuffled.split(count) if len(part) == count][:_MOST_PARTS]


def distance_of_parts(points: Tensor, count: int, reference: Gaussian) -> float:
    """The distance that `count` of the (points, features) have to the reference, as the mean over a few such parts."""
    return statistics.fmean(frechet_distance(Gaussian.fit(part), reference) for part in parts_of(points, count))
