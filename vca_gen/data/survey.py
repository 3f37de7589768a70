"""A first look at a set, from which its size is chosen and a run is planned before the set is opened for the work."""

import logging
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from vca_gen.data.buckets import USUAL_PATCH
from vca_gen.data.dataset import Dataset, ImageConfig
from vca_gen.data.images import BrokenImage
from vca_gen.data.opening import DataConfig, open_cache
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.autoencoders.registry import latent_shape
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress, unlogged
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.settings.resolver import Origin

log = logging.getLogger(__name__)
_MOST_HEADERS, _PICTURES_TRIED_FOR_COLOUR = 10_000, 128
# So small a share of the pictures, such as a stray thumbnail, does not decide the size for all.
_SHARE_OF_STRAYS = 0.01
# A set has a size if all but this share of its pictures do. About a tenth of ImageNet's are under 256 px.
_SHARE_OF_SMALLER = 0.2
USUAL_SIDE, SMALLEST_LATENT_SIDE = 256, 128
Config = TypeVar("Config", bound=ImageConfig)


class Survey(NamedTuple):
    """What a set holds."""

    size: int
    class_names: list[str]
    sides: tuple[int, int]
    """The height and width of the largest crop that enlarges no picture. It is oblong only if all are, alike."""
    common_side: int
    """The short side that most of the pictures reach."""
    is_grey: bool = False
    cache: Dataset | None = None
    """The set itself, where it is a latent cache and so has its size and channels already."""


def _is_grey(source: ImageSource) -> bool:
    for index in evenly_spaced(len(source), _PICTURES_TRIED_FOR_COLOUR):
        with suppress(BrokenImage):  # Training reports it.
            pixels = np.asarray(source.open(index))
            if (pixels != pixels[..., :1]).any():
                return False
    return True


def _sizes(source: ImageSource) -> tuple[tuple[int, int], int]:
    """The `sides` and the `common_side` of a survey."""
    indices = progress(evenly_spaced(len(source), _MOST_HEADERS), desc="reading sizes")
    sides = np.array([each for each in map(source.sides, indices) if each])
    if not len(sides):
        raise UserError(f"No image of {source.root} can be read.")
    common_side = int(np.quantile(sides.min(1), _SHARE_OF_SMALLER, method="lower"))
    ratios = sides[:, 1] / sides[:, 0]
    if ratios.max() > 1.05 * ratios.min():
        sides = sides.min(1, keepdims=True).repeat(2, 1)
    height, width = np.quantile(sides, _SHARE_OF_STRAYS, axis=0, method="lower")
    return (int(height), int(width)), common_side


def survey(config: DataConfig) -> Survey:
    with unlogged():  # Opening the set for training says all of that.
        if (cache := open_cache(config)) is not None:
            sides = sides_of(cache.image_size)
            return Survey(len(cache), cache.class_names, sides, min(sides), cache=cache)
        source = open_images(config.data_path, config, labels=config.labels)
    return Survey(len(source), source.class_names, *_sizes(source), _is_grey(source))


def own_side(source: ImageSource) -> int:
    """The side of the square crop for a job that is asked for no size: the usual one, unless that enlarges the set."""
    sides, common_side = _sizes(source)
    return USUAL_SIDE if common_side >= USUAL_SIDE else min(sides)


def in_whole_patches(side: float, patch_pixels: int, where: object) -> int:
    """The side, cut down to a whole number of patches."""
    if side < patch_pixels:
        raise UserError(
            f"The pictures of {where} have {side:.0f} px, and one patch of this model and VAE covers {patch_pixels}. "
            f"Choose a smaller patch or --vae none, or enlarge them with --image-size {patch_pixels} or more."
        )
    return int(side) // patch_pixels * patch_pixels


def at_own_size(config: Config, patch_size: int | None = None) -> Config:
    """The settings at a size that does not enlarge the pictures, unless one was asked for. Small pictures then go
    without a VAE, unless one was asked for. Where the model is not yet known, latents suit the usual patch."""
    with unlogged():
        if not config.is_open("image_size") or open_cache(config.section(DataConfig)) is not None:
            return config
        side = own_side(open_images(config.data_path, config, labels=config.labels))
    if side < SMALLEST_LATENT_SIDE:
        config = config.with_layer(Origin.AUTOMATIC, {"vae": PIXELS})
    if side < USUAL_SIDE:
        stride = latent_shape(config.vae, config.channels)[1]
        patch_size = patch_size or (USUAL_PATCH if stride > 1 else 1)
        side = in_whole_patches(side, patch_size * stride, config.data_path)
        log.info("The pictures are under %d px, so they are read at %d. --image-size sets another.", USUAL_SIDE, side)
    return config.with_layer(Origin.AUTOMATIC, {"image_size": side})
