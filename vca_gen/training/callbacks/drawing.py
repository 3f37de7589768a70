"""Draws from a model in training, for its previews, scores and closing reports."""

import functools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from vca_gen.data.dataset import Dataset
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption, match_classes
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.names import PIXELS, is_stable_diffusion
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.sampling.conditions import labels_and_inputs
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.request import InputReader, Request, quick_sampling, with_the_model_s_own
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


class Way(NamedTuple):
    """How a model in training is drawn from. By default unguided, in the run's few steps."""

    scale: float = 1.0
    as_shipped: bool = False
    """Whether it takes the sampler and the steps that the model's users get."""
    as_the_papers: bool = False
    """Whether a model that records no sampler gets that of its paper."""
    seed: int = 0
    keeps_labels: bool = False
    """Whether a model that takes further inputs borrows only those."""
    internal_guidance: float | None = None


class Drawer:
    """Draws samples in the run's few steps, and knows what that costs."""

    def __init__(self, plan: Plan, processes: Processes) -> None:
        self.plan, self.config, self.card, self.processes = plan, plan.config, plan.card, processes
        self.as_opened = plan.examples, plan.held_out
        self.held_out_labels = torch.arange(len(plan.card.class_names))
        """For each held-out class, its label in training."""
        if plan.held_out is not None:
            self.held_out_labels = _training_labels(plan.held_out, plan.card)
        self._timed_over_expected: float | None = None

    @functools.cached_property
    def autoencoder(self) -> Autoencoder:
        card = self.card
        if of_the_images := self.as_opened[0].autoencoder:
            return of_the_images
        found = load_autoencoder(card.vae, card.model.in_channels, scaling=card.scaling)
        if not (is_stable_diffusion(found.source) or found.has_encoder(card.vae_encoder)):
            raise UserError(f"{card.vae} no longer holds the VAE that the cache was encoded with. Give that as --vae.")
        return found

    @property
    def real_sets(self) -> tuple[Dataset, Dataset | None]:
        """The training and the held-out examples, in the form that gives their pictures soonest. A run's own cache
        does where it holds pixels."""
        return (self.plan.examples, self.plan.held_out) if self.card.vae == PIXELS else self.as_opened

    def decoded(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents.to(self.processes.device)).cpu()

    @property
    def preview_guidance(self) -> float:
        if self.config.cfg_scale is None or self.card.fixed_guidance or not self.card.has_null_class:
            return self.card.default_guidance()
        return self.config.cfg_scale

    def _steps(self, as_shipped: bool) -> int:
        own = self.card.sampling.get("num_sampling_steps")
        if as_shipped:
            return own or quick_sampling(self.card)["num_sampling_steps"]
        return min(self.config.preview_steps, own or self.config.preview_steps)

    def _expected_seconds(self, count: float, scale: float, steps: int) -> float:
        costs, calls = self.plan.costs, 1 if scale == 1 or self.card.fixed_guidance else 2
        return count * (calls * steps * costs.forward + costs.decode)

    def seconds(self, count: float, scale: float, as_shipped: bool = False) -> float:
        """The time to draw that many samples on one rank, corrected by what earlier drawing really took."""
        return self._expected_seconds(count, scale, self._steps(as_shipped)) * (self._timed_over_expected or 1)

    def _borrowed(self, size: ImageSize, count: int) -> tuple[list[int], InputReader]:
        """The labels and further inputs of examples of that size. Under --keep-best they are held-out ones, since
        following a training picture's partner would look like copying."""
        plan = self.plan
        held_out = plan.held_out.by_shape if plan.held_out is not None and self.config.keep_best else []
        lender = next(each for each in (*held_out, *plan.examples.by_shape) if each.image_size == size)
        labels, inputs = labels_and_inputs(lender, count, 0)
        return self.held_out_labels[labels].tolist() if any(lender is each for each in held_out) else labels, inputs

    def generator(
        self, denoiser: Denoiser, labels: Sequence[int], way: Way, size: ImageSize | None = None
    ) -> ImageGenerator:
        """Draws at the size of one of the model's buckets, by default the commonest. A model that takes further inputs
        borrows them, and the labels too, from examples."""
        card, inputs, scale = self.card, None, way.scale
        if size and size != card.image_size:
            cells = tuple(side // self.autoencoder.stride for side in sides_of(size))
            card = card.replace(model=card.model.at_input_size(cells), image_size=size)
        if self.plan.examples.inputs:
            their_labels, inputs = self._borrowed(card.image_size, len(labels))
            labels = labels if way.keeps_labels else their_labels
        asked: dict[str, float] = {} if way.as_shipped else {"num_sampling_steps": self._steps(as_shipped=False)}
        if way.internal_guidance:
            asked["internal_guidance"] = way.internal_guidance
        sampling = with_the_model_s_own(SamplerConfig.derived(asked), card, quick=not way.as_the_papers)
        # Guidance doubles a batch, and the doubled one must fit where training's does.
        most = max(1, self.config.images_at_a_time(self.processes.count) // (1 if scale == 1 else 2))
        batch_size = self.autoencoder.batch_size(card.image_size, self.processes.device, most)
        sampling = sampling.resolved(card.model.family, card.vae == PIXELS)
        request = Request(labels, sampling, scale, way.seed, batch_size, inputs=inputs)
        return ImageGenerator(request, card, self.autoencoder, denoiser)

    def images(self, generator: ImageGenerator, batches: Sequence[range]) -> Iterator[Tensor]:
        """Yields those batches, each uint8 (batch, channels, height, width), under a progress bar."""
        seconds, count, request = 0.0, sum(map(len, batches)), generator.request
        with progress(total=count, desc="drawing", unit=" samples", disable=not self.processes.is_main) as bar:
            for batch in batches:
                began = time.monotonic()
                images = generator.images(batch)
                seconds += time.monotonic() - began
                yield images
                bar.update(len(batch))
        if expected := self._expected_seconds(count, request.cfg_scale, request.sampling.num_sampling_steps):
            self._timed_over_expected = seconds / expected

    def pictures(self, denoiser: Denoiser, way: Way, count: int) -> tuple[list[Image], list[str]]:
        """That many samples, spread evenly over the classes, and their captions."""
        generator = self.generator(denoiser, self.card.spread_classes(count), way)
        images = [to_pil(image) for batch in self.images(generator, generator.request.batches()) for image in batch]
        return images, [caption(self.card.class_names[cast(int, label)]) for label in generator.request.labels]

    def real_pictures(self, count: int) -> tuple[list[Image], list[str]]:
        """Training pictures of the classes that `pictures` draws, and their captions. A cache's are decoded."""
        examples = max(self.real_sets[0].by_shape, key=len)
        labels, indices = examples.all_labels(), list(evenly_spaced(len(examples), count))
        if labels is not None:
            wanted = Counter(self.card.spread_classes(count))
            indices = [int(index) for label, own in wanted.items() for index in np.flatnonzero(labels == label)[:own]]
        rows, found = examples.read_batch(indices, [False] * len(indices))
        images = rows if examples.autoencoder else self.decoded(rows.chunk(2, dim=1)[0])
        return list(map(to_pil, images)), [caption(self.card.class_names[label]) for label in found.tolist()]
