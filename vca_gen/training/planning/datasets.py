"""Opens a run's training data and its held-out data."""

from typing import Self

from pydantic import Field, model_validator

from vca_gen.data.buckets import USUAL_PATCH
from vca_gen.data.conditions import IMAGE, settings_for
from vca_gen.data.dataset import Dataset, split
from vca_gen.data.opening import DataConfig, is_cache, open_examples, own_caches, rescale
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.config import meanings
from vca_gen.runtime.errors import UserError, second_set_flags
from vca_gen.runtime.settings.base import UserPath
from vca_gen.runtime.settings.limits import SampleCount


class RunDataConfig(DataConfig):
    """The settings of a run's training data and its held-out data."""

    data_path: UserPath | None = None  # type: ignore[assignment]
    """Your images, as class folders, or as zip, tar or parquet files, or a latent cache."""
    source_samples: SampleCount | None = None
    """With --init-from and no --data-path: train on this many of the source's own samples, or fewer in a short run."""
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

    @model_validator(mode="after")
    def _one_held_out_set(self) -> Self:
        if self.val_path and self.val_share:
            raise ValueError("Give --val-path or --val-share, not both")
        return self


def open_data(
    config: RunDataConfig, scaling: ScalingChoice = "config", patch_size: int = USUAL_PATCH
) -> tuple[Dataset, Dataset | None]:
    """Returns the training set and the held-out set, which is None if the run has none."""
    examples = open_examples(config, scaling=scaling, patch_size=patch_size)
    if config.val_share:
        return split(examples, config.val_share)
    return examples, open_held_out(config, examples, patch_size)


def open_held_out(config: RunDataConfig, examples: Dataset, patch_size: int = USUAL_PATCH) -> Dataset | None:
    """--val-path, read as the training data is, which may be a cache."""
    if config.val_path is None:
        return None
    if IMAGE in examples.inputs and not (config.val_condition_images or is_cache(config.val_path)):
        raise UserError("The held-out images need their own pairs. Give --val-condition-images, or use --val-share.")
    like_training = settings_for(examples.inputs, config.val_condition_images) | {
        "data_path": config.val_path,
        "labels": config.val_labels,
        "split": config.val_split,
        "vae": examples.vae,
        "image_size": examples.budget or examples.image_size,
        "buckets": bool(examples.budget),
        "num_classes": None,
        "normalise_latents": False,
    }
    if examples.vae == PIXELS:
        like_training["channels"] = examples.shape[0]
    reading = config.replace(**like_training)
    shared = reading.model_fields_set - {"labels", "split"}  # They may suit the training data alone.
    reading = reading.with_presets(**{name: getattr(reading, name) for name in shared})
    with second_set_flags({"--split": "--val-split", "--labels": "--val-labels"}):
        held_out = open_examples(reading, examples.autoencoder, examples.scaling, patch_size)
    if meanings(held_out.inputs) != meanings(examples.inputs):
        raise UserError("--val-path and --data-path must have the same conditions.")
    if own_caches(held_out) and examples.scaling and examples.scaling != held_out.scaling:
        rescale(held_out, examples.scaling)
    if held_out.autoencoder:
        same = held_out.autoencoder.has_encoder(examples.encoder)
    else:
        other_encoder = held_out.encoder and examples.encoder and held_out.encoder != examples.encoder
        same = not other_encoder and held_out.scaling == examples.scaling
    if not same:
        raise UserError(
            f"--val-path and --data-path come from different weights or scalings of the VAE '{examples.vae}'."
        )
    return held_out
