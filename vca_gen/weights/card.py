"""The description that is stored with a model's weights, so that no model flag is ever typed twice."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

import torch
from torch import Tensor

from vca_gen.data.labels.classes import ClassIndex, is_imagenet
from vca_gen.data.likeness.pictures import Shapes
from vca_gen.diffusion.families import PLAIN_NAMES
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.autoencoders.base import Autoencoder, Scaling
from vca_gen.models.autoencoders.names import PIXELS, TINY_VAE, UNNAMED_VAE, is_stable_diffusion
from vca_gen.models.autoencoders.registry import require_same_latents
from vca_gen.models.building import empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import require_plugins
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.image_size import ImageSize, sides_of, size_of
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of
from vca_gen.runtime.storage.tensor_files import checksum_of

WeightsKind = Literal["ema", "raw"]
GUESSABLE = frozenset({"vae", "image_size"})
"""The fields of a card that have to be assumed where another tool's file does not state them."""
IN_MEMORY = Path("the model")
"""Stands for the file of a model that has none."""
USUAL_CFG_SCALE = 4.0
FLOW_SAMPLING = ("time_shift", "sample_eps")
"""The settings of a flow that sampling may change, since they do not alter what the model's output means."""
HYPERPARAMETERS = (
    "global_batch_size", "lr", "lr_by_width", "lr_schedule", "warmup_steps", "min_lr_ratio", "muon_lr_ratio", "betas",
    "weight_decay", "max_grad_norm", "ema_decay", "label_dropout", "condition_dropout", "flip", "white_level",
)  # fmt: skip
"""The settings of training that a card keeps beside its recipe, for a fine-tune to inherit."""
# An average with more of the initial weights than this draws noise, or the model that a fine-tune began from.
_MOST_INITIAL_SHARE = 0.01


def is_stale(initial_share: float) -> bool:
    """Whether an EMA with that share of the initial weights is worse than the raw weights."""
    return initial_share > _MOST_INITIAL_SHARE


def size_in_shape_of(size: ImageSize, input_size: Sequence[int]) -> ImageSize:
    """The size of a model's pictures. A bare number, which is all that some files record, is their height."""
    return size_of(size, size * input_size[1] // input_size[0]) if isinstance(size, int) else size


def _is_local(text: str) -> bool:
    """Whether the text is a path from a root or a home folder, or one of several parts that exists here. A word such as
    timm: or file:// may stand before it."""
    text = re.sub(r"^(file://|\w{2,}:(?!//))", "", text)
    return bool(re.match(r"[/\\~]|[A-Za-z]:[/\\]|\.\.[/\\]", text)) or ("/" in text and os.path.exists(text))


def without_local_paths(value: Any) -> Any:
    """The value with each local path in it, at any depth, cut down to its last name."""
    if isinstance(value, dict):
        return {key: without_local_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_local_paths, value))
    if isinstance(value, str | os.PathLike) and _is_local(os.fspath(value)):
        return PureWindowsPath(value).name  # It knows both kinds of slash.
    return value


def _without_their_folder(class_names: list[str]) -> list[str]:
    """Where the classes are named by the paths of folders, their names below the folder that they share. A name such
    as /m/01g317 has too few parts to be taken for one."""
    paths = [PureWindowsPath(name).parts for name in class_names]
    if not all(
        _is_local(name) and len(parts) > (2 if name[0] == "~" else 3)
        for name, parts in zip(class_names, paths, strict=True)
    ):
        return class_names
    shared = 0
    while all(len(parts) > shared + 1 and parts[shared] == paths[0][shared] for parts in paths):
        shared += 1
    return ["/".join(parts[shared:]) for parts in paths]


def described_card(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A card's fields with a digest in place of each long list, for a result or a table."""
    return {**fields} | {name: digest_of(fields.get(name))[:12] for name in ("class_names", "class_counts", "scaling")}


class ModelCard(Settings):
    """The description saved with a model's weights: its architecture, VAE, classes, training and sampling defaults."""

    model: ModelConfig
    flow: FlowConfig = FlowConfig()
    vae: str
    vae_encoder: str | None = None
    """The fingerprint of the encoder whose latents the model learned."""
    vae_decoder: str | None = None
    """The fingerprint of the VAE's decoder, whose files may be replaced."""
    scaling: Scaling | None = None
    """The latents' per-channel scaling, or None where it is the VAE's scalar factors."""
    image_size: ImageSize
    bucket_budget: ImageSize | None = None
    """Under --buckets: the --image-size that the shapes were chosen for. `image_size` is the commonest of those."""
    class_names: list[str]
    named_classes: bool = True
    """False where the class names are placeholders, so that only their order means anything."""
    class_counts: dict[str, list[int]] = {}
    """For each size of the training images, the number in each class. Empty where that is unknown."""
    step: int | None = None
    ema_initial_share: float = 0.0
    """How much of the EMA is still the weights that the run began with."""
    trained_unconditional: bool = True
    trained_without_conditions: bool = True
    """Whether its conditions were sometimes dropped, so that sampling may leave them out or guide by them."""
    objective: str | None = None
    """What it was trained under, by default its family's plain objective. Sampling needs only the family."""
    objective_options: dict[str, Any] = {}
    recipe: dict[str, Any] = {}
    """For the record: the recipes that it was trained under, where they differ from the defaults."""
    hyperparameters: dict[str, Any] = {}
    """Those of `HYPERPARAMETERS` that its run was given."""
    scores: dict[str, float] = {}
    """What its run measured of these very weights, under --keep-best."""
    scoring: dict[str, str] = {}
    """How `scores` were taken. A verdict's hold only while `fingerprint_of_drawing` gives what stands as `drawing`."""
    ema_width: float | None = None
    """The width of a post-hoc average."""
    objective_has_parameters: bool | None = None
    """Whether a plugin's objective trained parameters of its own, which sampling does not use. None if unknown."""
    sampling: dict[str, Any] = {}
    """The model's own defaults for `cfg_scale` and the fields of `SamplerConfig`, and a `time_shift` or
    `sample_eps` that is for sampling alone. `flow` always says how it was trained."""
    needs_latent_stats: bool = False
    """Whether its latents were normalised by channel, with statistics that its file did not hold."""
    latent_multiplier: float = 1.0
    """LightningDiT's factor on latents that were normalised by channel. `scaling` includes it."""
    license: str | None = None
    base_model: str | None = None
    """The published model that these weights began as."""
    base_license: str | None = None
    plugins: dict[str, str] = {}
    """For each part that came from a plugin, written as `kind name`, that plugin's file or module."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        require_plugins(values.get("plugins", {}), "attention", "backbone")
        return super().parse(values)

    def examples_by_class(self, size: ImageSize | None = None) -> list[int]:
        """The training images in each class, at that size if it was trained at it. All ones where that is unknown."""
        if str(size) in self.class_counts:
            return self.class_counts[str(size)]
        return [sum(each) for each in zip(*self.class_counts.values(), strict=True)] or [1] * len(self.class_names)

    def shapes(self, all_buckets: bool = True) -> Shapes:
        """The sizes that it draws: all of its buckets, if it has any, or only its present size."""
        stride = sides_of(self.image_size)[0] // self.model.input_size[0]
        buckets = tuple(size_of(height * stride, width * stride) for height, width in self.model.buckets)
        is_grey = self.vae == PIXELS and self.model.in_channels == 1
        if len(buckets) < 2 or self.image_size not in buckets:
            return Shapes((self.image_size,), is_grey=is_grey)
        drawn = tuple(dict.fromkeys((self.image_size, *buckets))) if all_buckets else (self.image_size,)
        return Shapes(drawn, buckets, is_grey)

    def trained_classes(self) -> list[int]:
        """The indices of the classes that had images."""
        return [index for index, count in enumerate(self.examples_by_class()) if count]

    def spread_classes(self, count: int) -> list[ClassIndex]:
        """`count` labels that are spread evenly over the classes that had images."""
        trained = self.trained_classes()
        return [ClassIndex(trained[index * len(trained) // count]) for index in range(count)]

    def fingerprint_of_drawing(self, tensors: Mapping[str, Tensor]) -> str:
        """A digest of all that decides the pictures which this model draws by default."""
        weights = checksum_of({name: each.cpu().contiguous() for name, each in tensors.items()})
        settings = self.model_dump(mode="json", include={"sampling", "flow", "image_size", "vae"})
        return digest_of([weights, settings])[:16]

    def described(self) -> dict[str, Any]:
        return described_card(self.model_dump(mode="json"))

    def without_paths(self) -> Self:
        """The card for a file that may be shared. Of a path that is only on record, only its last name is left."""
        records = self.model_dump(mode="json", exclude={"model", "vae", "class_names"})
        vae = UNNAMED_VAE if os.path.isabs(self.vae) else self.vae
        changed = {name: bare for name, each in records.items() if (bare := without_local_paths(each)) != each}
        return self.replace(vae=vae, class_names=_without_their_folder(self.class_names), **changed)

    def require_shareable_model(self) -> None:
        """Raises if the model itself depends on a path of this machine, which an export could neither hold nor drop."""
        model = self.model
        groups = {"attention": model.attention_options, "backbone": model.backbone_options, "sampling": self.sampling}
        groups |= {f"condition '{name}'": form.options for name, form in model.conditions.items()}
        for part, options in groups.items():
            for name, value in options.items():
                if without_local_paths(value) != value:
                    mend = f"as in --condition-options {name}=OWNER/MODEL" if "'" in part else "and train with that"
                    raise UserError(
                        f"The model's {part} has {name}={value}, which no other machine has, and an export holds no "
                        f"path of this one. Give a name that holds everywhere in its place, {mend}."
                    )

    @property
    def needs_describing(self) -> bool:
        """Whether a bare state_dict would draw other pictures, or under ImageNet's names. It is false for a model that
        the original scripts could run, since they refuse a key that they do not know."""
        if self.flow.prediction == "data" or self.flow.noise_scale != 1:
            return True
        has_usual_latents = (self.vae == PIXELS or is_stable_diffusion(self.vae)) and not self.scaling
        has_other_names = len(self.class_names) == 1000 and self.named_classes and not is_imagenet(self.class_names)
        is_as_assumed = self.flow.meaning() == FlowConfig().meaning() and has_usual_latents and not has_other_names
        return self.model.attention != "softmax" and not is_as_assumed

    @property
    def has_plain_objective(self) -> bool:
        return self.objective_name == PLAIN_NAMES[self.model.family]

    @property
    def fixed_guidance(self) -> float | None:
        """The guidance that a flow map has learned, and is always sampled with. None for any other model."""
        return self.default_guidance() if self.model.flow_map else None

    def default_guidance(self, usual: float = USUAL_CFG_SCALE, has_guide: bool = False) -> float:
        """The guidance to draw with where none is asked for: its own, or else `usual` if it can be guided at all."""
        can_be_guided = (self.has_null_class or has_guide) and not self.model.flow_map
        return self.sampling.get("cfg_scale", usual if can_be_guided else 1.0)

    @property
    def sampling_flow(self) -> FlowConfig:
        """The flow as its samplers take it."""
        own = {name: self.sampling[name] for name in FLOW_SAMPLING if name in self.sampling}
        return self.flow.replace(**own) if own else self.flow

    @property
    def has_null_class(self) -> bool:
        """Whether the model was trained to draw without a class, which guidance needs."""
        return self.model.null_class and self.trained_unconditional

    @property
    def objective_name(self) -> str:
        return self.objective or PLAIN_NAMES[self.model.family]


@dataclass(frozen=True)
class LoadedWeights:
    """A weight file's tensors and model card, from which `build` makes the model."""

    card: ModelCard
    tensors: dict[str, Tensor]
    path: Path
    kind: WeightsKind
    guessed: frozenset[str] = frozenset()
    """The fields of the card that neither the file nor the user stated."""
    recorded_origin: str | None = None

    @functools.cached_property
    def origin(self) -> str:
        """Tells this model from others, and is the same at every step of one run and in its exports. A file that is
        of no run is known by its content, since another model may be saved under its name."""
        if self.recorded_origin:
            return self.recorded_origin
        place = self.path.resolve()
        if place.parent.name == "checkpoints" and place.name.partition(".")[0].isdecimal():
            return digest_of([str(place.parent), self.card.model.description])[:16]
        return sha256_of(place)[:16]

    def with_card(self, **changes: Any) -> Self:
        """The same tensors, with these fields of the card changed."""
        return replace(self, card=self.card.replace(**changes))

    def card_under(self, autoencoder: Autoencoder, chosen: bool) -> ModelCard:
        """The card with the image size that this decoder gives. `chosen` says that the user named the decoder."""
        card = self.card
        if chosen and ("vae" in self.guessed or card.vae == UNNAMED_VAE):
            card = card.replace(vae=autoencoder.source, scaling=autoencoder.scaling)
        return card.replace(image_size=size_of(*(side * autoencoder.stride for side in card.model.input_size)))

    def require_decoder(self, autoencoder: Autoencoder, chosen: bool) -> None:
        """Raises unless the autoencoder can decode this model's latents. `chosen` says that the user named it."""
        card, channels = self.card_under(autoencoder, chosen), self.card.model.in_channels
        if (autoencoder.source == PIXELS) != (card.vae == PIXELS) or autoencoder.channels != channels:
            trained = "Pass its own with --vae" if "vae" in self.guessed else f"It was trained with --vae {card.vae}"
            raise UserError(f"--vae {autoencoder.source} cannot decode this model's {channels} channel(s). {trained}.")
        if card.needs_latent_stats and not autoencoder.scaling:
            raise UserError(
                f"{self.path} does not hold the statistics that its latents were normalised with, and nor does the "
                "VAE's config. Give its latents_stats.pt as --latent-stats."
            )
        if autoencoder.source == TINY_VAE and not (is_stable_diffusion(self.card.vae) or self.card.vae == TINY_VAE):
            raise UserError(f"--vae tiny decodes Stable Diffusion's latents, and this model has those of {card.vae}.")
        # Each fingerprint hashes half of the VAE, so neither is taken where the VAE's name settles it.
        is_known = autoencoder.is_approximate or is_stable_diffusion(autoencoder.source, self.card.vae)
        has_other_encoder = not (is_known or autoencoder.has_encoder(card.vae_encoder))
        has_other_decoder = not chosen and card.vae_decoder and card.vae_decoder != autoencoder.decoder_fingerprint()
        if not chosen and not is_stable_diffusion(autoencoder.source) and (has_other_encoder or has_other_decoder):
            raise UserError(
                f"{autoencoder.source} no longer holds the VAE that this model was trained with. Say where that one "
                "is with --vae, or give this folder there to decode with it as it is now."
            )
        if chosen and has_other_encoder:
            require_same_latents(autoencoder, self.card.vae, self.card.vae_encoder, self.card.scaling)
        is_usual_vae = not chosen and (autoencoder.source == PIXELS or is_stable_diffusion(autoencoder.source))
        only_size_is_known = self.guessed == {"vae"}
        if card.image_size != self.card.image_size and (is_usual_vae or only_size_is_known):
            raise UserError(
                f"{self.path} was trained at {self.card.image_size} px, and the VAE {autoencoder.source} decodes its "
                f"latents to {card.image_size} px. Pass its own with --vae. Drop --image-size if you gave a wrong one."
            )

    def check_fit(self) -> None:
        """Raises unless the tensors have the names and shapes of the card's model."""
        expected = {name: tuple(tensor.shape) for name, tensor in empty_model(self.card.model).tensors().items()}
        found = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        problems = [f"it lacks {name}" for name in expected if name not in found]
        problems += [f"it also has {name}" for name in found if name not in expected]
        for name, shape in expected.items():
            if name in found and found[name] != shape:
                problems.append(f"{name} is {found[name]}, not {shape}")
        if problems:
            more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise UserError(
                f"The tensors in {self.path} do not fit a {self.card.model.name}: {'; '.join(problems[:3])}{more}."
            )

    @usual_torch_state()
    def build(self) -> Backbone:
        """The model in eval mode, in fp32, on the CPU."""
        model = empty_model(self.card.model)
        tensors = {
            name: tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
            for name, tensor in self.tensors.items()
        }
        try:
            model.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            detail = " ".join(str(error).split()[6:])[:300]
            raise UserError(f"The tensors in {self.path} do not fit a {self.card.model.name}: {detail}") from None
        model.card = self.card
        return model.eval()
