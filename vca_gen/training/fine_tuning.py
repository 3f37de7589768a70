"""What a run takes over from the model that --init-from names."""

import dataclasses
import logging
from typing import Any, TypeVar

import numpy as np

from vca_gen.autoencoders.base import Scaling
from vca_gen.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.autoencoders.names import PIXELS, vae_source
from vca_gen.autoencoders.registry import latent_shape
from vca_gen.data.caches.latent_cache import is_cache
from vca_gen.diffusion.objective import has_flow
from vca_gen.models.config import BlockOptions
from vca_gen.runtime.config_files import merge_options
from vca_gen.runtime.image_size import size_of
from vca_gen.runtime.settings import differences
from vca_gen.training.config import RunConfig
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.loading import load_weights
from vca_gen.weights.resizing import shift_factor, stretched_from

log = logging.getLogger(__name__)


_RECORDED_BY_A_CACHE = ("vae", "image_size", "buckets", "channels")
Config = TypeVar("Config", bound=RunConfig)


def load_start(config: RunConfig) -> LoadedWeights | None:
    if config.init_from is None:
        return None
    start = load_weights(config.init_from, config.load_config())
    if "image_size" in start.guessed and "vae" in config.model_fields_set and not is_cache(config.data_path):
        size = size_of(*(side * latent_shape(config.vae)[1] for side in start.card.model.input_size))
        start = dataclasses.replace(start, card=start.card.replace(image_size=size))
    return start


def inherit(config: Config, source: ModelCard) -> Config:
    """Fills what the user left out from the model that is being fine-tuned."""
    model = source.model
    inherited: dict[str, Any] = {"model": model.name, "attention": model.attention, "vae": source.vae}
    inherited["backbone"] = model.backbone
    inherited |= {"image_size": source.image_size} | ({"channels": model.in_channels} if source.vae == PIXELS else {})
    if source.bucket_budget and (config.buckets or "buckets" not in config.model_fields_set):
        inherited |= {"buckets": True, "image_size": source.bucket_budget}
    if "attention" not in config.model_fields_set or config.attention == model.attention:
        config = config.replace(attention_options=merge_options(model.attention_options, config.attention_options))
    if ("model" not in config.model_fields_set or has_flow(config.model)) and has_flow(model.family):
        inherited |= source.flow.model_dump(exclude=set(source.sampling))  # A shift may be for sampling alone.
    if model.flow_map and config.objective in (None, source.objective):
        options = source.objective_options | config.objective_options
        config = config.replace(objective=source.objective, objective_options=options)
    if is_cache(config.data_path):  # A latent cache records these itself.
        inherited = {name: value for name, value in inherited.items() if name not in _RECORDED_BY_A_CACHE}
    return config.replace(**{name: value for name, value in inherited.items() if name not in config.model_fields_set})


def at_new_size(
    config: Config, shape: dict[str, Any], source: ModelCard, input_size: tuple[int, ...], shifts_time: bool
) -> tuple[Config, dict[str, Any]]:
    """The settings and the model's shape, once the data has shown that the model's input will be `input_size`."""
    grid = input_size[0] // shape["patch_size"], input_size[1] // shape["patch_size"]
    if config.resize == "extend":
        return config, shape | {"stretched_from": source.model.stretched_from if grid == source.model.grid else None}
    same_budget = source.bucket_budget is not None and input_size in source.model.buckets
    factor = 1 if same_budget else shift_factor(source.model, input_size)
    if shifts_time and factor != 1 and has_flow(shape["family"]) and has_flow(source.model.family):
        config = config.replace(time_shift=config.time_shift * factor)
        log.info("At this size the time shift becomes %.3g. --time-shift sets another.", config.time_shift)
    return config, shape | {"stretched_from": stretched_from(source.model, grid)}


def _scale_alike(first: Scaling, second: Scaling) -> bool:
    return len(first.scale) == len(second.scale) and np.allclose(first, second, rtol=1e-3, atol=1e-4)


def warn_of_other_meaning(start: LoadedWeights, card: ModelCard) -> None:
    """Warns of each change from the `init_from` model under which its weights still load, but no longer compute what
    they were trained to."""

    def meaning(each: ModelCard) -> dict[str, Any]:
        flow = (
            each.flow.model_dump(include={"path_type", "prediction", "noise_scale"})
            if has_flow(each.model.family)
            else {}
        )
        return each.model.model_dump(include={"family", *BlockOptions.model_fields}) | flow

    before, now = meaning(start.card), meaning(card)
    changes = differences(before, {name: now[name] for name in before if name in now})
    changes += [
        f"the condition '{name}' is gone" for name in start.card.model.conditions.keys() - card.model.conditions
    ]
    learned = start.card.sampling.get("cfg_scale", 1) if start.card.model.flow_map else 1
    if learned not in (1, card.objective_options.get("cfg_scale", 1)):
        changes.append(f"the guidance of {learned:g} that it learned is no longer trained")
    if start.card.scaling and not (card.scaling and _scale_alike(start.card.scaling, card.scaling)):
        changes.append("the latents are scaled otherwise")
    if changes:
        log.warning("Against %s, %s. The model must first unlearn what it did there.", start.path, "; ".join(changes))


def inherited_scaling(config: RunConfig, start: LoadedWeights | None) -> ScalingChoice:
    """The latent scaling to train with. A model that is fine-tuned with its own VAE keeps the one it was trained on."""
    if start is None or "vae" in start.guessed:
        return (start and start.card.scaling) or "config"
    return start.card.scaling if vae_source(config.vae) == start.card.vae else "config"
