"""The Inception Score and KID (Bińkowski et al., arXiv 1801.01401), both by torch-fidelity's functions on features."""

import statistics

from torch import Tensor

from vca_gen.evaluation.metrics.inputs import as_feature_pair, as_features
from vca_gen.runtime.progress import on_a_terminal

_SPLITS, _ADM_SPLIT_SIZE = 10, 5000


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
