"""Judges a run's samples by its own pictures: their distance, whether they copy, and whether they show their class."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vca_gen.data.dataset import Dataset
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.evaluation.metrics.frechet import Gaussian, frechet_distance
from vca_gen.evaluation.metrics.memorisation import COPY_RATIO, NearestImages, thumbnails
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import generator_for

_BATCH, _READERS = 64, 4
_FEWEST_REAL, _REAL_FOR_EACH_SAMPLE = 2048, 20
# A picture's ratio is its distance to the nearest training picture over that to the next. With s(r) the share of the
# samples whose ratio is under r, and t(r) that share of real pictures, the samples copy if s(r) > t(r) + excess(r) for
# either r below. The larger r catches samples that are only beginning to copy.
_EXCESS_ALLOWED = {COPY_RATIO: 0.004, 1 / 2: 0.03}


class Measured(NamedTuple):
    """What is kept of a set of pictures. Each tensor has a row for each picture."""

    features: Tensor
    thumbnails: Tensor
    labels: Tensor

    @classmethod
    def of(cls, images: Tensor, labels: Tensor, extractor: Extractor) -> "Measured":
        """From uint8 (batch, channels, height, width). Grey thumbnails keep one channel."""
        return cls(extractor(images)["main"].cpu(), thumbnails(images)[:, : images.shape[1]].cpu(), labels)

    @classmethod
    def joined(cls, parts: Iterable["Measured"]) -> "Measured":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def real_count(available: int, samples: int) -> int:
    """How many real pictures are taken to judge that many samples by."""
    return min(available, max(_FEWEST_REAL, _REAL_FOR_EACH_SAMPLE * samples))


def measure_real(examples: Dataset, samples: int, autoencoder: Autoencoder, extractor: Extractor) -> Measured:
    """A seeded choice of the examples, enough to judge that many samples by. A cache's are decoded."""
    order = torch.randperm(len(examples), generator=generator_for("judge"))[: real_count(len(examples), samples)]
    chosen = order.sort().values.split(autoencoder.batch_size(examples.image_size, extractor.device, _BATCH))
    batches = prefetch(lambda indices: examples.read_batch(indices.tolist(), [False] * len(indices)), chosen, _READERS)
    parts = []
    for rows, labels in progress(batches, total=len(chosen), desc="reading real pictures", unit=" batches"):
        if examples.autoencoder is None:
            rows = autoencoder.decode(rows.chunk(2, dim=1)[0].to(extractor.device))
        parts.append(Measured.of(rows, labels, extractor))
    return Measured.joined(parts)


class Score(NamedTuple):
    """The figures of one set of samples."""

    distance: float
    copies: float
    """The share that copy a training picture."""
    is_copying: bool
    """Whether they copy more than real pictures do."""

    def rank(self) -> tuple[bool, float, float]:
        """Sorts the better first: any samples that do not copy come before all that do."""
        return self.is_copying, self.copies if self.is_copying else 0, self.distance


class Judge:
    """Scores samples against the `training` pictures, or against another `reference`."""

    def __init__(self, training: Measured, reference: Gaussian | None, samples: int, device: torch.device) -> None:
        self.training, self._device = training, device
        self.reference = reference or Gaussian.fit(training.features)
        some = training.thumbnails[:: len(training.thumbnails) // (2 * samples) + 1]
        self._real_ratios = self._ratios(some, leaves_itself_out=True)

    def _ratios(self, queries: Tensor, leaves_itself_out: bool = False) -> Tensor:
        search = NearestImages(queries, self._device, leaves_itself_out)
        for chunk in self.training.thumbnails.split(2048):
            search.add(chunk)
        return search.matches().ratios

    def distance(self, features: Tensor) -> float:
        return frechet_distance(Gaussian.fit(features), self.reference)

    def score(self, samples: Measured) -> Score:
        ratios = self._ratios(samples.thumbnails)

        def share(of: Tensor, under: float) -> float:
            return (of < under).double().mean().item()

        is_copying = any(
            share(ratios, under) > share(self._real_ratios, under) + excess for under, excess in _EXCESS_ALLOWED.items()
        )
        return Score(self.distance(samples.features), share(ratios, COPY_RATIO), is_copying)

    @functools.cached_property
    def _classifier(self) -> Any:
        """A support vector machine on the training pictures' features. None where they have only one class."""
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        from sklearn.svm import SVC

        features, _, labels = (each[:: len(each) // (2 * _FEWEST_REAL) + 1].numpy() for each in self.training)
        return make_pipeline(StandardScaler(), SVC(C=10)).fit(features, labels) if len(set(labels)) > 1 else None

    def recognised(self, pictures: Measured) -> float | None:
        """The share of the pictures to which the classifier gives their own class."""
        if self._classifier is None:
            return None
        return float(self._classifier.score(pictures.features.numpy(), pictures.labels.numpy()))
