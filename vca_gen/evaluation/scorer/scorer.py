"""Judges samples by a run's own pictures: their distance, whether they copy, and whether they show their class."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vca_gen.data.likeness.pictures import Pictures, Shapes
from vca_gen.data.likeness.search import ALIKE_RATIO
from vca_gen.data.likeness.store import PictureStore, ThumbnailStore
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.evaluation.metrics.fidelity import Estimate
from vca_gen.evaluation.scorer.copies import CopyFinder, CopyReport
from vca_gen.evaluation.scorer.recognition import Classifier, Tally
from vca_gen.evaluation.scorer.samples import Samples
from vca_gen.evaluation.scorer.yardsticks import MOST_REAL, Yardsticks, feature_store


class Score(NamedTuple):
    """The figures by which weights are ranked."""

    distance: float
    error: float
    copies: float
    """The share of the samples that copy a training picture."""
    is_copying: bool
    """Whether that is more than chance."""

    def rank(self) -> tuple[bool, float, float]:
        """Sorts the better first: any samples that do not copy come before all that do."""
        return self.is_copying, self.copies if self.is_copying else 0, self.distance


class Beside(NamedTuple):
    """One figure of the samples, and the two that it is read by."""

    samples: Estimate
    real: Estimate | None
    """None where the set is too small to spare any pictures."""
    noise: Estimate


@dataclass(frozen=True)
class Report:
    """All that the scorer finds of some samples."""

    distance: Beside
    detail: Estimate
    """The logarithm of the samples' fine detail over the real pictures'."""
    copies: CopyReport
    recognised: dict[str, dict[int, Tally]]
    """By class, for the `samples`, the `noise`, and any `real` pictures. Empty for a set of one class."""
    features: str
    sees_objects: bool
    is_held_out: bool
    """Whether the real pictures were held out of training, and not only of the reference."""

    @property
    def score(self) -> Score:
        return Score(*self.distance.samples, self.copies.whole.share, self.copies.whole.is_copying)


def _mean_of(values: Tensor) -> Estimate:
    return Estimate(values.mean().item(), values.std().item() / math.sqrt(len(values)))


class Scorer:
    """Scores samples against the `training` pictures. What it measures of real pictures is kept in the `run`.

    A `held_out` picture that is like a training picture counts for nothing, since the model has as good as seen it.
    """

    def __init__(
        self,
        training: Pictures,
        held_out: Pictures | None,
        extractor: Extractor,
        shapes: Shapes,
        run: Path | None,
        features: PictureStore | None = None,
    ) -> None:
        store = ThumbnailStore(run, shapes)
        self.copy_finder = CopyFinder(training, store, extractor.device)
        features = features or feature_store(run, extractor, shapes)
        # This first pass reads each picture once for all the stores.
        along_with: list[tuple[PictureStore, Pictures]] = [(store, training)]
        if held_out is not None:
            held_out = held_out.in_turns().only(torch.arange(min(len(held_out), MOST_REAL)))
            along_with += [(store, held_out), (features, held_out)]
        self.yardsticks = Yardsticks(training, held_out, extractor, shapes, features, along_with)
        if held_out is not None and len(unseen := self._unseen(held_out)) < len(held_out):
            held_out = unseen
            self.yardsticks = Yardsticks(training, held_out, extractor, shapes, features)
        self.held_out = held_out
        self.copy_finder.of_real_pictures(1 if shapes.is_grey else 3)

    def _unseen(self, held_out: Pictures) -> Pictures:
        rows = self.copy_finder.store.rows(held_out)
        if not len(rows["indices"]):
            return held_out.only(rows["indices"])
        is_unseen = self.copy_finder.search(rows["thumbnails"]).ratios[:, 0] >= ALIKE_RATIO
        return held_out.only(torch.isin(held_out.indices, rows["indices"][is_unseen]))

    @functools.cached_property
    def _classifier(self) -> Classifier | None:
        reference = self.yardsticks.reference
        return Classifier(reference.features, reference.labels) if len(reference.labels.unique()) > 1 else None

    def _recognised(self, samples: Samples) -> dict[str, dict[int, Tally]]:
        sets = {"samples": samples, "real": self.yardsticks.real, "noise": self.yardsticks.noise}
        if self._classifier is None:
            return {}
        return {name: self._classifier.tallies(each.features, each.labels) for name, each in sets.items() if each}

    def report(self, samples: Samples) -> Report:
        yardsticks, usual = self.yardsticks, samples.only(~samples.is_extra)
        ours, theirs = _mean_of(usual.detail), _mean_of(yardsticks.reference.detail)
        return Report(
            distance=Beside(yardsticks.distance(usual.features), yardsticks.real_distance, yardsticks.noise_distance),
            detail=Estimate(ours.value - theirs.value, math.hypot(ours.error, theirs.error)),
            copies=self.copy_finder.report(samples, has_its_labels=True),
            recognised=self._recognised(samples),
            features=yardsticks.extractor.metric,
            sees_objects=yardsticks.extractor.sees_objects,
            is_held_out=yardsticks.is_held_out,
        )
