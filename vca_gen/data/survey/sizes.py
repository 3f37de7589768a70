"""The size and the colours of a set's pictures, from which a job is planned before the set is opened for the work."""

import functools
import logging
from collections import defaultdict
from contextlib import suppress
from typing import TypeVar, cast

import numpy as np

from vca_gen.data.buckets import USUAL_PATCH
from vca_gen.data.dataset import Dataset, ImageConfig
from vca_gen.data.images import BrokenImage, Header
from vca_gen.data.opening import DataConfig, open_cache
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.data.survey.examples import require_only_examples
from vca_gen.data.survey.losses import require_few_broken, require_nothing_lost
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.autoencoders.registry import latent_shape
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress, unlogged
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.settings.resolver import Origin

log = logging.getLogger(__name__)
_MOST_HEADERS, _MOST_PIXELS_TRIED_FOR_COLOUR = 10_000, 2 * 10**8
# So small a share of the pictures does not make an oblong set a square one.
_SHARE_OF_STRAYS = 0.02
# A set has a size if all but this share of its pictures do. About a tenth of ImageNet's are under 256 px.
_SHARE_OF_SMALLER = 0.2
USUAL_SIDE, SMALLEST_LATENT_SIDE = 256, 128
Config = TypeVar("Config", bound=ImageConfig)


class Survey:
    """What a set of images, or a latent cache, holds. Each fact is found when it is first asked for."""

    def __init__(self, found: ImageSource | Dataset) -> None:
        self.size, self.class_names = len(found), found.class_names
        self.source = found if isinstance(found, ImageSource) else None
        """The images, which the work then need not open again."""
        self.cache = None if isinstance(found, ImageSource) else found
        """The set itself, where it is a latent cache and so has its size and channels already."""

    @functools.cached_property
    def sampled_headers(self) -> dict[int, Header | None]:
        """Those of evenly spaced images, after that of the first of each class, by their indices. A broken image has
        None."""
        source = cast(ImageSource, self.source)
        firsts = np.unique(source.labels, return_index=True)[1][:_MOST_HEADERS].tolist()
        indices = dict.fromkeys([*firsts, *evenly_spaced(len(source), _MOST_HEADERS)])
        headers = {index: source.header(index) for index in progress(indices, desc="reading sizes")}
        if not any(headers.values()):
            raise UserError(f"No image of {source.root} can be read.")
        return headers

    @functools.cached_property
    def headers(self) -> dict[int, Header]:
        """Those of them that could be read."""
        return {index: header for index, header in self.sampled_headers.items() if header}

    @functools.cached_property
    def sides(self) -> tuple[int, int]:
        """The height and width of the largest crop that most of the pictures reach. It is oblong only if they are."""
        if self.source is None:
            return sides_of(cast(Dataset, self.cache).image_size)
        sides = np.array([header.sides(self.source.decoding.exif_rotate) for header in self.headers.values()])
        narrowest, widest = np.quantile(sides[:, 1] / sides[:, 0], [_SHARE_OF_STRAYS, 1 - _SHARE_OF_STRAYS])
        if widest > 1.05 * narrowest:
            sides = sides.min(1, keepdims=True).repeat(2, 1)
        height, width = np.quantile(sides, _SHARE_OF_SMALLER, axis=0, method="lower")
        return int(height), int(width)

    @functools.cached_property
    def class_sizes(self) -> list[int]:
        """The pictures of each class that has any. Empty where a cache would have to be read to tell."""
        labels = cast(Dataset, self.cache).by_shape[0].all_labels() if self.source is None else self.source.labels
        return [] if labels is None else np.unique(labels, return_counts=True)[1].tolist()

    @property
    def own_side(self) -> int:
        """The side of the square crop for a job that is asked for no size: the usual one, or the pictures' own."""
        return min(USUAL_SIDE, *self.sides)

    def require_one_size(self, largest: int) -> None:
        """Raises if a minority of far smaller pictures would hold the set under the `largest` side of a job, or if a
        whole class is far smaller than the rest."""
        if self.source is None:
            return
        self._require_no_class_enlarged(min(largest, *self.sides))
        if 2 * min(self.sides) > largest:
            return
        short_sides = {index: min(header.sides()) for index, header in self.headers.items()}
        usual, own = int(np.quantile(list(short_sides.values()), 0.5, method="lower")), min(self.sides)
        if usual >= 2 * own:
            smallest = self.source.files[min(short_sides, key=short_sides.__getitem__)]
            raise UserError(
                f"Most pictures of {self.source.root} have {usual} px or more, but a fifth, such as {smallest}, have "
                f"at most {own}. Leave those out with --exclude, or choose a size with --image-size."
            )

    def _require_no_class_enlarged(self, side: int) -> None:
        source, largest = cast(ImageSource, self.source), defaultdict[int, int](int)
        for index, header in self.headers.items():
            label = int(source.labels[index])
            largest[label] = max(largest[label], min(header.sides()))
        label = min(largest, key=largest.__getitem__)
        if 4 * largest[label] <= side:
            raise UserError(
                f"The pictures of the class '{self.class_names[label]}' in {source.root} have {largest[label]} px, and "
                f"would be blurred at the others' {side}. Leave it out with --exclude, or give an --image-size."
            )

    @functools.cached_property
    def is_grey(self) -> bool:
        """Whether no picture has colour. In a large set of grey files with colour channels, a sample is opened."""
        if self.source is None:
            return False
        candidates = [index for index, header in self.headers.items() if header.has_colour_channels]
        classes, pixels_tried = len(self.class_names), 0
        for index in (*candidates[:classes], *np.random.default_rng(0).permutation(candidates[classes:]).tolist()):
            with suppress(BrokenImage):  # Training reports it.
                pixels = np.asarray(self.source.open(index, least_side=64))
                if np.ptp(pixels, axis=2).max() > 2:  # Rounding in a colour profile or a codec leaves less.
                    return False
                pixels_tried += pixels.size // 3
            if pixels_tried > _MOST_PIXELS_TRIED_FOR_COLOUR:
                break
        return True


def survey(config: ImageConfig, is_new_work: bool = True) -> Survey:
    """Opens the set. For new work, it raises for a part that is no example, or that would be lost."""
    with unlogged():  # Opening the cache for the work says all of that.
        if (cache := open_cache(config.section(DataConfig))) is not None:
            return Survey(cache)
    source = open_images(config.data_path, config, labels=config.labels)
    found = Survey(source)
    if is_new_work and not source.is_imagenet:
        if len(source.mixed_splits) > 1:
            splits = ", ".join(source.mixed_splits)
            raise UserError(
                f"The table of {source.root} has the splits {splits}. Give one with --split, or --split all."
            )
        require_only_examples(source, config.labels)
        require_nothing_lost(source, found.headers)
        require_few_broken(source, found.sampled_headers)
    return found


def in_whole_patches(side: float, patch_pixels: int, where: object) -> int:
    """The side, cut down to a whole number of patches."""
    if side < patch_pixels:
        raise UserError(
            f"The pictures of {where} have {side:.0f} px, and one patch of this model and VAE covers {patch_pixels}. "
            f"Choose a smaller patch or --vae none, or enlarge them with --image-size {patch_pixels} or more."
        )
    return int(side) // patch_pixels * patch_pixels


def at_own_size(config: Config, found: Survey, patch_size: int | None = None) -> Config:
    """The settings at the pictures' own size, unless one was asked for. Small pictures then go without a VAE, unless
    one was asked for. Where the model is not yet known, latents suit the usual patch."""
    if not config.is_open("image_size") or found.cache is not None:
        return config
    found.require_one_size(USUAL_SIDE)
    side = found.own_side
    if side < SMALLEST_LATENT_SIDE:
        config = config.with_layer(Origin.AUTOMATIC, {"vae": PIXELS})
    if side < USUAL_SIDE:
        stride = latent_shape(config.vae, config.channels)[1]
        patch_size = patch_size or (USUAL_PATCH if stride > 1 else 1)
        side = in_whole_patches(side, patch_size * stride, config.data_path)
        log.info("The pictures are under %d px, so they are read at %d. --image-size sets another.", USUAL_SIDE, side)
    return config.with_layer(Origin.AUTOMATIC, {"image_size": side})
