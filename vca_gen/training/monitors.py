"""Monitors of the EMA model: preview grids, a held-out loss and a small score. None of them affects training."""

import functools
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL.Image import Image
from pydantic import Field, NonNegativeInt, PositiveInt

from vca_gen.autoencoders.base import Autoencoder
from vca_gen.autoencoders.registry import load_autoencoder
from vca_gen.data.conditions import encoded
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption, match_classes
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.base import CONDITION, Batch
from vca_gen.diffusion.objective import objective_for
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.reference import load_reference
from vca_gen.evaluation.sampling_job import sample_labels
from vca_gen.evaluation.summary import summarise
from vca_gen.generation.conditions import ExampleConditions
from vca_gen.generation.generator import Denoiser, ImageGenerator
from vca_gen.generation.grid import draw_grid
from vca_gen.metrics.features import Extractor, FeatureConfig, load_extractor, metric_name
from vca_gen.metrics.frechet import frechet_distance
from vca_gen.runtime.errors import UserError, first_line, side_job
from vca_gen.runtime.limits import MOST_SAMPLES, SampleCount
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings import UserPath
from vca_gen.training.step import TrainStep, example_losses
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)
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
    val_path: UserPath | None = None
    """Held-out images or their cache, for a loss at fixed noise."""
    val_labels: str | None = None
    """As --labels, for --val-path."""
    val_split: str | None = None
    """As --split, for --val-path."""
    val_condition_images: UserPath | None = None
    """As --condition-images, for --val-path."""
    val_share: float | None = Field(None, gt=0, lt=1)
    """Hold out this share of the training data, in place of --val-path. It is the same share under every seed."""
    val_every: PositiveInt = 1000
    """Steps between held-out losses. The last step gets one too."""
    val_samples: int = Field(2048, gt=0, le=MOST_SAMPLES)
    """The most held-out images to use."""
    score_ref: str | None = None
    """A reference, as evaluate's --ref, for a small unguided Fréchet distance during the run."""
    score_every: PositiveInt = 10_000
    """Steps between those scores. The last step gets one too."""
    score_samples: SampleCount = 2500
    """Images in each of those scores."""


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
    """Computes previews, the held-out loss and the periodic Fréchet distance from the EMA model, when each is due."""

    def __init__(
        self,
        config: MonitorConfig,
        card: ModelCard,
        examples: Dataset,
        held_out: Dataset | None,
        processes: Processes,
    ) -> None:
        self.config, self.card, self.held_out, self.processes = config, card, held_out, processes
        self._loaded, self._examples = examples.autoencoder, examples
        self.inputs: dict[str, Any] = {}
        """Digests and settings of the held-out data and the reference, so that a resumed run notices a change."""
        if held_out is not None:
            self._held_out_labels = _training_labels(held_out, card)
            self.inputs["--val-path"] = [held_out.identity.get(CONTENT), config.val_samples]
        if config.score_ref:
            self.inputs["--score-ref"] = processes.on_main(self._prepare_reference)
            self._loaded = self.autoencoder

    def _prepare_reference(self) -> list[Any]:
        self._reference = load_reference(str(self.config.score_ref), self.extractor, self.config, self.card.image_size)
        origin = self._reference.origin
        return [origin["sha256"] or origin["content"], self.extractor.identity["weights"], self.config.preview_steps]

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.config, self.processes.device)

    @functools.cached_property
    def autoencoder(self) -> Autoencoder:
        return self._loaded or load_autoencoder(self.card.vae, self.card.model.in_channels, scaling=self.card.scaling)

    def due(self, step: int) -> bool:
        config = self.config
        validates = self.held_out is not None and step % config.val_every == 0
        return validates or (bool(config.score_ref) and step % config.score_every == 0)

    def figures_at(self, step: int, last: bool) -> list[str]:
        """The names of the metrics due at this step, as keys of its line in the log."""
        config, keys = self.config, []
        if self.held_out is not None and (last or step % config.val_every == 0):
            keys.append("val_loss")
        if config.score_ref and (last or step % config.score_every == 0):
            keys.append(f"{metric_name(config.features)}_{config.score_samples}")
        return keys

    def preview_at(self, step: int, last: bool, folder: Path) -> Path | None:
        every = self.config.sample_every
        return folder / f"{step:07d}.png" if every and (last or step % every == 0) else None

    def measure(
        self, trainer: TrainStep, step: int, last: bool, chunk: int, known: Collection[str] = ()
    ) -> dict[str, float]:
        """Computes the metrics that are due and not in `known`. One that fails is left out, with a warning."""
        found = {}
        for key in (key for key in self.figures_at(step, last) if key not in known):
            with side_job(f"{key} at step {step}"):
                found[key] = self._held_out_loss(trainer, chunk) if key == "val_loss" else self._score(trainer, chunk)
        return found

    def _on_each(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every rank and gathers the results. Any error on one rank is raised on all, or the others would
        wait for that rank for ever."""

        def told() -> T:
            try:
                return job()
            except Exception as error:
                raise UserError(first_line(error)) from None

        return self.processes.on_each(told)

    def _generator(self, trainer: TrainStep, scale: float, chunk: int, count: int) -> ImageGenerator:
        denoiser = Denoiser(trainer.ema.current(), trainer.speed.precision)
        own = {name: value for name, value in self.card.sampling.items() if name in SamplerConfig.model_fields}
        steps = min(self.config.preview_steps, own.get("num_sampling_steps", self.config.preview_steps))
        sampling = SamplerConfig.parse(own | {"num_sampling_steps": steps})
        generator = ImageGenerator(denoiser, self.card, self.autoencoder, sampling, scale, 0, chunk)
        generator.conditions = self._borrowed(count).rows if self.card.model.conditions else None
        return generator

    def _borrowed(self, count: int) -> ExampleConditions:
        return ExampleConditions(max(self._examples.buckets, key=len), count, 0)

    def _labels(self, usual: list[int]) -> list[int]:
        """The labels of numbered images. A model with conditions takes those of the examples that lend them."""
        return self._borrowed(len(usual)).labels() if self.card.model.conditions else usual

    def preview(self, trainer: TrainStep, step: int, last: bool, chunk: int, folder: Path) -> Image | None:
        if not (path := self.preview_at(step, last, folder)):
            return None
        names = self.card.class_names
        with side_job(f"preview at step {step}"):
            labels = self._labels([index * len(names) // _PREVIEWS for index in range(_PREVIEWS)])
            # Guidance doubles a batch, and the doubled one must fit where training's does.
            asked = self.config.cfg_scale
            scale = (
                asked
                if "cfg_scale" in self.config.changed(MonitorConfig)
                else self.card.sampling.get("cfg_scale", asked)
            )
            scale = scale if self.card.trained_unconditional else 1
            batches = self._generator(trainer, scale, max(1, chunk // 2), _PREVIEWS).batches(labels)
            images = [to_pil(image) for batch in batches for image in batch]
            grid = draw_grid(images, [caption(names[label]) for label in labels])
            save_picture(grid, path, "preview")
            return grid
        return None

    @torch.no_grad()
    def _held_out_loss(self, trainer: TrainStep, chunk: int) -> float:
        examples = self.held_out
        assert examples is not None
        processes, model = self.processes, trainer.ema.current()
        objective = objective_for(self.card.model.family, self.card.flow, processes.device)
        chosen = torch.randperm(len(examples), generator=generator_for("held out"))[: self.config.val_samples]
        # Evenly spread times give a steadier figure than random ones.
        times = objective.times((torch.arange(len(chosen)) + 0.5) / len(chosen))
        groups, first = [], 0
        for bucket in examples.buckets:
            inside = (chosen >= first) & (chosen < first + len(bucket))
            pieces = (each[inside].split(_VALIDATION_BATCH) for each in (chosen - first, times))
            groups += [(bucket, indices.tolist(), t) for indices, t in zip(*pieces, strict=True) if len(indices)]
            first += len(bucket)

        def my_sum() -> float:
            total, device = 0.0, processes.device
            for number, (bucket, indices, t) in list(enumerate(groups))[processes.rank :: processes.count]:
                rows, labels = bucket.read_batch(indices, [False] * len(indices))
                conditions = bucket.read_conditions(indices, [False] * len(indices))
                draws = torch.randn(2, len(indices), *bucket.shape, generator=generator_for("held out", number))
                loaded = (rows, *draws, t, self._held_out_labels[labels], *conditions.values())
                for piece in zip(*(each.to(device).split(chunk) for each in loaded), strict=True):
                    rows, posterior, noise, t, labels, *values = piece
                    pairs = zip(conditions, values, strict=True)
                    extras = {CONDITION + name: encoded(each, bucket.autoencoder) for name, each in pairs}
                    noise = objective.batch_noise_deviation() * noise
                    batch = Batch(bucket.latents(rows, posterior), noise, t, labels, extras)
                    total += example_losses(model, objective, batch, trainer.speed).double().sum().item()
            return total

        return sum(self._on_each(my_sum)) / len(chosen)

    def _score(self, trainer: TrainStep, chunk: int) -> float:
        processes, count = self.processes, self.config.score_samples
        usual = sample_labels("random", count, len(self.card.class_names), 0).tolist()

        def my_features() -> list[torch.Tensor]:
            generator, labels = self._generator(trainer, 1.0, chunk, count), torch.tensor(self._labels(usual))
            spans = torch.arange(count).split(chunk)[processes.rank :: processes.count]
            return [
                self.extractor(generator.images(span.tolist(), labels[span].tolist()))["main"].cpu() for span in spans
            ]

        batches = [{"main": rows} for share in self._on_each(my_features) for rows in share]

        def distance() -> float:
            return frechet_distance(summarise(batches, count).gaussians["main"], self._reference.gaussians["main"])

        return self._on_each(lambda: distance() if processes.is_main else 0.0)[0]
