"""The real side of an evaluation, and all the metrics of one set of samples against it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.opening import is_cache
from vca_gen.data.sources import npz
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.containers import holds_images
from vca_gen.evaluation.by_class import ClassPair, class_table, pair_classes
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.image_sets import ImageSet, Shapes
from vca_gen.evaluation.memorisation import MOST_HELD_OUT, CopyFinder
from vca_gen.evaluation.metrics.features import Extractor, metric_on
from vca_gen.evaluation.metrics.frechet import distance_of_parts, frechet_distance
from vca_gen.evaluation.reference import load_reference, locate
from vca_gen.evaluation.results import Result, distance_key, metric_title
from vca_gen.evaluation.summary import Summary, score
from vca_gen.runtime.errors import UserError, second_set_flags
from vca_gen.runtime.settings.image_size import ImageSize


def _distance(summary: Summary, reference: Summary, count: int | None = None) -> float:
    """The set's Fréchet distance to the reference, or that of `count` of its images."""
    theirs = reference.gaussians["main"]
    if count is None or count == summary.count or summary.points is None:
        return frechet_distance(summary.gaussians["main"], theirs)
    return distance_of_parts(summary.points, count, theirs)


def _ratio_at_equal_counts(samples: Summary, held_out: Summary, reference: Summary) -> float | None:
    """The samples' distance over that of real held-out images. A distance is larger for fewer images, so both are
    measured on equally many."""
    count = samples.count
    if held_out.count != count:
        if held_out.points is None or count is None:
            return None
        count = min(count, len(held_out.points))
    return _distance(samples, reference, count) / _distance(held_out, reference, count)


def _has_images(path: Path) -> bool:
    return holds_images(path) or bool(npz.image_shape(path))


class Scorer:
    """Reads every real set that the settings name, at one image size, and then scores samples against them.

    It is built before sampling, so that a wrong set costs seconds and not hours.
    """

    def __init__(
        self,
        config: EvaluateConfig,
        extractors: Sequence[Extractor],
        shapes: Shapes,
        device: torch.device,
        own_pictures: ImageSource | None,
    ) -> None:
        """`own_pictures` are those of the scored run, where they are the reference."""
        self.config, self.extractors, self.shapes = config, extractors, shapes
        self.pictures: list[tuple[float, Image.Image]] = []
        """Under --memorisation, each scored set's share of copies, with the picture of its closest pairs."""
        images = None
        if own_pictures is not None and not config.ref_labels:
            images = ImageSet(own_pictures, config, shapes, by_class=config.by_class)
        elif config.by_class:
            images = self._labelled_reference()
        self._labelled = images if config.by_class else None
        self._copies = self._copy_finder(config.memorisation, device) if config.memorisation else None
        self.references = [
            load_reference(name, extractor, config.reading(config.split), shapes, images, config.by_class)
            for name, extractor in zip(itertools.cycle(config.ref), extractors)
        ]
        self._held_out = self._read_held_out()

    def _labelled_reference(self) -> ImageSet:
        config = self.config
        if len(set(config.ref)) > 1 or not _has_images(locate(config.ref[0])):
            raise UserError("--by-class needs one --ref that holds the images with their classes, and not statistics.")
        with second_set_flags({"--labels": "--ref-labels"}):
            reading = config.reading(config.split)
            return ImageSet(locate(config.ref[0]), reading, self.shapes, by_class=True, labels=config.ref_labels)

    def _copy_finder(self, path: Path, device: torch.device) -> CopyFinder:
        if is_cache(path):
            raise UserError(f"--memorisation compares pixels, and {path} is a latent cache. Give the images.")
        config, size = self.config, self.shapes.common_square or self.shapes.drawn[0]
        reading = config.reading(config.memorisation_split)
        with second_set_flags({"--split": "--memorisation-split"}):
            training = ImageSet(path, reading, size)
        if held_out := next(filter(_has_images, map(locate, config.ref_val)), None):
            path, reading = held_out, config.reading(config.ref_val_split)
        with second_set_flags({"--split": "--ref-val-split"}):
            return CopyFinder(training, ImageSet(path, reading, size, MOST_HELD_OUT), device)

    def _read_held_out(self) -> list[Summary]:
        """--ref-val, under each feature set."""
        config, found = self.config, []
        for name, extractor, reference in zip(itertools.cycle(config.ref_val), self.extractors, self.references):
            with second_set_flags({"--split": "--ref-val-split"}):
                held_out = load_reference(name, extractor, config.reading(config.ref_val_split), self.shapes)
            if _distance(held_out, reference) <= 1e-6 * reference.gaussians["main"].covariance.trace():
                raise UserError(f"--ref-val {name} holds the same images as --ref. Give real images that it lacks.")
            found.append(held_out)
        return found

    def shares(self, count: int) -> dict[ImageSize, int]:
        """How many of `count` samples to draw at each size, so that the sizes have the reference's shares."""
        real = dict(self.references[0].origin.get("shapes", [(self.shapes.drawn[0], 1)]))
        shares: dict[ImageSize, int] = {}
        for size, so_far in zip(real, itertools.accumulate(real.values()), strict=True):
            # Rounding the running total makes the shares add up to `count`.
            if share := round(count * so_far / sum(real.values())) - sum(shares.values()):
                shares[size] = share
        return shares

    def class_pairs(self, names: Sequence[str], named: bool, complete: bool = True) -> list[ClassPair]:
        """Under --by-class, the samples' classes with those of the reference. It raises if they share none."""
        return pair_classes(names, named, self._labelled, complete) if self._labelled else []

    def result(
        self, samples: list[Summary], thumbnails: Tensor | None, protocol: dict[str, Any], classes: Sequence[ClassPair]
    ) -> Result:
        """The metrics with their protocol, whose `extractor` and `reference` are those of the first feature set."""
        order = self.config.inception_score_order
        metrics: dict[str, float] = {}
        skipped: dict[str, str] = {}
        sets: dict[str, dict[str, Any]] = {}
        for ours, reference, extractor in zip(samples, self.references, self.extractors, strict=True):
            found, lacking = score(ours, reference, extractor, shuffle=order == "shuffled")
            metrics |= found
            skipped |= lacking
            sets[extractor.metric] = {"extractor": extractor.fingerprint, "reference": reference.origin}
        for key, held_out, ours, reference in zip(sets, self._held_out, samples, self.references, strict=False):
            sets[key]["ref_val"] = held_out.origin | {"distance": _distance(held_out, reference)}
            if (ratio := _ratio_at_equal_counts(ours, held_out, reference)) is not None:
                metrics[metric_on("fd_ratio", key)] = ratio
            else:
                reason = "--ref-val holds no single images, and not the statistics of as many as there are samples"
                skipped[metric_on("fd_ratio", key)] = reason
        protocol = protocol | {"num_samples": samples[0].count} | sets[self.extractors[0].metric]
        if len(sets) > 1:
            protocol["feature_sets"] = sets
        if "inception_score" in metrics:
            protocol["inception_score_order"] = order
        name = metric_title(distance_key(metrics), protocol)
        result: Result = {"metrics": metrics, "skipped": skipped, "protocol": {"name": name} | protocol}
        if classes:
            result["by_class"] = class_table(classes, list(sets), samples, self.references)
        if self._copies and thumbnails is not None:
            copied, result["memorisation"], picture = self._copies.find(thumbnails)
            result["metrics"] |= copied
            self.pictures.append((copied["memorised"], picture))
        return result
