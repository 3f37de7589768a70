"""Opens a run's training data and its held-out data."""

import re
from typing import Any

from vca_gen.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.autoencoders.names import PIXELS
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.dataset import Dataset
from vca_gen.data.opening import open_examples
from vca_gen.data.parts import split
from vca_gen.runtime.errors import UserError
from vca_gen.training.config import RunConfig


def encoder_of(examples: Dataset) -> str | None:
    """The fingerprint of the VAE that made the latents, where it is known."""
    found = str(examples.identity.get("vae"))
    return found if found.startswith("encoder ") else None


def open_data(config: RunConfig, scaling: ScalingChoice = "config") -> tuple[Dataset, Dataset | None]:
    """Returns the training set and the held-out set, which is None if the run has none."""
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
