"""Monitors of the EMA model: preview grids, a held-out loss and a small score. None of them affects training."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from PIL.Image import Image
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from vca_gen.data.dataset import CONTENT, Dataset, encoded_inputs
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption, match_classes
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.ddpm import TRAINING_STEPS
from vca_gen.diffusion.families import objective_for
from vca_gen.diffusion.objective import Batch
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.generated_set import labels_in_exact_shares, sample_labels
from vca_gen.evaluation.image_sets import Shapes
from vca_gen.evaluation.metrics.features import Extractor, FeatureConfig, load_extractor, metric_name
from vca_gen.evaluation.metrics.frechet import Gaussian, frechet_distance
from vca_gen.evaluation.reference import load_reference
from vca_gen.evaluation.summary import Summary
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.names import PIXELS, is_stable_diffusion
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.network import with_inputs
from vca_gen.runtime.devices import computing_in
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.base import as_presets
from vca_gen.runtime.settings.limits import MOST_SAMPLES, SampleCount
from vca_gen.sampling.conditions import labels_and_inputs
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.request import Request, quick_sampling
from vca_gen.training.callbacks.judge import Judge, Measured, Score, measure_real
from vca_gen.weights.card import ModelCard

T = TypeVar("T")
_PREVIEWS, _VALIDATION_BATCH = 16, 64


class MonitorConfig(ReadConfig, FeatureConfig):
    """The settings of the previews, the held-out loss and the periodic Fréchet distance."""

    sample_every: NonNegativeInt = 10_000
    """Steps between preview grids. The last step gets one too. 0 turns them off."""
    cfg_scale: float = 4.0
    """The guidance of previews."""
    preview_steps: int = Field(25, ge=2, le=1000)
    """Sampling steps of previews and of the periodic score."""
    val_every: PositiveInt = 1000
    """Steps between held-out losses. The last step gets one too."""
    val_samples: int = Field(2048, gt=0, le=MOST_SAMPLES)
    """The most held-out images to use."""
    score_ref: str | None = None
    """A reference, as evaluate's --ref, for a small unguided Fréchet distance during the run."""
    keep_best: bool = False
    """Score samples against the run's own pictures, look for copies, and keep the best weights that do not copy. At the
    end, pick the guidance and say how good the model is."""
    patience: NonNegativeInt = 5
    """With --keep-best: stop after this many scores with no better one, or once the samples copy. 0 never stops."""
    score_every: PositiveInt = 10_000
    """Steps between those scores. The last step gets one too."""
    score_samples: SampleCount = 2500
    """Images in each of those scores."""

    @property
    def score_key(self) -> str:
        """The periodic score's key in a run's log."""
        return f"{metric_name(self.features)}_{self.score_samples}"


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


class Monitors:
    """Computes previews, the held-out loss and the periodic Fréchet distance of the model that it is given."""

    def __init__(
        self,
        config: MonitorConfig,
        card: ModelCard,
        examples: Dataset,
        held_out: Dataset | None,
        processes: Processes,
    ) -> None:
        self.config, self.card, self.processes = config, card, processes
        self.examples, self.held_out = examples, held_out
        self.fingerprint: dict[str, Any] = {}
        """Digests and settings of the held-out data and the reference, so that a resumed run notices a change."""
        self._reference: Summary | None = None
        self._held_out_labels = torch.arange(len(card.class_names))
        if held_out is not None:
            self._held_out_labels = _training_labels(held_out, card)
            self.fingerprint["--val-path"] = [held_out.fingerprint.get(CONTENT), config.val_samples]
        if config.score_ref:
            self.fingerprint["--score-ref"] = processes.on_main(self._prepare_reference)
        if config.score_ref or config.keep_best:
            self.autoencoder, self.extractor  # noqa: B018 (one that cannot be loaded must stop the run now)
        if config.keep_best:
            # This takes seconds. As part of the first score, it would make --max-minutes set too much time aside.
            from diffusers import DPMSolverMultistepScheduler  # noqa: F401

    def _prepare_reference(self) -> list[Any]:
        reading = ReadConfig.parse(as_presets(self.config.part(ReadConfig)))
        shapes = Shapes.of_model(self.card, all_of_them=False)
        self._reference = reference = load_reference(str(self.config.score_ref), self.extractor, reading, shapes)
        origin = reference.origin
        return [origin["sha256"] or origin["content"], self.extractor.fingerprint["weights"], self.config.preview_steps]

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.config, self.processes.device)

    @functools.cached_property
    def autoencoder(self) -> Autoencoder:
        card = self.card
        if self.examples.autoencoder:
            return self.examples.autoencoder
        found = load_autoencoder(card.vae, card.model.in_channels, scaling=card.scaling)
        if not (is_stable_diffusion(found.source) or found.has_encoder(card.vae_encoder)):
            raise UserError(f"{card.vae} no longer holds the VAE that the cache was encoded with. Give that as --vae.")
        return found

    def _on_each(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every rank and gathers the results. Any error on one rank is raised on all, or the others would
        wait for that rank for ever."""

        def guarded() -> T:
            try:
                return job()
            except Exception as error:
                raise UserError(first_line(error)) from None

        return self.processes.on_each(guarded)

    def _sampling(self, quick: bool) -> SamplerConfig:
        own = {name: value for name, value in self.card.sampling.items() if name in SamplerConfig.model_fields}
        own["num_sampling_steps"] = min(self.config.preview_steps, own.get("num_sampling_steps", math.inf))
        if quick and own["num_sampling_steps"] < TRAINING_STEPS:
            own = quick_sampling(self.card) | own
        return SamplerConfig.parse(own).resolved(self.card.model.family, self.card.vae == PIXELS)

    def _of_the_drawn_shape(self, examples: Dataset | None) -> Dataset | None:
        shapes = examples.by_shape if examples is not None else []
        return next((each for each in shapes if each.image_size == self.card.image_size), None)

    def _generator(
        self, denoiser: Denoiser, labels: Sequence[int], scale: float, chunk: int, sampling: SamplerConfig
    ) -> ImageGenerator:
        """A model that takes further inputs borrows them, and the labels too, from training examples. Under
        --keep-best they are held-out ones, since following a training picture's partner would look like copying."""
        inputs = None
        if self.examples.inputs:
            examples_with_inputs = self._of_the_drawn_shape(self.held_out) if self.config.keep_best else None
            labels, inputs = labels_and_inputs(
                examples_with_inputs or max(self.examples.by_shape, key=len), len(labels), 0
            )
            labels = self._held_out_labels[labels].tolist() if examples_with_inputs else labels
        # Guidance doubles a batch, and the doubled one must fit where training's does.
        request = Request(
            labels, sampling, scale, batch_size=chunk if scale == 1 else max(1, chunk // 2), inputs=inputs
        )
        return ImageGenerator(request, self.card, self.autoencoder, denoiser)

    def pictures(self, denoiser: Denoiser, chunk: int, scale: float, count: int) -> tuple[list[Image], list[str]]:
        """That many samples, spread evenly over the classes, and their captions."""
        names, labels = self.card.class_names, self.card.spread_classes(count)
        generator = self._generator(denoiser, labels, scale, chunk, self._sampling(quick=True))
        images = [to_pil(image) for batch in generator.request.batches() for image in generator.images(batch)]
        return images, [caption(names[cast(int, label)]) for label in generator.request.labels]

    def grid(self, denoiser: Denoiser, chunk: int, scale: float, count: int) -> Image:
        return draw_grid(*self.pictures(denoiser, chunk, scale, count), 8 if count > _PREVIEWS else None)

    def preview(self, denoiser: Denoiser, chunk: int) -> Image:
        scale = self.config.cfg_scale
        if not self.card.trained_unconditional:
            scale = 1
        elif "cfg_scale" not in self.config.changed(MonitorConfig):
            scale = self.card.sampling.get("cfg_scale", scale)
        return self.grid(denoiser, chunk, scale, _PREVIEWS)

    def _held_out_batch(
        self, examples: Dataset, indices: list[int], t: Tensor, number: int, chunk: int
    ) -> Iterator[Batch]:
        """The `number`-th group of held-out examples, with its fixed noise, in pieces of `chunk`."""
        flips, device = [False] * len(indices), self.processes.device
        rows, labels = examples.read_batch(indices, flips)
        posterior, noise = torch.randn(2, len(indices), *examples.shape, generator=generator_for("held out", number))
        labels, noise = self._held_out_labels[labels], self.card.flow.noise_scale * noise
        stored = Batch(rows, noise, t, labels, {"posterior": posterior}, examples.read_inputs(indices, flips))
        for piece in stored.with_tensors(each.to(device) for each in stored.tensors()).split(chunk):
            data = examples.latents(piece.data, piece.extras["posterior"])
            yield replace(piece, data=data, inputs=encoded_inputs(piece.inputs, examples.autoencoder))

    @torch.no_grad()
    def held_out_loss(self, denoiser: Denoiser, chunk: int) -> float:
        """The plain loss at fixed noise and times. A run that holds nothing out takes it on its training set."""
        held_out, processes = self.examples if self.held_out is None else self.held_out, self.processes
        objective = objective_for(self.card.model.family, self.card.flow, processes.device)
        chosen = torch.randperm(len(held_out), generator=generator_for("held out"))[: self.config.val_samples]
        # Evenly spread times give a steadier figure than random ones.
        times = objective.times((torch.arange(len(chosen)) + 0.5) / len(chosen))
        groups, first = [], 0
        for examples in held_out.by_shape:
            inside = (chosen >= first) & (chosen < first + len(examples))
            pieces = (each[inside].split(_VALIDATION_BATCH) for each in (chosen - first, times))
            groups += [(examples, indices.tolist(), t) for indices, t in zip(*pieces, strict=True) if len(indices)]
            first += len(examples)

        def my_sum() -> float:
            total = 0.0
            for number in range(processes.rank, len(groups), processes.count):
                for batch in self._held_out_batch(*groups[number], number, chunk):
                    with computing_in(denoiser.precision, processes.device):
                        losses = objective(with_inputs(denoiser.model, batch.inputs), batch)["loss"]
                    total += losses.double().sum().item()
            return total

        return sum(self._on_each(my_sum)) / len(chosen)

    def samples(self, denoiser: Denoiser, chunk: int, scale: float = 1.0) -> Measured:
        """The periodic score's samples, always from the same noise. The ranks share the work, and each gets all."""
        processes, counts = self.processes, self.card.examples_by_class(self.card.image_size)
        if self.config.score_ref:
            labels = sample_labels("data", self.config.score_samples, counts, 0).tolist()
        else:  # Exact shares, since among so few samples a random mix would hide small gains.
            labels = labels_in_exact_shares(self.config.score_samples, counts).tolist()

        def my_share() -> list[tuple[int, Measured]]:
            generator = self._generator(denoiser, labels, scale, chunk, self._sampling(quick=not self.config.score_ref))
            drawn = torch.tensor(generator.request.labels)
            return [
                (batch.start, Measured.of(generator.images(batch), drawn[batch.start : batch.stop], self.extractor))
                for batch in generator.request.batches()[processes.rank :: processes.count]
            ]

        parts = dict(part for share in self._on_each(my_share) for part in share)
        return Measured.joined(parts[start] for start in sorted(parts))

    @functools.cached_property
    def judge(self) -> Judge:
        """On the first rank only."""
        samples, examples = self.config.score_samples, max(self.examples.by_shape, key=len)
        reference = self._reference.gaussians["main"] if self._reference else None
        return Judge(
            measure_real(examples, samples, self.autoencoder, self.extractor), reference, samples, self.processes.device
        )

    def measured_held_out(self) -> Measured | None:
        held_out = self._of_the_drawn_shape(self.held_out)
        if held_out is None or len(held_out) < 2:
            return None
        measured = measure_real(held_out, self.config.score_samples, self.autoencoder, self.extractor)
        return measured._replace(labels=self._held_out_labels[measured.labels])

    def judged(self, samples: Measured) -> Score:
        """The samples' score, on every rank. Copies are looked for only under --keep-best."""

        def score() -> Score:
            if self.config.keep_best or self._reference is None:
                return self.judge.score(samples)
            return Score(frechet_distance(Gaussian.fit(samples.features), self._reference.gaussians["main"]), 0, False)

        return cast(Score, self._on_each(lambda: score() if self.processes.is_main else None)[0])
