"""A run's model and its card, from the settings and the data."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vca_gen.data.dataset import Dataset
from vca_gen.diffusion.families import OBJECTIVES, PLAIN_NAMES
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.names import is_stable_diffusion
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.config import ConditionInput, ModelConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import plugin_names
from vca_gen.runtime.storage.files import user_path
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.loss import Loss, RecipeConfig
from vca_gen.weights.card import HYPERPARAMETERS, ModelCard


def _recipe_in_effect(config: RunConfig, model: ModelConfig) -> dict[str, Any]:
    names = {*RecipeConfig.model_fields, "optimizer"} & set(config.off_default(RunConfig))
    recipe = config.model_dump(mode="json", include=names)
    if teacher := config.teacher_of(model):
        return recipe | {"align_teacher": str(user_path(teacher).resolve()) if user_path(teacher).exists() else teacher}
    return {name: value for name, value in recipe.items() if not name.startswith("align_")}


def model_for(shape: dict[str, Any], examples: Dataset) -> ModelConfig:
    """The model for this data. A condition that it already has keeps the statistics that it was trained under."""
    conditions = dict(examples.inputs)
    for name, stored in shape.get("conditions", {}).items():
        if name in conditions:
            known = ConditionInput.parse(stored).in_order(conditions[name].names)
            if known.meaning() == conditions[name].meaning():
                conditions[name] = known
    from_data = {
        "input_size": examples.shape[1:],
        "in_channels": examples.shape[0],
        "num_classes": len(examples.class_names),
        "buckets": [each.shape[1:] for each in examples.by_shape] if examples.budget else [],
        "conditions": conditions,
    }
    return ModelConfig.parse(shape | from_data)


def _class_counts(examples: Dataset) -> dict[str, list[int]]:
    labels = {str(each.image_size): each.all_labels() for each in examples.by_shape}
    classes = len(examples.class_names)
    return {
        size: np.bincount(own, minlength=classes)[:classes].tolist() for size, own in labels.items() if own is not None
    }


def _decoder_of(examples: Dataset) -> str | None:
    if is_stable_diffusion(examples.vae):  # Its name settles it, so nothing would read the hash.
        return None
    if examples.autoencoder:
        return examples.autoencoder.decoder_fingerprint()
    with suppress(UserError):  # Training from a cache does not need its VAE.
        if Path(examples.vae).is_absolute():
            return load_autoencoder(examples.vae).decoder_fingerprint()
    return None


def card_for(
    config: TrainConfig, stored: Mapping[str, Any], model: ModelConfig, examples: Dataset, loss: Loss
) -> ModelCard:
    """`stored` holds the settings as a checkpoint stores them."""
    objective, sampling = config.objective or PLAIN_NAMES[model.family], loss.objective.sampling()
    try:  # Checked here, so that a mistake does not wait until training has ended.
        sampler = SamplerConfig.parse({name: value for name, value in sampling.items() if name != "cfg_scale"})
        sampler_parts = sampler.resolved(model.family, False).parts()
    except UserError as error:
        raise UserError(f"The sampling() of the objective {objective} is wrong: {error}") from None
    parts = [*model.parts(), f"objective {objective}", f"optimizer {config.optimizer}", f"autoencoder {examples.vae}"]
    parts += [*(f"condition {name}" for name in model.conditions), *sampler_parts]
    return ModelCard(
        model=model,
        flow=config.loss_plan().flow,
        vae=examples.vae,
        vae_encoder=examples.encoder,
        vae_decoder=_decoder_of(examples),
        scaling=examples.scaling,
        image_size=examples.image_size,
        bucket_budget=examples.budget,
        class_names=examples.class_names,
        named_classes=examples.named_classes,
        class_counts=_class_counts(examples),
        trained_unconditional=config.label_dropout > 0,
        trained_without_conditions=config.condition_dropout > 0,
        objective=objective,
        objective_options=OBJECTIVES[objective].with_defaults(config.objective_options),
        objective_has_parameters=bool(list(loss.objective.parameters())),
        recipe=_recipe_in_effect(config, model),
        hyperparameters={name: stored[name] for name in HYPERPARAMETERS if stored.get(name) is not None},
        sampling=sampling,
        plugins=plugin_names(parts),
    )
