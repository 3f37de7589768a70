"""The real side of an evaluation, and all the metrics of one set of samples against it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from vca_gen.data.likeness.pictures import Shapes
from vca_gen.data.likeness.store import ThumbnailStore
from vca_gen.data.opening import is_cache
from vca_gen.data.sources import npz
from vca_gen.data.sources.containers import holds_images
from vca_gen.evaluation.by_class import ClassPair, class_table, pair_classes
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import Extractor, metric_on
from vca_gen.evaluation.metrics.frechet import distance_of_parts, frechet_distance
from vca_gen.evaluation.reference import is_set_of_images, load_reference, locate
from vca_gen.evaluation.results import Result, distance_key, metric_title
from vca_gen.evaluation.scorer.copies import CopyFinder, closest_pairs, nearest_samples
from vca_gen.evaluation.scorer.equal_counts import EqualCounts
from vca_gen.evaluation.scorer.findings import findings, on_copies
from vca_gen.evaluation.scorer.samples import Samples
from vca_gen.evaluation.scorer.scorer import Scorer
from vca_gen.evaluation.scorer.yardsticks import Yardsticks, feature_store
from vca_gen.evaluation.summary import Summary, score
from vca_gen.runtime.errors import UserError, second_set_flags
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.weights.run_pictures import RunPictures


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


class OwnData(NamedTuple):
    """The pictures of the run that is scored, and what they serve as."""

    reference: RunPictures | None
    """Where the command names no other."""
    trained: RunPictures | None
    """Those to look for copies in. They are the reference too, unless that is read in another way."""
    are_yardstick: bool = False
    """Whether the trained pictures are the real ones to read the figures by, since the reference is held out."""


class References:
    """Reads every real set that the settings name, at one image size, and then scores samples against them.

    It is built before sampling, so that a wrong set costs seconds and not hours.
    """

    def __init__(
        self,
        config: EvaluateConfig,
        extractors: Sequence[Extractor],
        shapes: Shapes,
        device: torch.device,
        own: OwnData,
    ) -> None:
        self.config, self.extractors, self.shapes, self._own = config, extractors, shapes, own
        self.pictures: list[tuple[float, Image.Image]] = []
        """Each scored set's share of copies, with the picture of its closest pairs."""
        self._opened: dict[tuple[str, str | None], ImageSet | None] = {}
        if own.reference and not config.ref_labels:
            images = ImageSet(own.reference.source, config, shapes, by_class=config.by_class)
            self._opened[config.ref[0], config.split] = images
        elif config.by_class:
            self._opened[config.ref[0], config.split] = self._labelled_reference()
        self._labelled = self._images(config.ref[0], config.split) if config.by_class else None
        self.copy_finder = self._finder_in(config.memorisation, device) if config.memorisation else None
        run = own.reference.run if own.reference else None
        self._stores = [feature_store(run, extractor, shapes) for extractor in extractors]
        self._scorer = None
        if own.trained and own.trained is own.reference:
            self._scorer = Scorer(*own.trained.parts(shapes), extractors[0], shapes, run, self._stores[0])
            self.copy_finder = self.copy_finder or self._scorer.copy_finder
        elif not self.copy_finder:
            self.search_in(own.trained)
        self.references = self._summaries(config.ref, config.split)
        with second_set_flags({"--split": "--ref-val-split"}):
            self._held_out = self._summaries(config.ref_val, config.ref_val_split, by_class=False)
        for name, held_out, reference in zip(itertools.cycle(config.ref_val), self._held_out, self.references):
            if _distance(held_out, reference) <= 1e-6 * reference.gaussians["main"].covariance.trace():
                raise UserError(f"--ref-val {name} holds the same images as --ref. Give real images that it lacks.")
        self._equal_counts = list(map(self._equal_counts_of, range(len(extractors))))

    def search_in(self, trained: RunPictures | None) -> None:
        """Makes the next results look for copies in that run's pictures, or nowhere."""
        self._own, self.copy_finder = self._own._replace(trained=trained), None
        if trained and len(training := trained.parts(self.shapes)[0]):
            self.copy_finder = CopyFinder(training, ThumbnailStore(None, self.shapes), self.extractors[0].device)

    def _images(self, name: str, split: str | None) -> ImageSet | None:
        """A set's images, which are opened once. None for one that has statistics in their place."""
        if (name, split) not in self._opened:
            is_images = is_set_of_images(name)
            images = ImageSet(locate(name), self.config.reading(split), self.shapes) if is_images else None
            self._opened[name, split] = images
        return self._opened[name, split]

    def _summaries(self, names: Sequence[str], split: str | None, by_class: bool = True) -> list[Summary]:
        """Those of --ref or of --ref-val, under each feature set."""
        reading, by_class = self.config.reading(split), by_class and self.config.by_class
        return [
            load_reference(name, extractor, reading, self.shapes, self._images(name, split), by_class, store)
            for name, extractor, store in zip(itertools.cycle(names), self.extractors, self._stores)
        ]

    def _labelled_reference(self) -> ImageSet:
        config = self.config
        if len(set(config.ref)) > 1 or not _has_images(locate(config.ref[0])):
            raise UserError("--by-class needs one --ref that holds the images with their classes, and not statistics.")
        with second_set_flags({"--labels": "--ref-labels"}):
            reading = config.reading(config.split)
            return ImageSet(locate(config.ref[0]), reading, self.shapes, by_class=True, labels=config.ref_labels)

    def _finder_in(self, path: Path, device: torch.device) -> CopyFinder:
        if is_cache(path):
            raise UserError(f"--memorisation compares pixels, and {path} is a latent cache. Give the images.")
        config, held_out = self.config, None
        with second_set_flags({"--split": "--memorisation-split"}):
            training = ImageSet(path, config.reading(config.memorisation_split), self.shapes)
        if training.total < 3:
            raise UserError(f"--memorisation needs at least 3 training images, and {path} has {training.total}.")
        if other := next(filter(_has_images, map(locate, config.ref_val)), None):
            with second_set_flags({"--split": "--ref-val-split"}):
                images = ImageSet(other, config.reading(config.ref_val_split), self.shapes)
            held_out = None if images.describe() == training.describe() else images.pictures
        self._searched = training.describe()
        return CopyFinder(training.pictures, ThumbnailStore(None, self.shapes), device, held_out)

    def _equal_counts_of(self, place: int) -> EqualCounts | None:
        """The yardsticks of that feature set. A reference of bare statistics has none."""
        config, own, scorer = self.config, self._own, self._scorer
        images = self._images(config.ref[place % len(config.ref)], config.split)
        if images is None:
            return None
        reference, real, name = images.pictures, None, "held-out pictures"
        if scorer:
            reference, real = scorer.copy_finder.training, scorer.held_out
        if config.ref_val and (
            other := self._images(config.ref_val[place % len(config.ref_val)], config.ref_val_split)
        ):
            real = other.pictures
        elif own.are_yardstick and own.trained:
            real, name = own.trained.parts(self.shapes)[0], "training pictures"
        if len(reference) < 2:
            return None
        if scorer and place == 0 and real is scorer.held_out:
            yardsticks = scorer.yardsticks
        else:
            yardsticks = Yardsticks(reference, real, self.extractors[place], self.shapes, self._stores[place])
        return EqualCounts(yardsticks, name if yardsticks.is_held_out else "pictures set aside from the reference")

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

    def _with_copies(self, result: Result, samples: Samples, class_names: Sequence[str]) -> None:
        """Adds what the scorer finds, where the training pictures are known."""
        finder, scorer, trained = self.copy_finder, self._scorer, self._own.trained
        if finder is None:
            return
        report = scorer.report(samples) if scorer else None
        if report and scorer and finder is scorer.copy_finder:
            copies = report.copies
        else:
            copies = finder.report(samples, has_its_labels=not self.config.memorisation)
        result["findings"] = [*(findings(report, class_names)[:-1] if report else []), on_copies(copies, class_names)]
        if self.config.memorisation or scorer:
            result["metrics"] |= {"memorised": copies.whole.share, "memorised_held_out": copies.whole.real_share}
            self.pictures.append(
                (copies.whole.share, closest_pairs(samples.thumbnails, copies.matches, finder.training))
            )
        searched = self._searched if self.config.memorisation or not trained else {"name": str(trained.source.root)}
        result["memorisation"] = {
            "copies_training_images": copies.is_copying_anywhere,
            "share": copies.whole.share,
            "classes": [class_names[label] for label, each in copies.by_class.items() if each.is_copying],
            "training_set": searched | {"count": len(finder.training)},
            "held_out": "training images, each left out" if finder.held_out is None else self.config.ref_val[0],
            "closest": [
                {
                    "sample": index,
                    "training_image": finder.training.name_of(int(copies.matches.places[index, 0])),
                    "ratio": copies.matches.ratios[index, 0].item(),
                }
                for index in nearest_samples(copies.matches)
            ],
        }

    def result(
        self,
        samples: list[Summary],
        kept: Samples,
        protocol: dict[str, Any],
        class_names: Sequence[str],
        classes: Sequence[ClassPair],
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
        for equal_counts, ours in zip(self._equal_counts, samples, strict=True):
            if equal_counts and ours.points is not None:
                result["yardsticks"] = result.get("yardsticks", {}) | equal_counts(ours.points)
        self._with_copies(result, kept, class_names)
        return result
