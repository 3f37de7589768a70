"""--buckets: each image is cropped near its own aspect ratio, to one of a handful of shapes."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from vca_gen.data.dataset import CONTENT, Dataset, ImageDataset
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import digest_of
from vca_gen.runtime.image_size import ImageSize, sides_of, size_of

log = logging.getLogger(__name__)
_ASPECT_RATIOS = (1, 4 / 3, 16 / 9)
_LEAST_IMAGES, _LEAST_SHARE = 256, 0.05
USUAL_PATCH = 2


def bucket_sides(budget: ImageSize, multiple: int) -> list[tuple[int, int]]:
    """The buckets' heights and widths: a square, and oblongs near 4:3 and 16:9 both ways up.

    None has more pixels than `budget`, so none needs more memory. Each side is a multiple of `multiple`, and of the
    power of two next below an eighth of the square's side, which keeps the shapes the same for most models.
    """
    area = math.prod(sides_of(budget))
    unit = math.lcm(multiple, 2 ** max(0, math.isqrt(area).bit_length() - 4))
    steps = range(unit, 3 * math.isqrt(area) + 1, unit)
    fitting = [(short, long) for short in steps for long in steps if short <= long and short * long <= area]
    if not fitting:
        raise UserError(f"--buckets needs an --image-size of at least {unit} for this model.")
    found = []
    for ratio in _ASPECT_RATIOS:
        shapes = [(short, long) for short, long in fitting if (short == long) == (ratio == 1)]
        misfit = {sides: abs(math.log(sides[1] / sides[0] / ratio)) - math.log(math.prod(sides)) for sides in shapes}
        found += [best := min(misfit, key=misfit.__getitem__), best[::-1]] if misfit else []
    return list(dict.fromkeys(found))


class Buckets(Dataset):
    """Datasets of different shapes, as one. Its own `shape` and `image_size` are those of the largest bucket.

    Its indices run through the buckets in turn. `budget` is the --image-size that their shapes were chosen for.
    """

    def __init__(self, buckets: Sequence[Dataset], budget: ImageSize) -> None:
        self._buckets, self.budget = list(buckets), budget
        self.describe_as(max(buckets, key=len))
        self.identity = self.identity | {"image_size": budget}
        self.identity["buckets"] = [each.image_size for each in buckets]
        for key in ("data_path", CONTENT):
            self.identity[key] = digest_of([each.identity[key] for each in buckets])[:24]

    @property
    def buckets(self) -> list[Dataset]:
        return self._buckets

    def __len__(self) -> int:
        return sum(map(len, self._buckets))

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index, ends = range(len(self))[index], np.cumsum(list(map(len, self._buckets)))
        number = int(ends.searchsorted(index, side="right"))
        return self._buckets[number][index - int(ends[number])]

    def expect_any_order(self) -> None:
        self._buckets[0].expect_any_order()

    def decodes_files(self, with_images: bool) -> bool:
        return any(each.decodes_files(with_images) for each in self._buckets)

    def find_images(self, folder: Path | None) -> None:
        for each in self._buckets:
            each.find_images(folder)


def sorted_into_buckets(examples: ImageDataset, patch_size: int = USUAL_PATCH) -> list[ImageDataset]:
    """The images in the buckets of the nearest aspect ratio, each of which a whole number of patches covers."""
    shapes = bucket_sides(examples.image_size, patch_size * examples.autoencoder.stride)
    # A broken image counts as a square. Reading it reports it.
    ratios = np.log([width / height for height, width in (sides or (1, 1) for sides in examples.folder.all_sides())])
    misfits = np.abs(ratios[:, None] - np.log([width / height for height, width in shapes]))
    # A nearly empty bucket would fill whole batches with copies of a few images.
    too_few = np.bincount(misfits.argmin(1), minlength=len(shapes)) < min(_LEAST_IMAGES, _LEAST_SHARE * len(examples))
    nearest = np.where(too_few, np.inf, misfits).argmin(1)
    buckets = [examples.subset(np.flatnonzero(nearest == at), size_of(*shapes[at])) for at in np.unique(nearest)]
    log.info("The buckets hold %s.", ", ".join(f"{len(each):,} at {each.image_size} px" for each in buckets))
    return buckets
