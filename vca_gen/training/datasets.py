"""Opens a run's training data and its held-out data."""

import re
from pathlib import Path
from typing import Any

from vca_gen.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.autoencoders.names import PIXELS
from vca_gen.conditions.base import COLUMNS, IMAGE, meanings
from vca_gen.data.buckets import USUAL_PATCH, Buckets
from vca_gen.data.caches.latent_cache import is_cache
from vca_gen.data.dataset import Dataset
from vca_gen.data.opening import open_examples, own_caches, rescale
from vca_gen.data.parts import split
from vca_gen.runtime.errors import UserError
from vca_gen.training.config import RunConfig


def encoder_of(examples: Dataset) -> str | None:
    """The fingerprint of the VAE that made the latents, where it is known."""
    found = str(examples.identity.get("vae"))
    return found if found.startswith("encoder ") else None


def open_data(
    config: RunConfig, scaling: ScalingChoice = "config", patch_size: int = USUAL_PATCH
) -> tuple[Dataset, Dataset | None]:
    """Returns the training set and the held-out set, which is None if the run has none."""
    examples = open_examples(config, scaling=scaling, patch_size=patch_size)
    if config.val_share:
        return split(examples, config.val_share)
    return examples, open_held_out(config, examples, patch_size)


def _conditions_like(config: RunConfig, examples: Dataset) -> dict[str, Any]:
    """The settings that give the held-out data the conditions of the training data, which may be a cache."""
    forms = examples.conditions
    if IMAGE in forms and not (config.val_condition_images or is_cache(Path(str(config.val_path)))):
        raise UserError("The held-out images need their own pairs. Give --val-condition-images, or use --val-share.")
    return {
        "condition_images": config.val_condition_images,
        "condition_columns": forms[COLUMNS].names if COLUMNS in forms else [],
        "conditions": [name for name in forms if name not in (IMAGE, COLUMNS)],
        "condition_options": {key: value for form in forms.values() for key, value in form.options.items()},
    }


def open_held_out(config: RunConfig, examples: Dataset, patch_size: int = USUAL_PATCH) -> Dataset | None:
    if config.val_path is None:
        return None
    like_training: dict[str, Any] = {
        "data_path": config.val_path,
        "vae": examples.vae,
        "image_size": examples.budget if isinstance(examples, Buckets) else examples.image_size,
        "buckets": isinstance(examples, Buckets),
    } | _conditions_like(config, examples)
    like_training |= {"channels": examples.shape[0]} if examples.vae == PIXELS else {}
    like_training |= {
        "num_classes": None,
        "labels": config.val_labels,
        "split": config.val_split,
        "normalise_latents": False,
    }
    try:
        held_out = open_examples(config.replace(**like_training), examples.autoencoder, examples.scaling, patch_size)
    except UserError as error:
        raise UserError(re.sub(r"--(split|labels)\b(?! \(or)", r"--val-\1", str(error))) from None
    if meanings(held_out.conditions) != meanings(examples.conditions):
        raise UserError("--val-path and --data-path must have the same conditions.")
    if own_caches(held_out) and examples.scaling and examples.scaling != held_out.scaling:
        rescale(held_out, examples.scaling)
    if held_out.autoencoder:
        same = held_out.autoencoder.has_encoder(encoder_of(examples))
    else:
        same = len({encoder_of(held_out), encoder_of(examples)} - {None}) < 2 and held_out.scaling == examples.scaling
    if not same:
        raise UserError(
            f"--val-path and --data-path come from different weights or scalings of the VAE '{examples.vae}'."
        )
    return held_out
