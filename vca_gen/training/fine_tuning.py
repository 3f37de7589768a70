"""What a run takes over from the model that --init-from names."""

import dataclasses
import logging
from typing import Any, TypeVar

import numpy as np

from vca_gen.data.opening import is_cache
from vca_gen.diffusion.families import has_flow
from vca_gen.models.autoencoders.base import Scaling
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS, vae_source
from vca_gen.models.autoencoders.registry import latent_shape
from vca_gen.models.config import BlockOptions, ModelConfig
from vca_gen.runtime.config_files import merge_options
from vca_gen.runtime.fingerprints import differences
from vca_gen.runtime.image_size import size_of
from vca_gen.training.config import RunConfig
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.loading import load_weights
from vca_gen.weights.resizing import shift_factor

log = logging.getLogger(__name__)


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
    model, given = source.model, config.model_fields_set
    inherited: dict[str, Any] = {"model": model.name, "attention": model.attention, "backbone": model.backbone}
    if not is_cache(config.data_path):  # A latent cache records these itself.
        inherited |= {"vae": source.vae, "image_size": source.image_size}
        if source.vae == PIXELS:
            inherited["channels"] = model.in_channels
        if source.bucket_budget and (config.buckets or "buckets" not in given):
            inherited |= {"buckets": True, "image_size": source.bucket_budget}
    if has_flow(model.family) and ("model" not in given or has_flow(config.model)):
        inherited |= source.flow.model_dump(exclude=set(source.sampling))  # A shift may be for sampling alone.
    changes = {name: value for name, value in inherited.items() if name not in given}
    if "attention" not in given or config.attention == model.attention:
        changes["attention_options"] = merge_options(model.attention_options, config.attention_options)
    if model.flow_map and config.objective in (None, source.objective):
        changes["objective"] = source.objective
        changes["objective_options"] = source.objective_options | config.objective_options
    return config.replace(**changes)


def _scale_alike(first: Scaling, second: Scaling) -> bool:
    return len(first.scale) == len(second.scale) and np.allclose(first, second, rtol=1e-3, atol=1e-4)


def warn_of_other_meaning(start: LoadedWeights, card: ModelCard) -> None:
    """Warns of each change from the `init_from` model under which its weights still load, but no longer compute what
    they were trained to."""

    def meaning(each: ModelCard) -> dict[str, Any]:
        flow = each.flow.meaning() if has_flow(each.model.family) else {}
        return each.model.model_dump(include={"family", *BlockOptions.model_fields}) | flow

    before, now = meaning(start.card), meaning(card)
    changes = differences(before, {name: now[name] for name in before if name in now})
    changes += [
        f"the condition '{name}' is gone" for name in start.card.model.conditions.keys() - card.model.conditions
    ]
    learned = start.card.fixed_guidance or 1
    if learned not in (1, card.objective_options.get("cfg_scale", 1)):
        changes.append(f"the guidance of {learned:g} that it learned is no longer trained")
    if start.card.scaling and not (card.scaling and _scale_alike(start.card.scaling, card.scaling)):
        changes.append("the latents are scaled otherwise")
    if changes:
        log.warning("Against %s, %s. The model must first unlearn what it did there.", start.path, "; ".join(changes))


def grown(model: ModelConfig, source: ModelConfig, config: RunConfig) -> ModelConfig:
    """The model with the positions that it takes over from `source`, which may have had another size."""
    if config.resize == "stretch":
        return model.replace(stretched_from=source.stretch_at(model.grid))
    return model.replace(stretched_from=source.stretched_from if model.grid == source.grid else None)


def grown_time_shift(model: ModelConfig, source: ModelConfig, config: RunConfig) -> dict[str, float]:
    """The change to the settings that a flow needs at a new size, if any."""
    are_flows = has_flow(model.family) and has_flow(source.family)
    factor = shift_factor(source, model.input_size)
    if config.resize != "stretch" or not are_flows or factor == 1 or model.input_size in source.input_sizes:
        return {}
    log.info("At this size the time shift becomes %.3g. --time-shift sets another.", config.time_shift * factor)
    return {"time_shift": config.time_shift * factor}


def inherited_scaling(config: RunConfig, start: LoadedWeights | None) -> ScalingChoice:
    """The latent scaling to train with. A model that is fine-tuned with its own VAE keeps the one it was trained on."""
    if start is None:
        return "config"
    if "vae" in start.guessed:
        return start.card.scaling or "config"
    return start.card.scaling if vae_source(config.vae) == start.card.vae else "config"
