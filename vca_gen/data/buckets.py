"""--buckets: each image is cropped near its own aspect ratio, and each step takes its batch from one shape.

A latent cache with buckets is a list of their sizes, and an ordinary cache for each in a folder of that name.
"""

import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from vca_gen.data.caches.latent_cache import CACHE_VERSION, MANIFEST, LatentCache
from vca_gen.data.dataset import CONTENT, Dataset, ImageDataset, Subset
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import derive_seed, generator_for
from vca_gen.runtime.settings.image_size import ImageSize, sides_of, size_of
from vca_gen.runtime.storage.files import read_json_object, require_known_version, write_json
from vca_gen.runtime.storage.fingerprints import digest_array, digest_of, with_checksum
from vca_gen.runtime.storage.tensor_files import DamagedFile

log = logging.getLogger(__name__)
_ASPECT_RATIOS = (1, 4 / 3, 16 / 9)
_LEAST_IMAGES, _LEAST_SHARE = 256, 0.05
USUAL_PATCH = 2
BUCKET_LIST = "buckets.json"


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
        if misfit:
            best = min(misfit, key=misfit.__getitem__)
            found += [best, best[::-1]]
    return list(dict.fromkeys(found))


@functools.lru_cache(maxsize=2)
def _turns(counts: tuple[int, ...], seed: int, number: int) -> tuple[Tensor, Tensor]:
    """For each step of one round: its bucket, and how many earlier steps of the round had that bucket."""
    order = torch.randperm(sum(counts), generator=generator_for(seed, "buckets", number))
    buckets, earlier = torch.empty_like(order), torch.empty_like(order)
    for bucket, steps in enumerate(order.split(list(counts))):
        buckets[steps] = bucket
        earlier[steps.sort().values] = torch.arange(len(steps))
    return buckets, earlier


class Buckets(Dataset):
    """Datasets of different shapes, as one. Its own `shape` and `image_size` are those of the largest bucket.

    Its indices run through the buckets in turn. `budget` is the --image-size that their shapes were chosen for.
    """

    def __init__(self, buckets: Sequence[Dataset], budget: ImageSize | None) -> None:
        self._buckets, self.budget = list(buckets), budget
        self._counts = tuple(map(len, buckets))
        self.describe_as(max(buckets, key=len))
        self.fingerprint = self.fingerprint | {"image_size": budget, "buckets": [each.image_size for each in buckets]}
        for key in ("data_path", CONTENT):
            self.fingerprint[key] = digest_of([each.fingerprint[key] for each in buckets])[:24]

    @property
    def by_shape(self) -> list[Dataset]:
        return self._buckets

    def __len__(self) -> int:
        return sum(self._counts)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return ConcatDataset(self._buckets)[range(len(self))[index]]

    def step_examples(self, batch_size: int, seed: int, step: int, balanced: bool = False) -> tuple[Dataset, Tensor]:
        """Steps come in shuffled rounds that give a bucket one step for each of its examples, so that every example is
        seen equally often."""
        round_number, place = divmod(step, len(self))
        number, earlier = (int(each[place]) for each in _turns(self._counts, seed, round_number))
        turn = round_number * self._counts[number] + earlier
        if number:  # The first bucket keeps the run's seed, so that one bucket alone trains as a plain set does.
            seed = derive_seed(seed, number)
        return self._buckets[number].step_examples(batch_size, seed, turn, balanced)

    def subset(self, indices: np.ndarray) -> Dataset:
        parts = []
        for bucket in self._buckets:
            parts.append(bucket.subset(indices[(indices >= 0) & (indices < len(bucket))]))
            indices = indices - len(bucket)
        return Buckets([part for part in parts if len(part)], self.budget)

    def picture_digests(self) -> np.ndarray | None:
        digests = [found for each in self._buckets if (found := each.picture_digests()) is not None]
        return np.concatenate(digests) if digests else None

    def decodes_files(self, with_images: bool) -> bool:
        return any(each.decodes_files(with_images) for each in self._buckets)

    def find_images(self, folder: Path | None) -> None:
        for each in self._buckets:
            each.find_images(folder)


def misfits_of(sides: Sequence[tuple[int, int] | None], shapes: Sequence[tuple[int, int]]) -> np.ndarray:
    """(images, shapes): how far each image's aspect ratio is from each shape's. A broken image counts as a square."""
    ratios = np.log([width / height for height, width in (each or (1, 1) for each in sides)])
    return np.abs(ratios[:, None] - np.log([width / height for height, width in shapes]))


def sorted_into_buckets(images: ImageDataset, patch_size: int = USUAL_PATCH) -> list[Subset]:
    """The images in the buckets of the nearest aspect ratio, each of which a whole number of patches covers."""
    shapes = bucket_sides(images.image_size, patch_size * images.autoencoder.stride)
    misfits = misfits_of(images.source.all_sides(), shapes)
    # A nearly empty bucket would fill whole batches with copies of a few images.
    too_few = np.bincount(misfits.argmin(1), minlength=len(shapes)) < min(_LEAST_IMAGES, _LEAST_SHARE * len(images))
    nearest = np.where(too_few, np.inf, misfits).argmin(1)
    buckets = []
    for number in np.unique(nearest):
        bucket = Subset(images.at_size(size_of(*shapes[number])), np.flatnonzero(nearest == number))
        bucket.fingerprint["data_path"] += f", of which {len(bucket)}, {digest_array(bucket.indices)[:12]}"
        buckets.append(bucket)
    log.info("The buckets hold %s.", ", ".join(f"{len(each):,} at {each.image_size} px" for each in buckets))
    return buckets


def bucket_folder(folder: Path, size: ImageSize) -> Path:
    return folder / f"bucket-{size}"


def write_bucket_list(folder: Path, budget: ImageSize, sizes: list[ImageSize]) -> None:
    """Claims `folder` for those buckets, or raises if it holds anything else."""
    own = {folder / BUCKET_LIST, *(bucket_folder(folder, size) for size in sizes)}
    if others := sorted(set(folder.glob("[!.]*")) - own):
        raise UserError(f"{folder} holds {others[0].name}, which is none of these buckets. Choose another --out.")
    content = {"format_version": CACHE_VERSION, "image_size": budget, "bucket_sizes": sizes}
    write_json(folder / BUCKET_LIST, with_checksum(content))


def is_bucket_cache(folder: Path) -> bool:
    """Whether the folder holds one latent cache for each bucket."""
    return (folder / BUCKET_LIST).is_file() and b'"bucket_sizes"' in (folder / BUCKET_LIST).read_bytes()


def open_bucket_cache(folder: Path) -> Buckets:
    content = read_json_object(folder / BUCKET_LIST)
    mend = "Run the same vca-gen encode command to finish it."
    if with_checksum(content) != content:
        raise DamagedFile(f"{folder / BUCKET_LIST} is damaged: it fails its checksum. {mend}")
    require_known_version(content["format_version"], CACHE_VERSION, folder / BUCKET_LIST)
    folders = [bucket_folder(folder, size) for size in content["bucket_sizes"]]
    if not all((each / MANIFEST).is_file() for each in folders):
        raise UserError(f"{folder} is an unfinished latent cache. {mend}")
    return Buckets([LatentCache(each) for each in folders], content["image_size"])
