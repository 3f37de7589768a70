"""What a run takes over from the model that --init-from names."""

import dataclasses
import logging
import re
import shlex
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from vca_gen.data.dataset import Dataset
from vca_gen.data.description import DataDescription, HeldOutPictures
from vca_gen.data.labels.classes import is_imagenet, match_classes
from vca_gen.data.opening import is_cache, own_caches, rescale
from vca_gen.data.survey.sizes import Survey
from vca_gen.diffusion.families import has_flow
from vca_gen.diffusion.flow_map import FLOW_MAP
from vca_gen.models.autoencoders.base import Scaling
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS, is_stable_diffusion, vae_source
from vca_gen.models.autoencoders.registry import latent_shape
from vca_gen.models.config import BlockOptions, ModelConfig
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.settings.image_size import sides_of, size_of
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import differences
from vca_gen.training.config import RunConfig
from vca_gen.training.optimizers import OPTIMIZERS
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.importers.original import LABEL_TABLE
from vca_gen.weights.loading import load_weights, run_checkpoints
from vca_gen.weights.native import newest_whole, read_header
from vca_gen.weights.resizing import shift_factor
from vca_gen.weights.transfer import without_a_source

log = logging.getLogger(__name__)


Config = TypeVar("Config", bound=RunConfig)


def _has_own_latents(config: RunConfig) -> bool:
    """Whether the data is a latent cache, which records its own VAE and size."""
    return config.data_path is not None and is_cache(config.data_path)


def load_start(config: RunConfig) -> LoadedWeights | None:
    if config.init_from is None:
        return None
    start = load_weights(config.init_from, config.load_config())
    vae = config.with_layer(Origin.SOURCE, {"vae": start.card.vae}).vae
    if "image_size" in start.guessed and vae != start.card.vae and not _has_own_latents(config):
        size = size_of(*(side * latent_shape(vae)[1] for side in start.card.model.input_size))
        start = dataclasses.replace(start, card=start.card.replace(image_size=size))
    return start


def _inherited_recipe(config: RunConfig, source: ModelCard) -> dict[str, Any]:
    """The source's recipe and hyperparameters, less those that belong to its length or cannot hold for this run."""
    way = source.recipe | source.hyperparameters
    left_out = {"route_until", "align_until", "distil", "flip", "white_level"}  # The last two depend on the data.
    left_out.add("augment")  # No export holds the layer that tells the model of it, so it would show in the samples.
    if config.objective == FLOW_MAP:
        left_out |= {"route", "cosine_weight"}
    if not has_flow(config.model):
        left_out |= {"time_sampling", "cosine_weight"}
    if "lr" in way or "lr_by_width" in way:
        way.setdefault("optimizer", "adamw")  # The rate was chosen for it.
    if way.get("optimizer") not in OPTIMIZERS:
        left_out.add("optimizer")
    return {name: value for name, value in way.items() if name not in left_out}


def held_out_by_the_source(config: RunConfig) -> HeldOutPictures | None:
    """What --init-from held out, if it is a run and this one asks for no other share."""
    folder = user_path(config.init_from) if config.init_from else None
    if not (folder and folder.is_dir() and run_checkpoints(folder)):
        return None
    training = newest_whole(run_checkpoints(folder), read_header)["training"]
    if not training or not (config.is_open("val_share") or config.val_share == training["settings"].get("val_share")):
        return None
    return DataDescription.parse(training["data"]).held_out


def inherited_flip(source: ModelCard | None, class_names: list[str]) -> bool:
    """Whether to mirror, where nothing says: on ImageNet, and on the classes of a source that was mirrored."""
    before = source.hyperparameters.get("flip") if source else None
    if source and before is not None and source.class_names == class_names:
        return before
    return is_imagenet(class_names) and before is not False


def refuse_enlarging(config: RunConfig, found: Survey) -> None:
    """Raises if the source's size, which nobody asked for, would enlarge the pictures."""
    size = config.image_size
    if config.origin_of("image_size") == Origin.SOURCE and min(found.sides) < min(sides_of(size)):
        raise UserError(
            f"{config.init_from} was trained at {size} px, and many pictures of {config.data_path} have only "
            f"{min(found.sides)}. Pass --image-size {size} to enlarge them, or a size that they have, to train the "
            "model at that."
        )


def inherit(config: Config, source: ModelCard) -> Config:
    """The settings over those of the model that is being fine-tuned."""
    model = source.model
    inherited: dict[str, Any] = {"model": model.name, "attention": model.attention, "backbone": model.backbone}
    if not _has_own_latents(config):
        inherited |= {"vae": source.vae, "image_size": source.image_size, "buckets": bool(source.bucket_budget)}
        if source.vae == PIXELS:
            inherited["channels"] = model.in_channels
    config = config.with_layer(Origin.SOURCE, inherited)

    # These hold only where the run keeps what they belong to.
    way = _inherited_recipe(config, source)
    more: dict[str, Any] = {}
    if config.buckets and source.bucket_budget and "image_size" in inherited:
        more["image_size"] = source.bucket_budget
    if has_flow(model.family) and has_flow(config.model):
        more |= source.flow.model_dump()
    if config.attention == model.attention:
        more["attention_options"] = model.attention_options
    if model.flow_map and config.objective in (None, source.objective):
        more |= {"objective": source.objective, "objective_options": source.objective_options}
    config = config.with_layer(Origin.SOURCE, more | way)

    if taken := sorted(name for name in way if config.origin_of(name) == Origin.SOURCE):
        log.info("As in the source's training: %s.", ", ".join(f"{flag(name)} {way[name]}" for name in taken))
    return config


def with_a_short_warm_up(config: Config, source: ModelCard, steps: int) -> Config:
    """The source's warm-up suited its own length, so this run takes it for at most a tenth of its `steps`."""
    return config.with_layer(Origin.SOURCE, {"warmup_steps": min(source.hyperparameters["warmup_steps"], steps // 10)})


def _scale_alike(first: Scaling, second: Scaling) -> bool:
    return len(first.scale) == len(second.scale) and np.allclose(first, second, rtol=1e-3, atol=1e-4)


def require_same_inputs(start: LoadedWeights, config: RunConfig, examples: Dataset) -> None:
    """Raises where the run would, unasked, train the `init_from` model on other latents, or without its conditions."""
    card = start.card
    if (gone := card.model.conditions.keys() - examples.inputs.keys()) and not config.drop_conditions:
        raise UserError(
            f"{start.path} has the condition '{min(gone)}', and this data does not. Give it, as with "
            "--condition-images or --condition-columns, or pass --drop-conditions."
        )
    if card.needs_latent_stats and not examples.scaling:
        raise UserError(f"{start.path} lacks the statistics of its latents. Give them as --latent-stats.")
    if not _has_other_latents(start, examples):
        return
    if config.distil:
        raise UserError(f"{start.path} learned another VAE's latents, so it cannot teach these. Leave out --distil.")
    if config.origin_of("vae") < Origin.USERS_CONFIG:
        raise UserError(
            f"{examples.vae} is not the VAE of {start.path}, or no longer holds it. Say which to train with as --vae."
        )


def _has_other_latents(start: LoadedWeights, examples: Dataset) -> bool:
    """Whether the data is known to come from another encoder than the one that the model learned."""
    card = start.card
    if "vae" in start.guessed or is_stable_diffusion(card.vae, examples.vae):
        return False
    if examples.autoencoder:
        return not examples.autoencoder.has_encoder(card.vae_encoder)
    # A cache's fingerprint covers its scaling too, which `follow_scaling` has changed where the VAE is the same.
    is_rescaled = examples.vae == card.vae and bool(card.scaling or examples.scaling)
    return not is_rescaled and None not in (examples.encoder, card.vae_encoder) and examples.encoder != card.vae_encoder


def require_new_parts_trained(start: LoadedWeights, model: Backbone, card: ModelCard, config: RunConfig) -> None:
    """Raises if --trainable has frozen a part of `model` that the source does not fill, and that would stay blank."""
    fresh = without_a_source(start, model)
    known = match_classes(card.class_names, card.named_classes, start.card.class_names, start.card.named_classes)
    if len(card.class_names) > 1 and set(card.trained_classes()) - known.keys():
        fresh.add(LABEL_TABLE)
    frozen = [name for name, each in model.named_parameters() if name in fresh and not each.requires_grad]
    if blank := [name for name in frozen if not (config.fit_steps and ".attn." in name)]:
        patterns = dict.fromkeys(re.sub(r"(?<=^blocks\.)\d+", "*", name) for name in blank)
        raise UserError(
            "Some classes or layers are new in this model, and --trainable would leave them untrained. "
            f"Add these to it: {shlex.join(patterns)}"
        )


def follow_scaling(parent: ModelCard, datasets: Iterable[Dataset | None]) -> None:
    """Makes caches of the parent's VAE read as the latents that it was trained on."""
    for each in datasets:
        is_own_cache = each is not None and own_caches(each) and each.vae == parent.vae
        if each and is_own_cache and parent.scaling and parent.scaling != each.scaling:
            rescale(each, parent.scaling)


def warn_of_other_meaning(start: LoadedWeights, card: ModelCard, examples: Dataset) -> None:
    """Warns of each change from the `init_from` model under which its weights still load, but no longer compute what
    they were trained to."""

    def meaning(each: ModelCard) -> dict[str, Any]:
        flow = each.flow.meaning() if has_flow(each.model.family) else {}
        return each.model.model_dump(include={"family", *BlockOptions.model_fields}) | flow

    before, now = meaning(start.card), meaning(card)
    changes = differences(before, {name: now[name] for name in before if name in now})
    learned = start.card.fixed_guidance or 1
    if learned not in (1, card.objective_options.get("cfg_scale", 1)):
        changes.append(f"the guidance of {learned:g} that it learned is no longer trained")
    if _has_other_latents(start, examples):
        changes.append("the latents are another VAE's")
    elif start.card.scaling and not (card.scaling and _scale_alike(start.card.scaling, card.scaling)):
        changes.append("the latents are scaled otherwise")
    if changes:
        log.warning("Against %s, %s. The model must first unlearn what it did there.", start.path, "; ".join(changes))


def grown(model: ModelConfig, source: ModelConfig, config: RunConfig) -> ModelConfig:
    """The model with the positions that it takes over from `source`, which may have had another size."""
    if config.resize == "stretch":
        return model.replace(stretched_from=source.stretch_at(model.grid))
    return model.replace(stretched_from=source.stretched_from if model.grid == source.grid else None)


def with_grown_time_shift(config: Config, model: ModelConfig, source: ModelCard) -> Config:
    """The settings with the time shift that a flow needs at a new size, unless one was given.
    Larger noise does part of that job."""
    are_flows = has_flow(model.family) and has_flow(source.model.family)
    factor = shift_factor(source.model, model.input_size) * source.flow.noise_scale / config.noise_scale
    if config.resize != "stretch" or not are_flows or factor == 1 or model.input_size in source.model.input_sizes:
        return config
    shifted = config.with_layer(Origin.SOURCE, {"time_shift": source.flow.time_shift * factor})
    if shifted.time_shift != config.time_shift:
        log.info("At this size the time shift becomes %.3g. --time-shift sets another.", shifted.time_shift)
    return shifted


def inherited_scaling(config: RunConfig, start: LoadedWeights | None) -> ScalingChoice:
    """The latent scaling to train with. A model that is fine-tuned with its own VAE keeps the one it was trained on."""
    if start is None:
        return "config"
    if "vae" in start.guessed:
        return start.card.scaling or "config"
    return start.card.scaling if vae_source(config.vae) == start.card.vae else "config"
