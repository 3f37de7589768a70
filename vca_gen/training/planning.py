"""Settles what a run is: its folder, its settings after --init-from or a checkpoint, and whether it may resume."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from vca_gen.attention.registry import options_by_mixer
from vca_gen.data.autoencoder import PIXELS, latent_shape, vae_source
from vca_gen.data.codec import Scaling
from vca_gen.data.dataset import Dataset
from vca_gen.data.kl_vae import ScalingChoice
from vca_gen.data.labelling import is_label_file
from vca_gen.data.latent_cache import LatentCache, is_cache
from vca_gen.data.opening import open_examples
from vca_gen.data.parts import split
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.objective import PLAIN_NAMES, has_flow, model_fields_of, objective_options
from vca_gen.models.config import BlockOptions, ModelConfig, model_changes, shape_of
from vca_gen.recipes.config import RecipeConfig
from vca_gen.runtime.config_files import merge_options, not_overruled
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import user_path
from vca_gen.runtime.registry import plugin_names
from vca_gen.runtime.settings import as_items, differences
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.identity import check_resume as check_resume
from vca_gen.training.identity import identity as identity
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.loading import load_weights

log = logging.getLogger(__name__)
Config = TypeVar("Config", bound=RunConfig)
_PATHS_OR_NAMES = ("init_from", "score_ref", "dinov2_model", "align_teacher", "labels", "val_labels")


def given_settings(config: TrainConfig) -> dict[str, Any]:
    """What the user chose, with paths that hold from any working directory. A checkpoint holds these, so they leave
    out the plugins: it must never import code by itself."""
    given = config.model_dump(mode="json", exclude_unset=True, include=RunConfig.model_fields.keys() - {"plugin"})
    paths = {name: str(value.resolve()) for name in given if isinstance(value := getattr(config, name), Path)}
    words = [name for name in ("labels", "val_labels") if not is_label_file(given.get(name))]
    maybe_paths = {name: user_path(given[name]) for name in _PATHS_OR_NAMES if given.get(name) and name not in words}
    paths |= {name: str(path.resolve()) for name, path in maybe_paths.items() if path.exists()}
    return given | paths | ({"vae": vae_source(config.vae)} if "vae" in given else {})


def continue_settings(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A resumed run keeps each setting that the new command leaves out."""
    merged = not_overruled(earlier, now) | now
    if earlier and now.get("init_from"):
        merged["init_from"] = earlier.get("init_from")
    return merged


def load_start(config: RunConfig) -> LoadedWeights | None:
    if config.init_from is None:
        return None
    start = load_weights(config.init_from, config.load_config())
    if "image_size" in start.guessed and "vae" in config.model_fields_set and not is_cache(config.data_path):
        size = start.card.model.input_size[0] * latent_shape(config.vae)[1]
        start = dataclasses.replace(start, card=start.card.replace(image_size=size))
    return start


def inherit(config: Config, source: ModelCard) -> Config:
    """Fills what the user left out from the model that is being fine-tuned."""
    model = source.model
    inherited: dict[str, Any] = {"model": model.name, "attention": model.attention, "vae": source.vae}
    inherited["backbone"] = model.backbone
    inherited |= {"image_size": source.image_size} | ({"channels": model.in_channels} if source.vae == PIXELS else {})
    if "attention" not in config.model_fields_set or config.attention == model.attention:
        config = config.replace(attention_options=merge_options(model.attention_options, config.attention_options))
    if ("model" not in config.model_fields_set or has_flow(config.model)) and has_flow(model.family):
        inherited |= source.flow.model_dump(exclude=set(source.sampling))  # A shift may be for sampling alone.
    if is_cache(config.data_path):  # A cache knows its own.
        inherited = {name: value for name, value in inherited.items() if name not in ("vae", "image_size", "channels")}
    return config.replace(**{name: value for name, value in inherited.items() if name not in config.model_fields_set})


def _scale_alike(first: Scaling, second: Scaling) -> bool:
    return len(first.scale) == len(second.scale) and np.allclose(first, second, rtol=1e-3, atol=1e-4)


def warn_of_other_meaning(start: LoadedWeights, card: ModelCard) -> None:
    """Names each change under which the weights still fit, but no longer compute what they were trained to."""

    def meaning(each: ModelCard) -> dict[str, Any]:
        flow = each.flow.model_dump(include={"path_type", "prediction"}) if has_flow(each.model.family) else {}
        return each.model.model_dump(include={"family", *BlockOptions.model_fields}) | flow

    before, now = meaning(start.card), meaning(card)
    changes = differences(before, {name: now[name] for name in before if name in now})
    if start.card.scaling and not (card.scaling and _scale_alike(start.card.scaling, card.scaling)):
        changes.append("the latents are scaled otherwise")
    if changes:
        log.warning("Against %s, %s. The model must first unlearn what it did there.", start.path, "; ".join(changes))


def plan_shape(config: TrainConfig, parent: ModelCard | None) -> dict[str, Any]:
    """All of the model that the data does not decide. `parent` is the model being resumed or fine-tuned."""
    from_data = {"input_size", "in_channels", "num_classes", "null_class"}
    shape = parent.model.model_dump(exclude=from_data) if parent else {}
    shape |= {} if parent and config.model == parent.model.name else shape_of(config.model)
    shape |= model_changes(config.model_options)
    options = options_by_mixer(as_items(config.attention), config.attention_options)
    own = shape.get("backbone_options", {}) if shape.get("backbone") == config.backbone else {}
    shape |= {"backbone": config.backbone, "backbone_options": own | config.backbone_options}
    shape |= model_fields_of(config.objective)
    shape["early_head"] = config.early_head or (None if shape["flow_map"] else shape.get("early_head"))
    return shape | {"attention": config.attention, "attention_options": options}


def encoder_of(examples: Dataset) -> str | None:
    """The fingerprint of the VAE that made the latents, where it is known."""
    found = str(examples.identity.get("vae"))
    return found if found.startswith("encoder ") else None


def _recipe_in_effect(config: RunConfig, model: ModelConfig) -> dict[str, Any]:
    names = {*config.changed(RecipeConfig), *({"optimizer"} & set(config.changed(RunConfig)))}
    recipe = config.model_dump(mode="json", include=names)
    if teacher := config.teacher_of(model):
        return recipe | {"align_teacher": teacher}
    return {name: value for name, value in recipe.items() if not name.startswith("align_")}


def plan_card(config: TrainConfig, shape: dict[str, Any], examples: Dataset) -> ModelCard:
    model = ModelConfig.parse(
        shape
        | {"input_size": examples.shape[1:], "in_channels": examples.shape[0], "num_classes": len(examples.class_names)}
    )
    described = {
        name: getattr(examples, name) for name in ("vae", "image_size", "class_names", "named_classes", "scaling")
    }
    flow = FlowConfig.parse(config.part(FlowConfig))
    described["vae_encoder"] = encoder_of(examples)
    objective = config.objective or PLAIN_NAMES[model.family]
    described |= {"objective": objective, "objective_options": objective_options(objective, config.objective_options)}
    described["recipe"] = _recipe_in_effect(config, model)
    parts = [*model.parts(), f"objective {objective}", f"optimizer {config.optimizer}", f"autoencoder {examples.vae}"]
    described["plugins"] = plugin_names(parts)
    return ModelCard(model=model, flow=flow, trained_unconditional=config.label_dropout > 0, **described)


def inherited_scaling(config: RunConfig, start: LoadedWeights | None) -> ScalingChoice:
    """A model that is fine-tuned on its own VAE keeps the scaling that it learned."""
    if start is None or "vae" in start.guessed:
        return (start and start.card.scaling) or "config"
    return start.card.scaling if vae_source(config.vae) == start.card.vae else "config"


def open_data(config: RunConfig, scaling: ScalingChoice = "config") -> tuple[Dataset, Dataset | None]:
    """What is trained on, and what is held out."""
    examples = open_examples(config, scaling=scaling)
    return split(examples, config.val_share) if config.val_share else (examples, open_held_out(config, examples))


def open_held_out(config: RunConfig, examples: Dataset) -> Dataset | None:
    if config.val_path is None:
        return None
    like_training: dict[str, Any] = {
        "data_path": config.val_path,
        "vae": examples.vae,
        "image_size": examples.image_size,
    }
    like_training |= {"channels": examples.shape[0]} if examples.vae == PIXELS else {}
    like_training |= {
        "num_classes": None,
        "labels": config.val_labels,
        "split": config.val_split,
        "normalise_latents": False,
    }
    try:
        held_out = open_examples(config.replace(**like_training), examples.autoencoder, examples.scaling)
    except UserError as error:
        raise UserError(re.sub(r"--(split|labels)\b(?! \(or)", r"--val-\1", str(error))) from None
    if isinstance(held_out, LatentCache) and examples.scaling and examples.scaling != held_out.scaling:
        held_out.rescale(examples.scaling)
    if held_out.autoencoder:
        same = held_out.autoencoder.has_encoder(encoder_of(examples))
    else:
        same = len({encoder_of(held_out), encoder_of(examples)} - {None}) < 2 and held_out.scaling == examples.scaling
    if not same:
        raise UserError(
            f"--val-path and --data-path come from different weights or scalings of the VAE '{examples.vae}'."
        )
    return held_out
