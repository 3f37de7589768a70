"""The Inception Score and KID (Bińkowski et al., arXiv 1801.01401) by torch-fidelity's functions on features, and KID
with its standard error."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from vca_gen.evaluation.metrics.inputs import as_feature_pair, as_features
from vca_gen.runtime.progress import on_a_terminal

_SPLITS, _ADM_SPLIT_SIZE = 10, 5000
_ROWS = 1024


def inception_score(logits: Tensor, shuffle: bool = True) -> float:
    """The mean Inception Score over splits of the samples.

    Args:
        logits: One row a sample, without the last layer's bias.
        shuffle: Take ten splits after torch-fidelity's shuffle. Otherwise take ADM's runs of 5,000 in order, which
            gives far too low a score for samples that are sorted by class.
    """
    from torch_fidelity.metric_isc import isc_features_to_metric

    logits = as_features(logits, 1, "The Inception Score").detach()

    def score(rows: Tensor, splits: int) -> float:
        return isc_features_to_metric(rows.cpu(), splits, shuffle)["inception_score_mean"]

    if shuffle:
        return score(logits, min(_SPLITS, len(logits)))
    return statistics.fmean(score(run, 1) for run in logits.split(_ADM_SPLIT_SIZE))


def kernel_distance(samples: Tensor, reference: Tensor, subsets: int = 100, size: int = 1000) -> tuple[float, float]:
    """KID's mean and standard deviation over random subsets. It has no bias, and so can be negative.

    Args:
        samples: Features of the generated images, one row each.
        reference: Features of the real ones.
        subsets: The number of subsets.
        size: The images in each, from each side. A smaller side lowers it.
    """
    from torch_fidelity.metric_kid import kid_features_to_metric

    samples, reference = as_feature_pair(samples, reference, 2, "KID")
    size = min(size, len(samples), len(reference))
    if len(samples) == len(reference) == size:
        subsets = 1  # Every subset would hold all of both sides.
    sides = samples.detach().cpu().double(), reference.detach().cpu().double()
    found = kid_features_to_metric(
        *sides, kid_subsets=subsets, kid_subset_size=size, verbose=on_a_terminal() and subsets > 10
    )
    return found["kernel_inception_distance_mean"], found["kernel_inception_distance_std"]


class Estimate(NamedTuple):
    """A measured value, with its standard error."""

    value: float
    error: float


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    return (first @ second.T / first.shape[1] + 1) ** 3


def _means_over_other_groups(points: Tensor, groups: Tensor) -> Tensor:
    """Each point's mean kernel with the points of its set that are not of its group."""
    means = []
    for strip, own in zip(points.split(_ROWS), groups.split(_ROWS), strict=True):
        is_other = own[:, None] != groups
        means.append((_kernel(strip, points) * is_other).sum(1) / is_other.sum(1))
    return torch.cat(means)


def _variance_of_the_mean(values: Tensor, groups: Tensor) -> float:
    """For values that are independent only between their groups."""
    numbers = groups.unique(return_inverse=True)[1]
    sums = numbers.bincount(values - values.mean())
    return (sums.square().sum() * len(sums) / (len(sums) - 1) / len(values) ** 2).item()


class KernelDistance:
    """KID to one (points, features) reference, over all pairs.

    Its mean over all subsets of any size is its value for the whole set, so sets of unequal counts compare as if they
    had equal ones. Only the error differs.

    `groups` gives a number to each point, of which there must be two. Points that share one, such as the shots of a
    burst, are not independent, so their pairs are left out. By default each point stands alone.
    """

    def __init__(self, reference: Tensor, groups: Tensor | None = None) -> None:
        self._reference = as_features(reference, 2, "KID").double()
        self._groups = torch.arange(len(reference)) if groups is None else groups
        self._within = _means_over_other_groups(self._reference, self._groups)

    def __call__(self, features: Tensor, groups: Tensor | None = None) -> Estimate:
        """The error is that of the first order, from each side's spread in what its points add to the distance."""
        ours, groups = (
            as_features(features, 2, "KID").double(),
            torch.arange(len(features)) if groups is None else groups,
        )
        across = _kernel(ours, self._reference)
        of_ours, of_theirs = _means_over_other_groups(ours, groups) - across.mean(1), self._within - across.mean(0)
        variance = _variance_of_the_mean(of_ours, groups) + _variance_of_the_mean(of_theirs, self._groups)
        return Estimate((of_ours.mean() + of_theirs.mean()).item(), 2 * math.sqrt(variance))
