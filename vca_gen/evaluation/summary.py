"""Summarises a set of images by its features, and computes the metrics between two summaries."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.likeness.groups import first_versions
from vca_gen.evaluation.metrics.features import Extractor, metric_on
from vca_gen.evaluation.metrics.fidelity import inception_score, kernel_distance
from vca_gen.evaluation.metrics.frechet import Gaussian, RunningMoments, frechet_distance
from vca_gen.evaluation.metrics.manifolds import (
    DENSITY_NEIGHBOURS,
    NEIGHBOURS,
    density_and_coverage,
    precision_and_recall,
)
from vca_gen.runtime.devices import default_device, device_for_statistics
from vca_gen.runtime.errors import UserError

log = logging.getLogger(__name__)
_FEW_VERSIONS = 0.05


@dataclass
class Summary:
    """What the metrics need of a set of images: Gaussians fitted to its features, and some per-image features."""

    count: int | None
    gaussians: dict[str, Gaussian]
    points: Tensor | None = None
    """The features of single images, for KID and the metrics of nearest neighbours."""
    logits: Tensor | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    by_class: dict[int, Tensor] = field(default_factory=dict)
    """The features of each class's images, where they were asked for."""
    small: Tensor | None = None
    """A thumbnail for each of the points."""
    is_distinct: Tensor | None = None
    """As `distinct_points` gives it, once that is known."""

    def distinct_points(self) -> Tensor:
        """True for the points that count in the metrics of nearest neighbours. Versions of one picture would shrink
        its ball to nothing, so where a set has more than a few, only the first counts."""
        assert self.points is not None
        if self.is_distinct is None:
            self.is_distinct = torch.ones(len(self.points), dtype=torch.bool)
            if self.small is not None:
                firsts = first_versions(self.small, default_device())
                if (~firsts).double().mean() > _FEW_VERSIONS:
                    self.is_distinct = firsts
        return self.is_distinct


class Summariser:
    """Reduces batches of features to a `Summary`.

    Args:
        expected: The number of images that will come, at most.
        most_points: As for a reference: keep only that many images' features, evenly spaced, and no logits.
        most_of_a_class: Keep that many features of each class. The batches must then have `labels`.
    """

    def __init__(self, expected: int, most_points: int | None = None, most_of_a_class: int = 0) -> None:
        self._moments: dict[str, RunningMoments] = defaultdict(RunningMoments)
        self._wanted = torch.zeros(expected, dtype=torch.bool)
        places = torch.linspace(0, expected - 1, min(expected, most_points or expected), dtype=torch.float64)
        self._wanted[places.round().long()] = True
        self._to_keep = {"main", "small"} if most_points else {"main", "logits"}
        self._most_of_a_class = most_of_a_class
        self._kept: dict[str, Tensor] = {}
        self._by_class: dict[int, list[Tensor]] = defaultdict(list)
        self._seen = self._filled = 0

    def add(self, batch: dict[str, Tensor]) -> None:
        for name in batch.keys() & {"main", "spatial"}:
            self._moments[name].add(batch[name])
        chosen = self._wanted[self._seen : self._seen + len(batch["main"])]
        rows = slice(self._filled, self._filled + int(chosen.sum()))
        for name in self._to_keep & batch.keys():
            if name not in self._kept:
                self._kept[name] = torch.empty(int(self._wanted.sum()), *batch[name].shape[1:], dtype=batch[name].dtype)
            self._kept[name][rows] = batch[name].cpu()[chosen]
        self._seen, self._filled = self._seen + len(chosen), rows.stop
        if self._most_of_a_class:
            for label, features in zip(batch["labels"].tolist(), batch["main"].cpu(), strict=True):
                if len(self._by_class[label]) < self._most_of_a_class:
                    self._by_class[label].append(features.clone())

    def summary(self) -> Summary:
        if self._seen < 2:
            raise UserError(f"A Fréchet distance needs at least 2 images on each side, and one side has {self._seen}.")
        gaussians = {name: running.gaussian() for name, running in self._moments.items()}
        if not all(gaussian.covariance.isfinite().all() for gaussian in gaussians.values()):
            raise UserError("The features are not finite. Check the extractor's weights.")
        kept = {name: rows[: self._filled] for name, rows in self._kept.items()}
        by_class = {label: torch.stack(rows) for label, rows in self._by_class.items()}
        return Summary(
            self._seen, gaussians, kept.get("main"), kept.get("logits"), by_class=by_class, small=kept.get("small")
        )


def _points_of(samples: Summary, reference: Summary, too_few: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Both sides' features of single images, for a metric of that many neighbours, or of 1 for KID. It raises the
    reason where the metric cannot have them."""
    if samples.points is None or reference.points is None:
        raise UserError("the reference holds statistics but no images")
    theirs = reference.points[reference.distinct_points()] if too_few > 1 else reference.points
    if min(len(samples.points), len(theirs)) <= too_few:
        raise UserError(f"each side needs more than {too_few} different images")
    place = device_for_statistics(device)
    return samples.points.to(place), theirs.to(place)


def score(
    samples: Summary, reference: Summary, extractor: Extractor, shuffle: bool = True
) -> tuple[dict[str, float], dict[str, str]]:
    """The metrics, and the reason for each that the reference cannot support."""
    ours, theirs = samples.gaussians["main"], reference.gaussians["main"]
    fewest, size = min(count for count in (samples.count, reference.count) if count), len(ours.mean)
    if size != len(theirs.mean):
        raise UserError(f"The samples have {size} features, and the reference {len(theirs.mean)}.")
    if fewest <= size:
        log.warning("%d images are too few for %d features: the distance is biased upward.", fewest, size)
    metrics = {extractor.metric: frechet_distance(ours, theirs)}
    skipped: dict[str, str] = {}

    def add_pair(names: tuple[str, str], measure: Callable[[Tensor, Tensor], Iterable[float]], too_few: int) -> None:
        keys = [metric_on(name, extractor.metric) for name in names]
        try:
            metrics.update(zip(keys, measure(*_points_of(samples, reference, too_few, extractor.device)), strict=True))
        except UserError as reason:
            skipped.update(dict.fromkeys(keys, str(reason)))

    if samples.logits is not None:
        if "spatial" in reference.gaussians:
            metrics["sfid"] = frechet_distance(samples.gaussians["spatial"], reference.gaussians["spatial"])
        else:
            skipped["sfid"] = "the reference has no mu_s and sigma_s"
        metrics["inception_score"] = inception_score(samples.logits, shuffle)
        add_pair(("precision", "recall"), precision_and_recall, NEIGHBOURS)
    add_pair(("kid", "kid_std"), kernel_distance, 1)
    add_pair(("density", "coverage"), density_and_coverage, DENSITY_NEIGHBOURS)
    return metrics, skipped
