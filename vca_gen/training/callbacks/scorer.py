"""Draws the samples of a model in training, and hands them to the scorer."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vca_gen.data.likeness.pictures import Pictures
from vca_gen.data.likeness.search import thumbnails
from vca_gen.data.likeness.store import REFERENCE_FOLDER
from vca_gen.data.sources.base import ReadConfig
from vca_gen.evaluation.generated_set import measure_samples, sample_labels, samples_in
from vca_gen.evaluation.metrics.features import Extractor, load_extractor
from vca_gen.evaluation.metrics.frechet import Gaussian, frechet_distance
from vca_gen.evaluation.reference import load_reference
from vca_gen.evaluation.scorer.copies import ENOUGH_OF_A_CLASS, ROUNDS_OF_EXTRAS
from vca_gen.evaluation.scorer.samples import Samples, labels_in_exact_shares
from vca_gen.evaluation.scorer.scorer import Report, Score, Scorer
from vca_gen.evaluation.scorer.yardsticks import MOST_REAL, MOST_REFERENCE, USUAL_NOISE
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.training.callbacks.drawing import Drawer, Way
from vca_gen.training.page.sections import SIDE_SHOWN, ShownPictures
from vca_gen.training.preparation.source_samples import SourceSamples

# One CPU thread's time to compare one value of a sample with that of a picture and of its mirror image.
_SECONDS_A_COMPARED_VALUE = 8e-11


class Drawn(NamedTuple):
    """Samples, with a small picture of each for the run's page."""

    samples: Samples
    shown: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Drawn"]) -> "Drawn":
        return cls(Samples.joined(part.samples for part in parts), torch.cat([part.shown for part in parts]))


class RunScorer:
    """Scores a run's weights. Every rank draws, and the real side is held on the first rank alone."""

    own: Scorer
    """Set by `load_own_pictures`."""

    def __init__(self, drawer: Drawer) -> None:
        self.drawer, self.plan, self.config, self.processes = drawer, drawer.plan, drawer.config, drawer.processes
        self.shapes = self.plan.card.shapes()
        self._examples = {size: self.plan.card.examples_by_class(size) for size in self.shapes.drawn}
        self._has_own_pictures = False
        self.latest: tuple[Report, Drawn] | None = None
        """On the first rank: the last report, and its samples."""

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.config, self.processes.device)

    @functools.cached_property
    def shown_pictures(self) -> ShownPictures:
        return ShownPictures(self.own.copy_finder.training, self.shapes.common_square)

    def load_reference(self) -> list[Any]:
        """Reads --score-ref, and returns its fingerprint."""
        reading, shapes = ReadConfig.derived(self.config.part(ReadConfig)), self.plan.card.shapes(all_buckets=False)
        summary = load_reference(str(self.config.score_ref), self.extractor, reading, shapes)
        self._reference, origin = summary.gaussians["main"], summary.origin
        return [origin["sha256"] or origin["content"], self.extractor.fingerprint["weights"], self.config.preview_steps]

    def load_own_pictures(self, folder: Path) -> None:
        """Measures the run's pictures, but for what its folder holds of them already. Every rank takes part."""
        drawer, (examples, held_out) = self.drawer, self.drawer.real_sets

        def load() -> None:
            training, others = Pictures.of_dataset(examples, self.config.align_images, drawer.decoded), None
            if self.plan.examples is not drawer.as_opened[0]:  # The run's cache does not know the files' names.
                training = replace(
                    training, name_of=Pictures.of_dataset(drawer.as_opened[0], None, drawer.decoded).name_of
                )
            if held_out is not None:
                others = Pictures.of_dataset(
                    held_out, None if self.config.val_path else self.config.align_images, drawer.decoded
                )
                is_drawn = [torch.full((len(part),), part.image_size in self._examples) for part in held_out.by_shape]
                others = replace(others, labels=drawer.held_out_labels[others.labels]).only(torch.cat(is_drawn))
            self.own = Scorer(training, others, self.extractor, self.shapes, folder)

        if not self._has_own_pictures:
            self.processes.on_main(load)
            self._has_own_pictures = True

    def _seconds_to_search(self, queries: float) -> float:
        if self.processes.device.type != "cpu":
            return 0.0
        height, width = (min(32, side) for side in sides_of(self.plan.card.image_size))
        values = height * width * (1 if self.shapes.is_grey else 3)
        return queries * len(self.plan.examples) * values * _SECONDS_A_COMPARED_VALUE / torch.get_num_threads()

    def seconds_to_load_own_pictures(self, folder: Path) -> float:
        plan, costs = self.plan, self.plan.costs
        count, held_out = len(plan.examples), min(MOST_REAL, len(plan.held_out or []))
        seconds = self._seconds_to_search(min(count, MOST_REAL) + held_out)
        if any((folder / REFERENCE_FOLDER).glob("noise-*")) and not plan.takes_new_data:
            return seconds
        if plan.examples.autoencoder is None:
            each = 0.0 if plan.examples.has_images(self.config.align_images) else costs.decode
        else:
            each = 0.0 if self.config.encode and plan.card.vae == PIXELS else costs.read
        measured = min(count, MOST_REFERENCE) + held_out + min(count, max(USUAL_NOISE, held_out))
        return seconds + (count + held_out) * each + measured * costs.features

    def seconds(self, way: Way, count: int | None = None) -> float:
        """The time of one score."""
        count = count or self.config.score_samples
        mine, costs = count / self.processes.count, self.plan.costs
        judging = costs.distance if way.as_the_papers else self._seconds_to_search(count)
        return self.drawer.seconds(mine, way.scale, way.as_shipped) + mine * costs.features + judging

    def expected_extras(self, count: int) -> int:
        """About how many samples `with_every_class` adds to that many."""
        examples = self.plan.card.examples_by_class()
        fewest = max(1, min(ENOUGH_OF_A_CLASS, 2 * count // len(examples)))
        return sum(max(0, fewest - count * own // sum(examples)) for own in examples if own)

    def _draw(
        self, denoiser: Denoiser, labels: Mapping[ImageSize, Sequence[int]], way: Way, is_extra: bool = False
    ) -> Drawn:
        """The ranks share the work, and each gets all."""
        processes, shapes, key = self.processes, self.shapes, f"{self.extractor.metric}.main"

        def my_share() -> dict[tuple[int, int], Drawn]:
            parts = {}
            for size, own in labels.items():
                generator, place = self.drawer.generator(denoiser, own, way, size), shapes.drawn.index(size)
                drawn = torch.tensor(generator.request.labels)
                mine = generator.request.batches()[processes.rank :: processes.count]
                for batch, images in zip(mine, self.drawer.images(generator, mine), strict=True):
                    found = measure_samples(images, [self.extractor], shapes) | {
                        "labels": drawn[batch.start : batch.stop]
                    }
                    shown = thumbnails(images, shapes.common_square, SIDE_SHOWN)
                    parts[place, batch.start] = Drawn(samples_in(found, found[key], place, is_extra), shown)
            return parts

        parts = {place: part for share in processes.on_each(my_share) for place, part in share.items()}
        return Drawn.joined([parts[place] for place in sorted(parts)])

    def samples(self, denoiser: Denoiser, way: Way, count: int | None = None) -> Drawn:
        """The samples of a score, always from the same noise. Classes and buckets have exactly their shares, since
        among so few samples a random mix would hide small gains."""
        cells = labels_in_exact_shares(count or self.config.score_samples, sum(self._examples.values(), []))  # noqa: RUF017
        places, labels = cells // len(self.plan.card.class_names), cells % len(self.plan.card.class_names)
        by_size = {self.shapes.drawn[place]: labels[places == place].tolist() for place in places.unique().tolist()}
        return self._draw(denoiser, by_size, way)

    def with_every_class(self, drawn: Drawn, denoiser: Denoiser, way: Way) -> Drawn:
        """The samples, and enough more that each class and bucket can be judged."""
        for number in range(ROUNDS_OF_EXTRAS):
            lacking = functools.partial(self._extra_labels, drawn.samples)
            if labels := self.processes.on_main(lacking):
                drawn = Drawn.joined(
                    [
                        drawn,
                        self._draw(denoiser, labels, way._replace(seed=number + 1, keeps_labels=True), is_extra=True),
                    ]
                )
        return drawn

    def _extra_labels(self, samples: Samples) -> dict[ImageSize, list[int]]:
        return self.own.copy_finder.extra_labels(samples, self._examples)

    def report(self, drawn: Drawn) -> Report:
        """On the first rank alone."""
        report = self.own.report(drawn.samples)
        if isinstance(self.plan.examples, SourceSamples):  # Another model drew the pictures that stand for real ones.
            report = replace(report, sees_objects=False)
        self.latest = report, drawn
        return report

    def judged(self, drawn: Drawn) -> Score:
        """The samples' score, on every rank."""
        return self.processes.on_main(lambda: self.report(drawn).score)

    def distance_to_the_reference(self, denoiser: Denoiser) -> float:
        """The Fréchet distance to --score-ref, on every rank."""
        size = self.plan.card.image_size
        labels = sample_labels("data", self.config.score_samples, self._examples[size], 0).tolist()
        features = self._draw(denoiser, {size: labels}, Way(as_the_papers=True)).samples.features
        return self.processes.on_main(lambda: frechet_distance(Gaussian.fit(features), self._reference))
