"""Opens a run's training data and its held-out data."""

import logging
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from vca_gen.data.conditions import IMAGE, settings_for
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.description import DataDescription, HeldOutPictures
from vca_gen.data.held_out import at_random, by_class_and_group
from vca_gen.data.opening import DataConfig, is_cache, open_examples, own_caches, rescale
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.survey.sizes import survey
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.config import meanings
from vca_gen.runtime.devices import default_device
from vca_gen.runtime.errors import UserError, second_set_flags
from vca_gen.runtime.settings.base import UserPath
from vca_gen.runtime.settings.limits import SampleCount
from vca_gen.runtime.settings.resolver import Origin

log = logging.getLogger(__name__)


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
    """Hold out this share of each class, in place of --val-path. Near-duplicates stay together, under every seed."""

    @model_validator(mode="after")
    def _one_held_out_set(self) -> Self:
        if self.val_path and self.val_share:
            raise ValueError("Give --val-path or --val-share, not both")
        return self

    def has_another_set(self) -> bool:
        return self.val_path is not None


class RunData(NamedTuple):
    """A run's training set, its held-out set if it has one, and the description of the two."""

    examples: Dataset
    held_out: Dataset | None
    description: DataDescription


def _share_present(pictures: HeldOutPictures | None, whole: Dataset) -> float:
    digests = whole.picture_digests()
    return float(np.isin(pictures.digests, digests).mean()) if pictures and digests is not None else 0.0


def _split(
    config: RunDataConfig, whole: Dataset, share: float, by_class: bool, kept: HeldOutPictures | None
) -> tuple[Dataset, Dataset | None]:
    """The part to train on, and the held-out one. `kept` are the pictures that were held out before."""
    digests, is_held_out = whole.picture_digests(), np.zeros(len(whole), bool)
    if kept and digests is not None and (by_class or kept.first_content != whole.fingerprint[CONTENT]):
        is_held_out = np.isin(digests, kept.digests)
    if is_held_out.all() or not is_held_out.any():
        is_held_out = by_class_and_group(whole, share, default_device()) if by_class else at_random(len(whole), share)
    if not is_held_out.any():
        config.refuse_idle(["val_share"], "where no class has two different pictures")
        return whole, None
    return whole.subset(np.flatnonzero(~is_held_out)), whole.subset(np.flatnonzero(is_held_out))


def _without_training_pictures(held_out: Dataset, examples: Dataset) -> Dataset:
    """--val-path, less the files that are also trained on."""
    ours, theirs = held_out.picture_digests(), examples.picture_digests()
    if ours is None or theirs is None or not (is_shared := np.isin(ours, theirs)).any():
        return held_out
    if not is_shared.all():
        log.info("%s of the pictures of --val-path are also trained on, so they are left out of it.", is_shared.sum())
        return held_out.subset(np.flatnonzero(~is_shared))
    log.warning("Every picture of --val-path is also trained on, so its loss is not that of held-out pictures.")
    return held_out


def open_data(
    config: RunDataConfig,
    reading: dict[str, Any],
    earlier: DataDescription | None,
    of_the_source: HeldOutPictures | None,
    scaling: ScalingChoice,
    patch_size: int,
    images: ImageSource | None,
) -> RunData:
    """`reading` holds the settings to store, and `earlier` is the description in the checkpoint that is resumed. A new
    run holds out the pictures that its source did, if it has most of them, since the source has learned the others."""
    whole = open_examples(config, scaling=scaling, patch_size=patch_size, source=images)
    by_class = earlier is None or earlier.holds_out_by_class
    description = DataDescription.of(whole, reading).replace(holds_out_by_class=by_class)
    if not config.val_share:
        held_out = open_held_out(config, whole, patch_size, is_new=earlier is None)
        if held_out is not None and by_class:
            held_out = _without_training_pictures(held_out, whole)
        return RunData(whole, held_out, description)
    kept = earlier.held_out if earlier else None
    if of_the_source and _share_present(of_the_source, whole) > 0.5:
        kept = of_the_source
    if earlier and earlier.content not in (None, description.content) and not _share_present(kept, whole):
        log.warning("The earlier held-out pictures cannot be found, so the new ones include some that were trained on.")
    examples, held_out = _split(config, whole, config.val_share, by_class, kept)
    if held_out is not None and (digests := held_out.picture_digests()) is not None:
        first_content = kept.first_content if kept else whole.fingerprint[CONTENT]
        description = description.replace(
            held_out=HeldOutPictures(digests=digests.tolist(), first_content=first_content)
        )
    return RunData(examples, held_out, description)


def open_held_out(config: RunDataConfig, examples: Dataset, patch_size: int, is_new: bool) -> Dataset | None:
    """--val-path, read as the training data is, which may be a cache. A new run surveys it."""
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
    if config.val_path == config.data_path and config.val_path.suffix == ".npz" and not config.val_split:
        like_training["split"] = "val"  # Its default is the training one.
    own = {name: like_training.pop(name) for name in ("labels", "split")}
    # The other settings may suit the training data alone, so they are never refused for being idle here.
    shared = config.to_store(DataConfig.model_fields.keys() - own.keys()) | like_training
    reading = DataConfig.derived(shared).with_layer(Origin.TYPED, own)
    with second_set_flags({"--split": "--val-split", "--labels": "--val-labels"}):
        source = survey(reading).source if is_new else None
        held_out = open_examples(reading, examples.autoencoder, examples.scaling, patch_size, source)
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
