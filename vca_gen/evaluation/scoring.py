"""The real side of an evaluation, and all the metrics of one set of samples against it."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.opening import is_cache
from vca_gen.data.sources import npz
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.containers import holds_images
from vca_gen.evaluation.by_class import ClassPair, class_table, pair_classes
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.memorisation import MOST_HELD_OUT, CopyFinder
from vca_gen.evaluation.metrics.features import Extractor, metric_on
from vca_gen.evaluation.metrics.frechet import frechet_distance
from vca_gen.evaluation.reference import load_reference, locate
from vca_gen.evaluation.results import Result, distance_key, metric_title
from vca_gen.evaluation.summary import Summary, score
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.image_size import ImageSize

log = logging.getLogger(__name__)


def _has_images(path: Path) -> bool:
    return holds_images(path) or bool(npz.image_shape(path))


class Scorer:
    """Reads every real set that the settings name, at one image size, and then scores samples against them.

    It is built before sampling, so that a wrong set costs seconds and not hours.
    """

    def __init__(
        self, config: EvaluateConfig, extractors: Sequence[Extractor], size: ImageSize, device: torch.device
    ) -> None:
        self.config, self.extractors, self.device = config, extractors, device
        self._held_out_config = ReadConfig.parse(config.part(ReadConfig) | {"split": config.ref_val_split})
        self._labelled = self._labelled_reference(size) if config.by_class else None
        self._copies = self._copy_finder(config.memorisation, size) if config.memorisation else None
        self.references = [
            load_reference(name, extractor, config, size, self._labelled)
            for name, extractor in zip(itertools.cycle(config.ref), extractors)
        ]
        self._held_out = self._distances_of_held_out(size)

    def _labelled_reference(self, size: ImageSize) -> ImageSet:
        config = self.config
        if len(set(config.ref)) > 1 or not _has_images(locate(config.ref[0])):
            raise UserError("--by-class needs one --ref that holds the images with their classes, and not statistics.")
        return ImageSet(locate(config.ref[0]), config, size, by_class=True, labels=config.ref_labels)

    def _copy_finder(self, path: Path, size: ImageSize) -> CopyFinder:
        if is_cache(path):
            raise UserError(f"--memorisation compares pixels, and {path} is a latent cache. Give the images.")
        reading = self._held_out_config.replace(split=self.config.memorisation_split)
        training = ImageSet(path, reading, size)
        if held_out := next(filter(_has_images, map(locate, self.config.ref_val)), None):
            return CopyFinder(training, ImageSet(held_out, self._held_out_config, size, MOST_HELD_OUT), self.device)
        return CopyFinder(training, ImageSet(path, reading, size, MOST_HELD_OUT), self.device)

    def _distances_of_held_out(self, size: ImageSize) -> list[dict[str, Any]]:
        """For each feature set, the distance of --ref-val to the reference, with a description of that set."""
        found = []
        for name, extractor, reference in zip(itertools.cycle(self.config.ref_val), self.extractors, self.references):
            held_out = load_reference(name, extractor, self._held_out_config, size)
            ours, theirs = held_out.gaussians["main"], reference.gaussians["main"]
            distance = frechet_distance(ours, theirs)
            if distance <= 1e-6 * theirs.covariance.trace():
                raise UserError(f"--ref-val {name} holds the same images as --ref. Give real images that it lacks.")
            found.append(held_out.origin | {"distance": distance})
        return found

    def class_pairs(self, names: Sequence[str], named: bool, complete: bool = True) -> list[ClassPair]:
        """Under --by-class, the samples' classes with those of the reference. It raises if they share none."""
        return pair_classes(names, named, self._labelled, complete) if self._labelled else []

    def result(
        self, samples: list[Summary], thumbnails: Tensor | None, protocol: dict[str, Any], classes: Sequence[ClassPair]
    ) -> tuple[Result, Image.Image | None]:
        """The metrics with their protocol, and --memorisation's picture.

        The protocol's `extractor` and `reference` are those of the first feature set.
        """
        order = self.config.inception_score_order
        result: Result = {"metrics": {}, "skipped": {}}
        metrics, sets = result["metrics"], dict[str, dict[str, Any]]()
        for ours, reference, extractor in zip(samples, self.references, self.extractors, strict=True):
            found, lacking = score(ours, reference, extractor, shuffle=order == "shuffled")
            metrics |= found
            result["skipped"] |= lacking
            sets[extractor.metric] = {"extractor": extractor.fingerprint, "reference": reference.origin}
        for key, held_out in zip(sets, self._held_out, strict=False):
            metrics[metric_on("fd_ratio", key)] = metrics[key] / held_out["distance"]
            sets[key]["ref_val"] = held_out
            if held_out["count"] and not 0.5 <= held_out["count"] / (samples[0].count or 1) <= 2:
                log.warning(
                    "--ref-val has %d images and the samples %d. A distance is larger for fewer images, so the ratio "
                    "is skewed.", held_out["count"], samples[0].count,
                )  # fmt: skip
        protocol = protocol | {"num_samples": samples[0].count} | next(iter(sets.values()))
        if len(sets) > 1:
            protocol["feature_sets"] = sets
        if "inception_score" in metrics:
            protocol["inception_score_order"] = order
        result["protocol"] = {"name": metric_title(distance_key(metrics), protocol)} | protocol
        if classes:
            result["by_class"] = class_table(classes, list(sets), samples, self.references)
        if self._copies is None or thumbnails is None:
            return result, None
        copies = self._copies.find(thumbnails)
        return result | {"metrics": metrics | copies.metrics, "memorisation": copies.facts}, copies.picture
