"""Class labels to pictures, in diffusers' manner."""

import copy
import dataclasses
import functools
import inspect
import logging
import numbers
import os
import tempfile
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch

from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_solvers import takes_own_margin
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS, UNNAMED_VAE, is_stable_diffusion
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.network import Network
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import Precision, default_device, resolve_precision, usual_torch_state
from vca_gen.runtime.errors import UserError, side_job, suggestion
from vca_gen.runtime.registry import require_plugins
from vca_gen.runtime.selfcheck.decide import Gather, alone, choose_speedups
from vca_gen.runtime.selfcheck.speedups import SpeedupConfig, Speedups
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.runtime.settings.limits import MOST_BATCH
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.sampling.conditions import given_conditions
from vca_gen.sampling.denoiser import Denoiser, SamplingJob
from vca_gen.sampling.diffusers_style import (
    OutputType,
    PipelineOutput,
    as_output,
    one_of,
    starting_noise,
    step_callback,
)
from vca_gen.sampling.generator import ImageGenerator
from vca_gen.sampling.labels import Label, read_labels
from vca_gen.sampling.live_model import LiveModel, backbone_in, card_of, is_plain, tensors_of, unwrapped
from vca_gen.sampling.originals import Pictures, read_originals
from vca_gen.sampling.readme_samples import default_protocol, grid_for_readme
from vca_gen.sampling.request import Request, check_guide, resolve_sampling
from vca_gen.weights.card import FLOW_SAMPLING, GUESSABLE, IN_MEMORY, LoadedWeights, ModelCard, is_stale
from vca_gen.weights.exporters.export import export_weights
from vca_gen.weights.exporters.hub import upload
from vca_gen.weights.exporters.readme import write_readme
from vca_gen.weights.exporters.readme_scores import ShippedScores
from vca_gen.weights.loading import LoadConfig, load_weights, sampled_as_told
from vca_gen.weights.resizing import at_image_size

log = logging.getLogger(__name__)
GivenLabel = int | str | None | Mapping[Any, float]


class PipelineConfig(SpeedupConfig, LoadConfig):
    """The settings for loading a model to sample from: its weights, decoder, guide, precision and speed-ups."""

    can_resize: ClassVar[bool] = True

    image_size: ImageSize | None = None
    """The size to draw, such as 512 or 256x384. By default the one that the model was trained at."""
    vae: str | None = None
    """Another decoder: ema, mse, a hub id, a folder, or tiny (quick, but blurrier). By default the model's own."""
    guide: str | None = None
    """A smaller or less trained model, or the source of a fine-tune, which --cfg-scale then pushes away from."""
    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU."""
    vae_precision: Precision = "auto"
    """The VAE's number format. auto is tf32."""


def _load_decoder(loaded: LoadedWeights, config: PipelineConfig) -> Autoencoder:
    """The VAE that was asked for, or else the model's own, under the scaling of the model's latents."""
    card, channels = loaded.card, loaded.card.model.in_channels
    if not config.vae:
        require_plugins(card.plugins, "autoencoder")
    scaling: ScalingChoice = card.scaling
    names_no_vae = "vae" in loaded.guessed or card.vae == UNNAMED_VAE
    if not scaling and (names_no_vae or card.needs_latent_stats):
        scaling = "config"  # The weight file names no VAE, so the VAE's own config gives the whole scaling.
    found = load_autoencoder(config.vae or card.vae, channels, config.vae_precision, scaling)
    if card.scaling is None and card.latent_multiplier != 1 and found.scaling:
        scaling = found.scaling.times(card.latent_multiplier)
        return load_autoencoder(found.source, channels, config.vae_precision, scaling)
    return found


class Pipeline:
    """Draws pictures by class. Make one with `from_pretrained` or `from_model`. It takes the GPU if there is one."""

    @usual_torch_state()
    def __init__(self, loaded: LoadedWeights, config: PipelineConfig) -> None:
        self.card, self.source, self.kind = loaded.card, loaded.path, loaded.kind
        self.config = config
        self.model = loaded.build()
        self.origin, self._loaded = loaded.origin, dataclasses.replace(loaded, tensors={})
        # Only a VAE that the user names, or one of unknown stride behind a guessed size, can complete the card.
        has_unknown_stride = self.card.vae not in (PIXELS, UNNAMED_VAE) and not is_stable_diffusion(self.card.vae)
        if config.vae or ("image_size" in loaded.guessed and has_unknown_stride):
            self.card = self._loaded.card_under(self.autoencoder, chosen=bool(config.vae))
        self._live: Network | None = None  # Under `from_model`: the model whose weights each call copies.
        self._custom: LiveModel | None = None  # The user's whole model, where a copy would not compute the same.
        self.guide: Pipeline | None = None
        self._guide_label: int | None = None
        if config.guide:
            self._open_guide(config.guide)
        if not self.card.has_plain_objective and self.card.objective_has_parameters is not False:
            log.warning(
                "Only the model is sampled. Any head or other parameter of its objective, '%s', is left out.",
                self.card.objective,
            )
        self.to(default_device())
        if self.kind == "ema" and is_stale(self.card.ema_initial_share):
            share = self.card.ema_initial_share
            log.warning("The EMA is still %.0f%% the initial weights, so expect noise. Try --weights raw.", 100 * share)

    def _open_guide(self, path: str) -> None:
        shared = self.config.model_dump(include={"precision", "image_size", *SpeedupConfig.model_fields})
        self.guide = Pipeline.from_pretrained(path, **shared)
        self._guide_label = check_guide(self.card, self.guide.card)
        ours, theirs = self.model.tensors(), self.guide.model.tensors()
        if ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name].cpu()) for name in ours):
            raise UserError("--guide has the very weights of --ckpt, so it would not guide. Give a weaker model.")

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Opens trained weights.

        Args:
            path: A run folder, a checkpoint, an export, a hub id or another tool's file.
            **options: `weights`, `vae`, `precision`, `compile` and the other fields of `PipelineConfig`.
        """
        config = PipelineConfig.parse(options)
        return cls(load_weights(path, config), config)

    @classmethod
    def from_model(
        cls, model: torch.nn.Module, vae: str | None = None, class_names: Sequence[str] | None = None,
        flow: FlowConfig | None = None, **options: Any,
    ) -> Self:  # fmt: skip
        """Draws from a model in memory, with the weights that it has at each call. The model itself is never changed.

        Args:
            model: One from `create_model` or `load_model`, also under DDP or `torch.compile`. A subclass or a wrapper
                of one is called as `model(x, t, y)`. For a loaded one, the next three default to what its file said.
            vae: As `--vae`. By default `none` for one or three channels, and else `ema`.
            class_names: One for each class. By default classes go by index.
            flow: A SiT's path and prediction, where its objective had other than the default.
            **options: `precision`, `compile` and the other fields of `PipelineConfig`.
        """
        model = unwrapped(model)
        live = backbone_in(model)
        card = card_of(live, class_names)
        config = PipelineConfig.parse(options | {"vae": vae or card.vae})
        told = config.section(FlowConfig).with_layer(Origin.SOURCE, card.flow.model_dump()).part(FlowConfig)
        card = card.replace(flow=flow or FlowConfig.parse(told | card.flow.model_dump(include=set(FLOW_SAMPLING))))
        guessed = frozenset() if live.card and vae is None else GUESSABLE
        loaded = LoadedWeights(card, tensors_of(live), IN_MEMORY, "raw", guessed, recorded_origin="in memory")
        pipeline = cls(sampled_as_told(loaded, config), config).to(live.device)
        pipeline._live = live
        if not is_plain(model):
            pipeline._custom = LiveModel(model, live)
            config.warn_of_idle(SpeedupConfig.model_fields, "on a model of your own, which is called as it is")
        return pipeline

    def _follow_the_live_model(self) -> None:
        if self._live is not None:
            self.model.load_state_dict(self._live.state_dict(), strict=self._custom is None)
            self._denoisers.clear()  # A compiled one holds a copy of the weights.

    def exported_card(self) -> ModelCard:
        """The model card to export. A VAE that was asked for or will be copied is loaded, to check it. Scores that
        were taken of other weights or under other settings are left out."""
        card = self.card
        card.require_shareable_model()
        if self.config.vae or (Path(card.vae).is_absolute() and Path(card.vae).is_dir()):
            card = card.replace(vae=self.autoencoder.source, vae_decoder=self.autoencoder.decoder_fingerprint())
        if card.scores and card.scoring.get("drawing") != card.fingerprint_of_drawing(self.model.tensors()):
            card = card.replace(scores={"is_copying": card.scores.get("is_copying", 0)}, scoring={})
        return card

    def exported_weights(self) -> LoadedWeights:
        return dataclasses.replace(self._loaded, card=self.exported_card(), tensors=self.model.tensors())

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes an export, which `from_pretrained` and every verb can open.

        Args:
            folder: A folder of its own, or a file that ends in .safetensors.
        """
        out = user_path(folder)
        self._export(out, self._origin_at(str(out.resolve())))

    def _origin_at(self, place: str) -> str:
        """The origin for an export to that folder or repository. A model in memory has no history, so it is known by
        that place, its architecture and its classes. The loop that trains it can then save over its own export."""
        if self._live is None:
            return self.origin
        return digest_of([place, self.card.model.model_dump(mode="json"), self.class_names])[:16]

    def _export(self, out: Path, origin: str) -> None:
        self._follow_the_live_model()
        if self._custom and not self._custom.agrees_with(self.model):
            raise UserError("An export holds only the inner model, and yours gives other outputs. Save its state_dict.")
        weights = dataclasses.replace(self.exported_weights(), recorded_origin=origin)
        path = export_weights(out, weights)
        if path != out:
            with side_job("README"):
                scores = ShippedScores(weights, default_protocol(weights.card))
                grid = grid_for_readme(
                    dataclasses.replace(self._loaded, card=weights.card), self._drawn, self.device, scores.show_no_copy
                )
                write_readme(path.parent, weights, grid, scores.paragraphs())

    def _drawn(self, labels: Sequence[int]) -> torch.Tensor:
        return (255 * self(labels, seed=0, output_type="pt").images).round().byte()

    def push_to_hub(self, repo_id: str, private: bool = True) -> str:
        """Uploads an export to the Hugging Face hub, and returns its address.

        Args:
            repo_id: OWNER/NAME. It is made if it does not exist.
            private: Whether only you may see it.
        """
        origin = self._origin_at(repo_id)
        with tempfile.TemporaryDirectory() as folder:
            self._export(Path(folder), origin)
            return upload(Path(folder), repo_id, private, origin)

    def to(self, device: torch.device | str) -> Self:
        """Moves the model, and returns the pipeline.

        Args:
            device: Such as `cpu` or `cuda:1`. The VAE follows.
        """
        if isinstance(device, torch.dtype):
            raise UserError("The weights stay in fp32. Choose a format with from_pretrained(path, precision='bf16').")
        self.model.to(device)
        if self.guide:
            self.guide.to(device)
        self._speedups: dict[tuple[int, int], Speedups] = {}
        self._denoisers: dict[str, Denoiser] = {}
        self._resized: Self | None = None
        return self

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def class_names(self) -> list[str]:
        return self.card.class_names

    @functools.cached_property
    @usual_torch_state()
    def autoencoder(self) -> Autoencoder:
        """The VAE, which is loaded on first use."""
        found = _load_decoder(self._loaded, self.config)
        self._loaded.require_decoder(found, chosen=bool(self.config.vae))
        return found

    def resolve(self, asked: SamplerConfig, cfg_scales: Sequence[float], quick: bool = True) -> SamplerConfig:
        """The settings with nothing left to decide. Raises now what sampling at those scales would raise later.

        Without `quick`, a model that records no sampler gets the papers' 250 steps.
        """
        sampling = resolve_sampling(asked, self.card, cfg_scales, self.guide is not None, quick)
        if not takes_own_margin(sampling):
            self.card.flow.refuse_idle_margin(self.config, "sample_eps")
        return sampling

    def _denoiser(self, batch: int, image_calls: int, gather: Gather) -> Denoiser:
        """The denoiser for a job of that size. Jobs that get the same speed-ups share one, and so its compilation."""
        if self._custom:
            return Denoiser(cast(Backbone, self._custom), self.config.precision)
        if (batch, image_calls) not in self._speedups:
            precision = resolve_precision(self.config.precision, self.device)
            job = SamplingJob(model=self.card.model.replace(buckets=[]), precision=precision, batch=batch)
            calls_of_each_rank = image_calls // len(gather(None))
            selection = choose_speedups(job, self.config, self.device, calls_of_each_rank, gather)
            self._speedups[batch, image_calls] = selection.speedups
        speedups = self._speedups[batch, image_calls]
        key = speedups.model_dump_json()
        if key not in self._denoisers:
            self._denoisers[key] = Denoiser(self.model, self.config.precision, speedups)
        return self._denoisers[key]

    def generator(self, request: Request, gather: Gather = alone) -> ImageGenerator:
        """What draws the request's images.

        The request's size decides whether the self-check is worth its time. Ranks agree on that through `gather`.
        """
        autoencoder = self.autoencoder
        request.check(self.card.model.family)
        count, sampling = len(request.labels), request.sampling
        request = dataclasses.replace(request, batch_size=min(request.batch_size, count))
        is_guided = request.cfg_scale != 1
        # Classifier-free guidance puts each image through the model twice, in one batch.
        copies = 2 if is_guided and not (self.guide or self.card.fixed_guidance) else 1
        batch = copies * request.batch_size
        image_calls = copies * count * (sampling.traits.calls(sampling) or sampling.num_sampling_steps)
        guide = self.guide._denoiser(batch, image_calls, gather) if self.guide and is_guided else None
        return ImageGenerator(
            request, self.card, autoencoder, self._denoiser(batch, image_calls, gather), guide, self._guide_label
        )

    def at_size(self, height: int | None, width: int | None) -> Self:
        """This pipeline, or a copy that draws another size. A side that is left out stays as it is."""
        if height is None and width is None:
            return self
        usual = sides_of(self.card.image_size)
        sides = [own if asked is None else asked for asked, own in zip((height, width), usual, strict=True)]
        size = PipelineConfig.parse({"image_size": sides}).image_size
        if size is None or size == self.card.image_size:
            return self
        if self._custom:
            raise UserError(f"A model of your own is called as it is, so it draws only {self.card.image_size} px.")
        if self._resized is None or self._resized.card.image_size != size or self._live:
            self._resized = None  # Frees the last one's weights first.
            loaded = dataclasses.replace(self._loaded, card=self.card, tensors=self.model.tensors())
            loaded = sampled_as_told(at_image_size(loaded, size), self.config)
            resized = copy.copy(self)
            resized.card, resized.model = loaded.card, loaded.build().to(self.device)
            resized._live = None  # It has the live model's weights of this call.
            resized._speedups, resized._denoisers = {}, {}
            if self.guide:
                resized.guide = self.guide.at_size(height, width)
            self._resized = resized
        return self._resized

    @usual_torch_state()
    def __call__(
        self,
        class_labels: Iterable[GivenLabel] | GivenLabel,
        cfg_scale: float | None = None,
        seed: int | None = None,
        num_steps: int | None = None,
        sampler: str | None = None,
        batch_size: int = 32,
        latents: torch.Tensor | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        output_type: OutputType = "pil",
        *,
        height: int | None = None,
        width: int | None = None,
        condition_image: Pictures | None = None,
        condition: Mapping[str, Any] | None = None,
        image: Pictures | None = None,
        strength: float | None = None,
        mask_image: Pictures | None = None,
        callback_on_step_end: Callable[..., Any] | None = None,
        guidance_scale: float | None = None,
        num_inference_steps: int | None = None,
        **options: Any,
    ) -> PipelineOutput:
        """One image for each label.

        Args:
            class_labels: Names or indices. An int is an index, and is refused if it is also another class's name. None
                is no class, and a dict of weights, such as `{"cat": 0.5, "dog": 0.5}`, is a mixture.
            cfg_scale: The strength of guidance. 1 is none. By default the model's own, or else 4 if it can be guided.
            seed: Image i depends on this, on i and on its label. Without it or a `generator`, each call draws new
                pictures, from torch's global generator.
            num_steps: The number of solver steps. By default the model's own, or else 25.
            sampler: As `--sampler`. By default the model's own, or else `dpmpp`.
            batch_size: Images at a time.
            latents: The noise to start from, as (images, channels, height, width), in place of the seed's.
            generator: One for all images or one for each, in place of `seed`.
            output_type: `pil`; `np` or `pt` for floats in [0, 1], with channels last or first; or `latent`.
            height: The pictures' height in pixels. By default the model's own.
            width: Their width.
            condition_image: For a model trained with `--condition-images`: one picture, or one for each label.
            condition: Its other conditions, such as `{"age": 0.3}`. Each is one value, or a list with one a label.
            image: A picture to edit, or one for each label, as PIL images or paths.
            strength: The noise level that `image` is raised to, from 0 to 1. By default 0.6, or 1 with a mask.
            mask_image: A mask of the picture's size, or one for each label. White is redrawn, black is kept, and
                grey blends the two.
            callback_on_step_end: Called after each step of each batch as (pipeline, step, noise_level, tensors),
                where `tensors["latents"]` is the state. It may return such a dict to replace the state.
            guidance_scale: diffusers' word for `cfg_scale`.
            num_inference_steps: diffusers' word for `num_steps`.
            **options: The other fields of `SamplerConfig`, such as `guidance_interval`.
        """
        if output_type not in typing.get_args(OutputType):
            raise UserError(f"output_type cannot be {output_type!r}. Use {', '.join(typing.get_args(OutputType))}.")
        scale = one_of(cfg_scale=cfg_scale, guidance_scale=guidance_scale)
        asked = self._sampler_config(options | {"sampler": sampler}, num_steps, num_inference_steps)
        if seed is None:
            is_decided = generator is not None or latents is not None
            seed = 0 if is_decided else int(torch.randint(2**62, (), device="cpu"))
        self._follow_the_live_model()
        sized = self.at_size(height, width)
        request = sized.request(
            class_labels, asked, scale, seed, batch_size,
            condition_image=condition_image, condition=condition, image=image, mask_image=mask_image, strength=strength,
        )  # fmt: skip
        model = sized.card.model
        noise, generators = starting_noise(
            (len(request.labels), model.in_channels, *model.input_size), latents, generator
        )
        on_step = step_callback(self, callback_on_step_end) if callback_on_step_end else None
        request = dataclasses.replace(request, noise=noise, generators=generators, on_step=on_step)
        drawing = sized.generator(request)
        calls_before = drawing.denoiser.calls
        images = as_output(sized.batches(drawing, as_latents=output_type == "latent"), output_type)
        return PipelineOutput(images, list(request.labels), drawing.denoiser.calls - calls_before, self.class_names)

    def request(
        self, class_labels: object, asked: SamplerConfig, cfg_scale: object, seed: int, batch_size: int, *,
        condition_image: Pictures | None = None, condition: Mapping[str, Any] | None = None,
        image: Pictures | None = None, mask_image: Pictures | None = None, strength: float | None = None,
    ) -> Request:  # fmt: skip
        """What a call with these arguments would draw, checked against the model."""
        if cfg_scale is None:
            cfg_scale = self.card.default_guidance(has_guide=self.guide is not None)
        if not isinstance(cfg_scale, numbers.Real):
            raise UserError(f"cfg_scale takes one number, not {cfg_scale!r}.")
        labels, scale = self._labels(class_labels, batch_size), float(cfg_scale)
        sampling = self.resolve(asked, [scale])
        inputs = given_conditions(self.card, self.autoencoder, condition_image, condition, len(labels))
        originals = read_originals(self.card, self.autoencoder, image, mask_image, strength, len(labels))
        return Request(labels, sampling, scale, seed, batch_size, inputs=inputs, originals=originals)

    def _sampler_config(
        self, options: dict[str, Any], num_steps: int | None, num_inference_steps: int | None
    ) -> SamplerConfig:
        """A call's further keywords as settings, with the number of steps under any of its three names."""
        if unknown := options.keys() - SamplerConfig.model_fields.keys():
            known = [*inspect.signature(self.__call__).parameters, *SamplerConfig.model_fields]
            hint = suggestion(min(unknown), known)
            if "num_images_per_prompt" in unknown:
                hint = " Each label gives one image, so repeat the labels, as in ['cat'] * 4."
            raise UserError(f"Unknown argument '{min(unknown)}'.{hint}")
        steps = options.pop("num_sampling_steps", None)
        steps = one_of(num_steps=num_steps, num_inference_steps=num_inference_steps, num_sampling_steps=steps)
        if steps is not None:
            options["num_sampling_steps"] = steps
        return SamplerConfig.parse(options)

    def _labels(self, class_labels: object, batch_size: int) -> list[Label]:
        labels = read_labels(class_labels, self.card, self.guide.card if self.guide else None)
        if not labels or not 1 <= batch_size <= MOST_BATCH:
            raise UserError(f"Give at least one class label, and a batch size from 1 to {MOST_BATCH:,}.")
        return labels

    def batches(self, drawing: ImageGenerator, as_latents: bool = False) -> Iterator[torch.Tensor]:
        """Says how the images are drawn, and then gives them a batch at a time."""
        request, denoiser = drawing.request, drawing.denoiser
        weights = f"{self.card.model.title}, {self.kind} weights"
        log.info("%s, %s, %s. Backend: %s", weights, request.sampling.sampler, denoiser.precision, denoiser.backend)
        return drawing.in_batches(drawing.latents if as_latents else drawing.images, request.calls_a_batch())

    @usual_torch_state()
    def invert(
        self,
        image: Pictures,
        class_labels: Iterable[GivenLabel] | GivenLabel,
        num_steps: int = 50,
        batch_size: int = 32,
        *,
        condition_image: Pictures | None = None,
        condition: Mapping[str, Any] | None = None,
    ) -> torch.Tensor:
        """The noise that leads to each picture without guidance, to be passed as `latents` under another label.

        Args:
            image: A picture, or one for each label, as PIL images or paths.
            class_labels: What each picture shows now.
            num_steps: The number of solver steps, each of two network calls.
            batch_size: Images at a time.
            condition_image: For a model with conditions: as in the call that will draw from this noise.
            condition: Its other conditions, likewise.
        """
        self._follow_the_live_model()
        labels = self._labels(class_labels, batch_size)
        autoencoder = self.autoencoder
        originals = read_originals(self.card, autoencoder, image, None, 0, len(labels))
        family = self.card.model.family
        sampler = "ddim" if family == "DiT" else "heun"
        sampling = SamplerConfig.parse({"sampler": sampler, "num_sampling_steps": num_steps}).resolved(family, False)
        inputs = given_conditions(self.card, autoencoder, condition_image, condition, len(labels))
        drawing = self.generator(Request(labels, sampling, batch_size=batch_size, inputs=inputs, originals=originals))
        return torch.cat(list(drawing.in_batches(drawing.inverted, 2 * num_steps)))
