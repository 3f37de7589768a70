"""Whether samples show their class, to a classifier that is fitted on the training pictures."""

import math
import statistics
import warnings
from typing import NamedTuple

import torch
from scipy.special import bdtr
from torch import Tensor

from vca_gen.evaluation.metrics.fidelity import Estimate

# A class fails where its samples are recognised clearly less often than this share of its real pictures' rate.
_SHARE_OF_THE_REAL, _FALSE_ALARMS = 0.75, 0.025
# A class's own real rate is drawn towards the mean over classes as if by this many more pictures.
_PICTURES_OF_THE_MEAN = 2


class Tally(NamedTuple):
    """Of one class's pictures, how many the classifier gives that class."""

    hits: int
    total: int

    @property
    def share(self) -> float:
        return self.hits / self.total


def mean_over_classes(tallies: dict[int, Tally]) -> Estimate:
    """Each class counts the same, or a model that drew only the largest class would seem to do well."""
    # One more hit and one more miss keep a class with all or none of them from seeming certain.
    smoothed = [((each.hits + 1) / (each.total + 2), each.total) for each in tallies.values()]
    error = math.sqrt(sum(share * (1 - share) / count for share, count in smoothed)) / len(tallies)
    return Estimate(statistics.fmean(each.share for each in tallies.values()), error)


def failing_classes(samples: dict[int, Tally], real: dict[int, Tally]) -> list[int]:
    """The labels of the classes that fail, the worst first."""
    usual, failing = mean_over_classes(real).value, []
    for label, (hits, count) in samples.items():
        own = real.get(label, Tally(0, 0))
        rate = (own.hits + _PICTURES_OF_THE_MEAN * usual) / (own.total + _PICTURES_OF_THE_MEAN)
        if bdtr(hits, count, _SHARE_OF_THE_REAL * rate) < _FALSE_ALARMS:
            failing.append(label)
    return sorted(failing, key=lambda label: samples[label].share)


class Classifier:
    """Ridge regression on (pictures, features), in which every class has the same weight."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        from sklearn.linear_model import RidgeClassifier
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        ridge = RidgeClassifier(alpha=features.shape[1], class_weight="balanced")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # It takes many classes for a regression.
            self._pipeline = make_pipeline(StandardScaler(), ridge).fit(features.double().numpy(), labels.numpy())

    def tallies(self, features: Tensor, labels: Tensor) -> dict[int, Tally]:
        is_right = torch.from_numpy(self._pipeline.predict(features.double().numpy())) == labels
        counts, hits = labels.bincount(), labels.bincount(is_right.double())
        return {label: Tally(int(hits[label]), int(counts[label])) for label in labels.unique().tolist()}
