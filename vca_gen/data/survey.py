"""A first look at a set, from which a run can be planned before it is opened for training."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from vca_gen.data.dataset import Dataset
from vca_gen.data.images import BrokenImage
from vca_gen.data.opening import DataConfig, open_cache
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress, unlogged
from vca_gen.runtime.settings.image_size import sides_of

_MOST_HEADERS, _PICTURES_TRIED_FOR_COLOUR = 10_000, 128
# So small a share of the pictures, such as a stray thumbnail, does not decide the size for all.
_SHARE_OF_STRAYS = 0.01


class Survey(NamedTuple):
    """What a set holds."""

    size: int
    class_names: list[str]
    sides: tuple[int, int]
    """The height and width of the largest crop that enlarges no picture. It is oblong only if all are, alike."""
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


def _largest_crop(source: ImageSource) -> tuple[int, int]:
    indices = progress(evenly_spaced(len(source), _MOST_HEADERS), desc="reading sizes")
    sides = np.array([each for each in map(source.sides, indices) if each])
    if not len(sides):
        raise UserError(f"No image of {source.root} can be read.")
    ratios = sides[:, 1] / sides[:, 0]
    if ratios.max() > 1.05 * ratios.min():
        sides = sides.min(1, keepdims=True).repeat(2, 1)
    height, width = np.quantile(sides, _SHARE_OF_STRAYS, axis=0, method="lower")
    return int(height), int(width)


def survey(config: DataConfig) -> Survey:
    with unlogged():  # Opening the set for training says all of that.
        if (cache := open_cache(config)) is not None:
            return Survey(len(cache), cache.class_names, sides_of(cache.image_size), cache=cache)
        source = open_images(config.data_path, config, labels=config.labels)
    return Survey(len(source), source.class_names, _largest_crop(source), _is_grey(source))
