"""Scores a model in training against the run's own pictures, or against --score-ref."""

import functools
from typing import Any

import torch

from vca_gen.data.dataset import Dataset
from vca_gen.data.sources.base import ReadConfig
from vca_gen.evaluation.generated_set import labels_in_exact_shares, sample_labels
from vca_gen.evaluation.image_sets import Shapes
from vca_gen.evaluation.metrics.features import Extractor, load_extractor
from vca_gen.evaluation.metrics.frechet import Gaussian, frechet_distance
from vca_gen.evaluation.reference import load_reference
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.training.callbacks.drawing import Drawer
from vca_gen.training.callbacks.judge import Judge, Measured, Score, measure_real, real_count


class Scorer:
    """Draws the samples of a score, and judges them. The real side is held on the first rank alone."""

    judge: Judge
    """Set by `load_own_pictures`."""

    def __init__(self, drawer: Drawer) -> None:
        self.drawer, self.plan, self.config, self.processes = drawer, drawer.plan, drawer.config, drawer.processes
        self.uses_own_pictures = self.config.keep_best or not self.config.score_ref
        self._reference: Gaussian | None = None
        self._has_own_pictures = False

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.config, self.processes.device)

    def load_reference(self) -> list[Any]:
        """Reads --score-ref, and returns its fingerprint."""
        reading, shapes = ReadConfig.derived(self.config.part(ReadConfig)), Shapes.of_model(self.plan.card, False)
        summary = load_reference(str(self.config.score_ref), self.extractor, reading, shapes)
        self._reference, origin = summary.gaussians["main"], summary.origin
        return [origin["sha256"] or origin["content"], self.extractor.fingerprint["weights"], self.config.preview_steps]

    def _measured(self, examples: Dataset) -> Measured:
        return measure_real(examples, self.config.score_samples, self.drawer.autoencoder, self.extractor)

    def seconds_to_measure(self, examples: Dataset | None) -> float:
        """The time to take the features of real pictures. Those that a cache holds are decoded."""
        if examples is None:
            return 0.0
        costs, is_cached = self.plan.costs, self.config.encode or examples.autoencoder is None
        each = costs.features + (costs.decode if is_cached else costs.read)
        return real_count(len(examples), self.config.score_samples) * each

    def seconds_to_load_own_pictures(self) -> float:
        return self.seconds_to_measure(max(self.plan.examples.by_shape, key=len)) if self.uses_own_pictures else 0.0

    def load_own_pictures(self) -> None:
        """Takes the features of the training pictures, where the scores need them. Every rank takes part."""

        def load() -> None:
            training = self._measured(max(self.plan.examples.by_shape, key=len))
            self.judge = Judge(training, self._reference, self.config.score_samples, self.processes.device)

        if self.uses_own_pictures and not self._has_own_pictures:
            self.processes.on_main(load)
            self._has_own_pictures = True

    def measured_held_out(self) -> Measured | None:
        held_out = self.drawer.of_the_drawn_shape(self.plan.held_out)
        if held_out is None or len(held_out) < 2:
            return None
        measured = self._measured(held_out)
        return measured._replace(labels=self.drawer.held_out_labels[measured.labels])

    def seconds(self, scale: float = 1.0) -> float:
        """The time of one score at that guidance."""
        count = self.config.score_samples / self.processes.count
        return self.drawer.seconds(count, scale) + count * self.plan.costs.features + self.plan.costs.distance

    def samples(self, denoiser: Denoiser, scale: float = 1.0) -> Measured:
        """The samples of a score, always from the same noise. The ranks share the work, and each gets all."""
        config, processes, card = self.config, self.processes, self.plan.card
        counts = card.examples_by_class(card.image_size)
        if config.score_ref:
            labels = sample_labels("data", config.score_samples, counts, 0).tolist()
        else:  # Exact shares, since among so few samples a random mix would hide small gains.
            labels = labels_in_exact_shares(config.score_samples, counts).tolist()

        def my_share() -> list[tuple[int, Measured]]:
            generator = self.drawer.generator(denoiser, labels, scale, quick=not config.score_ref)
            drawn = torch.tensor(generator.request.labels)
            mine = generator.request.batches()[processes.rank :: processes.count]
            return [
                (batch.start, Measured.of(images, drawn[batch.start : batch.stop], self.extractor))
                for batch, images in zip(mine, self.drawer.images(generator, mine), strict=True)
            ]

        parts = dict(part for share in processes.on_each(my_share) for part in share)
        return Measured.joined(parts[start] for start in sorted(parts))

    def judged(self, samples: Measured) -> Score:
        """The samples' score, on every rank. Copies are looked for only among the run's own pictures."""

        def score() -> Score:
            if self.uses_own_pictures or self._reference is None:
                return self.judge.score(samples)
            return Score(frechet_distance(Gaussian.fit(samples.features), self._reference), 0, False)

        return self.processes.on_main(score)
