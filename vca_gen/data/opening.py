"""Opens whatever --data-path points at, and checks a cache against the user's settings."""

import logging
from pathlib import Path
from typing import Any, Literal

from vca_gen.data.buckets import USUAL_PATCH, Buckets, is_bucket_cache, open_bucket_cache, sorted_into_buckets
from vca_gen.data.caches.latent_cache import MANIFEST, LatentCache, measured_scaling, refuse_unfinished
from vca_gen.data.caches.lightning_cache import LightningCache, lightning_shards
from vca_gen.data.caches.npy_caches import FastDiTCache, RepaCache, fast_dit_features, repa_folder
from vca_gen.data.caches.shards import shard_path
from vca_gen.data.dataset import Dataset, ImageConfig, ImageDataset, Subset
from vca_gen.data.images import FULL_RANGE
from vca_gen.data.labels.decision import describe_classes
from vca_gen.data.sources.base import ImageSource
from vca_gen.models.autoencoders.base import Autoencoder, Scaling
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS, is_stable_diffusion, vae_source
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.settings.limits import ClassCount
from vca_gen.runtime.settings.resolver import Origin

log = logging.getLogger(__name__)


class DataConfig(ImageConfig):
    """The settings of the training data, which is images or a latent cache."""

    num_classes: ClassCount | None = None
    """Only other tools' caches use it. Elsewhere the classes come from the data."""
    normalise_latents: bool = False
    """Give each channel of a cache's latents a mean of 0 and a deviation of 1, as encode measured them."""
    cache_source: Literal["repa", "edm2"] | None = None
    """Who wrote a cache of .npy files with a dataset.json. The files cannot tell."""


def open_cache(config: DataConfig) -> Dataset | None:
    """--data-path as a latent cache, ours or another tool's. None if it is no cache."""
    path = config.data_path
    if is_bucket_cache(path):
        return open_bucket_cache(path)
    if is_cache(path):
        return LatentCache(path)
    refuse_unfinished(path)
    if lightning_shards(path):
        if config.is_open("vae"):
            raise UserError(f"{path} holds LightningDiT's latents, which do not name their VAE. Give it with --vae.")
        return LightningCache(path, load_autoencoder(config.vae), config.num_classes)
    if features := fast_dit_features(path):
        return FastDiTCache(features, config.num_classes)
    if (folder := repa_folder(path)) is None:
        return None
    if config.cache_source is None:
        raise UserError(
            f"{path} could be REPA's cache or EDM2's. They look alike but encode different pixel ranges. "
            "If REPA's tools wrote it, pass --cache-source repa."
        )
    if config.cache_source == "edm2":
        raise UserError("EDM2 encodes pixels in [0, 1], and DiT and SiT in [-1, 1]. Make a cache with vca-gen encode.")
    return RepaCache(folder, config.num_classes)


def whole_of(examples: Dataset) -> Dataset:
    """The images or the cache of which a dataset of one shape is all or a part."""
    while isinstance(examples, Subset):
        examples = examples.whole
    return examples


def own_caches(examples: Dataset) -> list[LatentCache]:
    """The caches that vca-gen encode wrote, of which the dataset is all or a part: one for each bucket, or none."""
    return [each for each in map(whole_of, examples.by_shape) if isinstance(each, LatentCache)]


def rescale(examples: Dataset, scaling: Scaling) -> None:
    """Makes a dataset of our own caches read as if it had been stored under this scaling."""
    for cache in own_caches(examples):
        cache.rescale(scaling)
    for each in (examples, *examples.by_shape):
        each.scaling = scaling


def _could_have_encoded(vae: str, cache: Dataset) -> bool:
    if vae == cache.vae:
        return True
    if PIXELS in (vae, cache.vae):
        return False
    # The two SD VAEs share an encoder, and the VAE behind another tool's cache may be stored anywhere.
    if is_stable_diffusion(vae, cache.vae) or not own_caches(cache):
        return True
    return load_autoencoder(vae).has_encoder(cache.fingerprint["vae"])


def _check_settings(cache: Dataset, config: DataConfig) -> None:
    """Raises for a setting that contradicts what the cache recorded."""
    config.check_stored(cache.inputs, config.data_path)
    recorded: dict[str, Any] = {"image_size": cache.budget or cache.image_size, "buckets": isinstance(cache, Buckets)}
    if config.exif_rotate is not None and "exif_rotate" in cache.fingerprint:
        recorded["exif_rotate"] = cache.fingerprint["exif_rotate"]
    if config.origin_of("colour_profiles") == Origin.TYPED and own_caches(cache):
        recorded["colour_profiles"] = cache.fingerprint.get("colour_profiles", False)
    if cache.vae == PIXELS:
        recorded["channels"] = cache.shape[0]
    for name, usual in {"split": None, "image_column": None, "white_level": FULL_RANGE}.items():
        if getattr(config, name) is not None:
            recorded[name] = cache.fingerprint.get(name, usual)
    config = config.with_layer(Origin.AUTOMATIC, recorded | {"vae": cache.vae})
    for name in recorded:
        if getattr(config, name) != recorded[name]:
            raise UserError(
                f"{config.data_path} was encoded with {name} {recorded[name]}, not {getattr(config, name)}. "
                f"Encode it again, or make {flag(name)} agree."
            )
    if config.vae != cache.vae:
        asked = vae_source(config.vae)
        if not _could_have_encoded(asked, cache):
            raise UserError(f"{config.data_path} was encoded with the VAE '{cache.vae}', and this run uses '{asked}'.")
        for each in (cache, *cache.by_shape):
            each.vae = asked


def open_examples(
    config: DataConfig,
    loaded: Autoencoder | None = None,
    scaling: ScalingChoice = "config",
    patch_size: int = USUAL_PATCH,
    source: ImageSource | None = None,
) -> Dataset:
    """Opens --data-path as a dataset.

    For images, `loaded` is a VAE to reuse, `scaling` is its latents' scaling, and `patch_size` is what must divide the
    sides of each bucket's latents. `source` is their container, where it is open already.
    """
    examples = None if source else open_cache(config)
    if examples is None:
        images = ImageDataset(config, loaded, scaling, source)
        images.expect_any_order()
        examples = Buckets(sorted_into_buckets(images, patch_size), config.image_size) if config.buckets else images
    else:
        _check_settings(examples, config)
        config.refuse_idle(["labels", "label_column"], "on a latent cache, which holds its own labels")
        config.refuse_idle(["exclude"], "on a latent cache, whose pictures vca-gen encode has chosen")
        log.info(describe_classes(len(examples), examples.class_names, config.data_path, "the cache's labels"))
    if not isinstance(examples, RepaCache):
        config.warn_of_idle(["cache_source"], f"on {config.data_path}")
    if examples.vae != PIXELS and config.channels not in (3, examples.shape[0]):
        config.refuse_idle(["channels"], "with a VAE")
    if config.normalise_latents:
        if not (caches := own_caches(examples)):
            raise UserError("--normalise-latents takes the statistics that vca-gen encode measures. Encode first.")
        rescale(examples, measured_scaling(caches))
    found = len(examples.class_names)
    if config.num_classes != found:
        config.refuse_overruled(["num_classes"], f"on {config.data_path}, which has {found}")
    return examples


def is_cache(folder: Path) -> bool:
    """Whether the folder is a latent cache. A manifest.json is not proof, since an image folder may have its own."""
    if not (folder / MANIFEST).is_file():
        return is_bucket_cache(folder)
    return shard_path(folder, 0).exists() or b'"shard_rows"' in (folder / MANIFEST).read_bytes()
