"""The Inception Score, from logits without the last layer's bias."""

import statistics

import numpy as np
import torch
from torch import Tensor

_SPLITS, _SHUFFLE_SEED, _ADM_SPLIT_SIZE = 10, 2020, 5000


def inception_score(logits: Tensor, shuffle: bool = True) -> float:
    """The mean Inception Score over splits of the samples.

    Args:
        logits: One row a sample.
        shuffle: Take ten splits after torch-fidelity's shuffle. Otherwise take ADM's runs of 5,000 in order, which
            gives far too low a score for samples that are sorted by class.
    """
    count = len(logits)
    if shuffle:
        order = torch.from_numpy(np.random.RandomState(_SHUFFLE_SEED).permutation(count))
        splits = [order[index * count // _SPLITS : (index + 1) * count // _SPLITS] for index in range(_SPLITS)]
    else:
        splits = list(torch.arange(count).split(_ADM_SPLIT_SIZE))
    scores = []
    for split in filter(len, splits):
        probabilities = logits[split].double().softmax(1)
        information = torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()
        scores.append(information.exp().item())
    return statistics.fmean(scores)
