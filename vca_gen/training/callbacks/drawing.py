"""Draws from a model in training, for its previews, scores and closing reports."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from PIL.Image import Image
from torch import Tensor

from vca_gen.data.dataset import Dataset
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption, match_classes
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.names import PIXELS, is_stable_diffusion
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import progress
from vca_gen.sampling.conditions import labels_and_inputs
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.request import Request, with_the_model_s_own
from vca_gen.training.planning.plan import Plan
from vca_gen.weights.card import ModelCard


def _training_labels(held_out: Dataset, card: ModelCard) -> torch.Tensor:
    """For each held-out class, its label in training."""
    names, trained = held_out.class_names, card.class_names
    labels = match_classes(names, held_out.named_classes, trained, card.named_classes)
    if not labels and len(names) == 1 and card.named_classes and names[0] in trained:
        labels = {0: trained.index(names[0])}  # One of the class folders, given alone.
    if not labels and not (held_out.named_classes or card.named_classes) and 1 < len(names) < len(trained):
        labels = {index: index for index in range(len(names))}  # Both hold bare numbers, and the last few do not occur.
    if unknown := [name for index, name in enumerate(names) if index not in labels]:
        if held_out.named_classes and card.named_classes:
            raise UserError(f"--val-path has the class '{unknown[0]}', which the training data lacks.")
        raise UserError(
            f"--val-path has {len(names)} class(es) and the training data {len(trained)}, and one of them has no class "
            "names to match by. Give both the same classes."
        )
    return torch.tensor([labels[index] for index in range(len(names))])


class Drawer:
    """Draws samples in the run's few steps, and knows what that costs."""

    def __init__(self, plan: Plan, processes: Processes) -> None:
        self.plan, self.config, self.card, self.processes = plan, plan.config, plan.card, processes
        self._of_the_images = plan.examples.autoencoder
        self.held_out_labels = torch.arange(len(plan.card.class_names))
        """For each held-out class, its label in training."""
        if plan.held_out is not None:
            self.held_out_labels = _training_labels(plan.held_out, plan.card)
        self._timed_over_expected: float | None = None

    @functools.cached_property
    def autoencoder(self) -> Autoencoder:
        card = self.card
        if self._of_the_images:
            return self._of_the_images
        found = load_autoencoder(card.vae, card.model.in_channels, scaling=card.scaling)
        if not (is_stable_diffusion(found.source) or found.has_encoder(card.vae_encoder)):
            raise UserError(f"{card.vae} no longer holds the VAE that the cache was encoded with. Give that as --vae.")
        return found

    @property
    def preview_guidance(self) -> float:
        if self.config.cfg_scale is None or self.card.fixed_guidance or not self.card.has_null_class:
            return self.card.default_guidance()
        return self.config.cfg_scale

    def _expected_seconds(self, count: float, scale: float) -> float:
        costs, calls = self.plan.costs, 1 if scale == 1 or self.card.fixed_guidance else 2
        steps = min(self.config.preview_steps, self.card.sampling.get("num_sampling_steps", math.inf))
        return count * (calls * steps * costs.forward + costs.decode)

    def seconds(self, count: float, scale: float) -> float:
        """The time to draw that many samples on one rank, corrected by what earlier drawing really took."""
        return self._expected_seconds(count, scale) * (self._timed_over_expected or 1)

    def of_the_drawn_shape(self, examples: Dataset | None) -> Dataset | None:
        shapes = examples.by_shape if examples is not None else []
        return next((each for each in shapes if each.image_size == self.card.image_size), None)

    def generator(self, denoiser: Denoiser, labels: Sequence[int], scale: float, quick: bool = True) -> ImageGenerator:
        """A model that takes further inputs borrows them, and the labels too, from training examples. Under
        --keep-best they are held-out ones, since following a training picture's partner would look like copying.

        Without `quick`, a model that records no sampler gets that of its paper.
        """
        plan, card, inputs = self.plan, self.card, None
        if plan.examples.inputs:
            held_out = self.of_the_drawn_shape(plan.held_out) if self.config.keep_best else None
            labels, inputs = labels_and_inputs(held_out or max(plan.examples.by_shape, key=len), len(labels), 0)
            labels = self.held_out_labels[labels].tolist() if held_out else labels
        steps = min(self.config.preview_steps, card.sampling.get("num_sampling_steps", math.inf))
        sampling = with_the_model_s_own(SamplerConfig.derived({"num_sampling_steps": steps}), card, quick)
        # Guidance doubles a batch, and the doubled one must fit where training's does.
        most = max(1, self.config.images_at_a_time(self.processes.count) // (1 if scale == 1 else 2))
        batch_size = self.autoencoder.batch_size(card.image_size, self.processes.device, most)
        sampling = sampling.resolved(card.model.family, card.vae == PIXELS)
        request = Request(labels, sampling, scale, batch_size=batch_size, inputs=inputs)
        return ImageGenerator(request, card, self.autoencoder, denoiser)

    def images(self, generator: ImageGenerator, batches: Sequence[range]) -> Iterator[Tensor]:
        """Yields those batches, each uint8 (batch, channels, height, width), under a progress bar."""
        began, count = time.monotonic(), sum(map(len, batches))
        with progress(total=count, desc="drawing", unit=" samples", disable=not self.processes.is_main) as bar:
            for batch in batches:
                yield generator.images(batch)
                bar.update(len(batch))
        if expected := self._expected_seconds(count, generator.request.cfg_scale):
            self._timed_over_expected = (time.monotonic() - began) / expected

    def pictures(self, denoiser: Denoiser, scale: float, count: int) -> tuple[list[Image], list[str]]:
        """That many samples, spread evenly over the classes, and their captions."""
        generator = self.generator(denoiser, self.card.spread_classes(count), scale)
        images = [to_pil(image) for batch in self.images(generator, generator.request.batches()) for image in batch]
        return images, [caption(self.card.class_names[cast(int, label)]) for label in generator.request.labels]
