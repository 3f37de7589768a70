"""Summarises a set of images by its features, and computes the metrics between two summaries."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vca_gen.metrics.features import Extractor
from vca_gen.metrics.frechet import Gaussian, RunningMoments, frechet_distance
from vca_gen.metrics.inception_score import inception_score
from vca_gen.metrics.manifolds import NEIGHBOURS, precision_and_recall
from vca_gen.runtime.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Summary:
    """What the metrics need of a set of images: Gaussians fitted to its features, and some per-image features."""

    count: int | None
    gaussians: dict[str, Gaussian]
    points: Tensor | None = None
    """Inception features of single images, for precision and recall."""
    logits: Tensor | None = None
    origin: dict[str, Any] = field(default_factory=dict)


def summarise(batches: Iterable[dict[str, Tensor]], expected: int, most_points: int | None = None) -> Summary:
    """Reduces batches of features to a `Summary`.

    With `most_points`, as for a reference, it keeps only that many images' features, evenly spaced, and no logits.
    """
    moments: dict[str, RunningMoments] = defaultdict(RunningMoments)
    wanted = torch.zeros(expected, dtype=torch.bool)
    wanted[
        torch.linspace(0, expected - 1, min(expected, most_points or expected), dtype=torch.float64).round().long()
    ] = True
    kept: dict[str, Tensor] = {}
    to_keep = ["main"] if most_points else ["main", "logits"]
    seen = filled = 0
    for batch in batches:
        for name in batch.keys() & {"main", "spatial"}:
            moments[name].add(batch[name])
        chosen = wanted[seen : seen + len(batch["main"])]
        # Only Inception, which alone gives logits, has metrics that need single images.
        for name in to_keep if "logits" in batch else ():
            if name not in kept:
                kept[name] = torch.empty(int(wanted.sum()), batch[name].shape[1])
            kept[name][filled : filled + int(chosen.sum())] = batch[name].cpu()[chosen]
        seen, filled = seen + len(chosen), filled + int(chosen.sum())
    if seen < 2:
        raise UserError(f"A Fréchet distance needs at least 2 images on each side, and one side has {seen}.")
    gaussians = {name: running.gaussian() for name, running in moments.items()}
    if not all(gaussian.covariance.isfinite().all() for gaussian in gaussians.values()):
        raise UserError("The features are not finite. Check the extractor's weights.")
    kept = {name: rows[:filled] for name, rows in kept.items()}
    return Summary(seen, gaussians, kept.get("main"), kept.get("logits"))


def score(
    samples: Summary, reference: Summary, extractor: Extractor, shuffle: bool = True
) -> tuple[dict[str, float], dict[str, str]]:
    """The metrics, and the reason for each that the reference cannot support."""
    fewest = min(count for count in (samples.count, reference.count) if count)
    size = len(samples.gaussians["main"].mean)
    if size != len(reference.gaussians["main"].mean):
        raise UserError(f"The samples have {size} features, and the reference {len(reference.gaussians['main'].mean)}.")
    if fewest <= size:
        log.warning("%d images are too few for %d features: the distance is biased upward.", fewest, size)
    metrics = {extractor.metric: frechet_distance(samples.gaussians["main"], reference.gaussians["main"])}
    skipped: dict[str, str] = {}
    if samples.logits is None or samples.points is None:
        return metrics, skipped
    if "spatial" in reference.gaussians:
        metrics["sfid"] = frechet_distance(samples.gaussians["spatial"], reference.gaussians["spatial"])
    else:
        skipped["sfid"] = "the reference has no mu_s and sigma_s"
    metrics["inception_score"] = inception_score(samples.logits, shuffle)
    if reference.points is None:
        skipped["precision"] = skipped["recall"] = "the reference holds statistics but no images"
    elif min(len(samples.points), len(reference.points)) <= NEIGHBOURS:
        skipped["precision"] = skipped["recall"] = f"each side needs more than {NEIGHBOURS} images"
    else:
        points = (summary.to(extractor.device) for summary in (samples.points, reference.points))
        metrics["precision"], metrics["recall"] = precision_and_recall(*points)
    return metrics, skipped
