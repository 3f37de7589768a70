"""Reads our latent cache: a manifest, and shards of rows that each hold both flips of one image's posterior."""

import bisect
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.caches.shards import Shard, damaged, shard_path
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.data.sources.selection import SelectedImages
from vca_gen.data.sources.shard_sets import matching
from vca_gen.models.autoencoders.base import Scaling
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.config import ConditionInput
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import unlogged
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.runtime.settings.limits import ImageSide
from vca_gen.runtime.storage.files import read_json_object, require_known_version, write_json
from vca_gen.runtime.storage.fingerprints import digest_array, with_checksum
from vca_gen.runtime.storage.tensor_files import DamagedFile

log = logging.getLogger(__name__)
CACHE_VERSION = 5
MANIFEST = "manifest.json"
# Written first, to mark an unfinished cache and to let it resume only under the same settings.
PLAN = "encoding.json"
_ROWS_THAT_STAND_IN = 32


class Manifest(Settings):
    """A latent cache's manifest.json: how the cache was encoded, and its shards' sizes and checksums."""

    format_version: int = CACHE_VERSION
    vae: str
    crop: str = "adm-centre"
    image_size: ImageSize
    shape: tuple[ImageSide, ImageSide, ImageSide]
    class_names: list[str]
    identity: dict[str, Any]
    shard_size: int
    shard_rows: list[int]
    shard_bytes: list[int]
    # A manifest of an earlier version lacks some of the rest, and gets these defaults.
    shard_crc32: list[int] = []
    named_classes: bool = True
    source: str | None = None
    """The path of the encoded images. A row's `sources` entry is an index into their listing."""
    exclude: list[str] = []
    """The patterns of the files there that were left out."""
    latent_shift: list[float] | None = None
    latent_scale: list[float] | None = None
    """For each channel: a row holds (the VAE's latent - shift) * scale."""
    scaled_by_channel: bool = False
    """Whether `latent_shift` and `latent_scale` differ from the VAE's scalar factors."""
    channel_mean: list[float] | None = None
    channel_std: list[float] | None = None
    """For each channel, the statistics of latents sampled from the stored posteriors."""
    conditions: dict[str, ConditionInput] = {}

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        mend = "To mend it, run the command that made it again: vca-gen encode, or train."
        try:
            content = read_json_object(path)
        except UserError as error:
            raise DamagedFile(f"{error} {mend}") from None
        is_first_version = content.get("format_version") == 1 and "shard_crc32" not in content
        if not is_first_version and with_checksum(content) != content:
            raise damaged(path, "it fails its checksum")
        require_known_version(content["format_version"], CACHE_VERSION, path)
        try:
            return cls.parse({key: value for key, value in content.items() if key not in ("checksum", "pixel_range")})
        except UserError as error:
            raise DamagedFile(f"{path} is damaged: {error} {mend}") from None

    @property
    def has_checksums(self) -> bool:
        """Whether the shards have checksums and record their rows' images."""
        return self.format_version > 1

    @property
    def scaling(self) -> Scaling:
        """The scaling under which the rows are stored. It is empty where that was not recorded."""
        return Scaling(self.latent_shift or [], self.latent_scale or [])

    def write(self, path: Path) -> None:
        write_json(path, with_checksum(self.model_dump(mode="json")))


def refuse_unfinished(folder: Path) -> None:
    """Raises while encode has not finished. Even beside a whole manifest, some shards may be new and others old."""
    if (folder / PLAN).is_file():
        raise UserError(f"{folder} is an unfinished latent cache. Run the same vca-gen encode command to finish it.")


def has_crops(folder: Path) -> bool:
    return any(folder.glob("crops-[0-9]*.safetensors"))


class LatentCache(Dataset):
    """The dataset of a cache that vca-gen encode wrote.

    A shard is checked on first use and a row on every read, so that opening the cache reads almost nothing.
    """

    def __init__(self, folder: Path) -> None:
        refuse_unfinished(folder)
        manifest = self.manifest = Manifest.read(folder / MANIFEST)
        self.class_names, self.image_size, self.vae = manifest.class_names, manifest.image_size, manifest.vae
        self.shape, self.fingerprint, self.named_classes = manifest.shape, manifest.identity, manifest.named_classes
        self._folder, self.inputs = folder, manifest.conditions
        self.scaling = manifest.scaling if manifest.scaled_by_channel else None
        # What `rescale` multiplies a row by, and then adds to it.
        self._change: tuple[np.ndarray, np.ndarray] | None = None
        self._paths = [shard_path(folder, number) for number in range(len(manifest.shard_rows))]
        self._starts = list(itertools.accumulate(manifest.shard_rows, initial=0))
        self._shards: dict[int, Shard] = {}
        self._reads_crops = False
        for path, size in zip(self._paths, manifest.shard_bytes, strict=True):
            if not path.is_file() or path.stat().st_size != size:
                raise damaged(path, "it is missing or cut short")
        if CONTENT not in self.fingerprint:
            # With no digests of the images, evenly spaced rows are hashed instead.
            rows = [self.read(index, False)[0] for index in evenly_spaced(len(self), _ROWS_THAT_STAND_IN)]
            self.fingerprint = self.fingerprint | {CONTENT: f"{len(self)} rows, {digest_array(np.stack(rows))}"}

    def __len__(self) -> int:
        return self._starts[-1]

    def _open(self, number: int) -> Shard:
        manifest, (channels, *sides) = self.manifest, self.shape
        shard = Shard.open(self._paths[number], checked=manifest.has_checksums)
        labels = shard.columns["labels"]
        has_the_rows = shard.row_shape == (2 * channels, *sides) and len(shard) >= manifest.shard_rows[number]
        has_the_classes = labels.min() >= 0 and labels.max() < len(self.class_names)
        has_the_checksum = not manifest.has_checksums or shard.checksum == manifest.shard_crc32[number]
        if not (has_the_rows and has_the_classes and has_the_checksum):
            raise damaged(shard.path, f"it is not the file that {MANIFEST} describes")
        return shard

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            self._shards.setdefault(number, self._open(number))  # Threads that race here must agree on one.
        return self._shards[number]

    def _column(self, name: str) -> np.ndarray:
        counts = enumerate(self.manifest.shard_rows)
        return np.concatenate([self._shard(number).columns[name][:rows] for number, rows in counts if rows])

    def all_labels(self) -> np.ndarray:
        return self._column("labels")

    def _locate(self, index: int) -> tuple[Shard, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._shard(number), index - self._starts[number]

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        rows, labels = self.read_batch([index], [flip])
        return rows[0].numpy(), int(labels)

    def read_batch(self, indices: list[int], flips: list[bool], pinned: bool = False) -> tuple[Tensor, Tensor]:
        """Posteriors, (batch, 2 x channels, height, width), and labels. Pinned ones reach a GPU with no extra copy."""
        shape = len(indices), 2 * self.shape[0], *self.shape[1:]
        if pinned:
            batch = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
        else:  # NumPy asks for huge pages, which spares a large batch thousands of page faults.
            batch = torch.from_numpy(np.empty(shape, np.float32))
        rows, labels = batch.numpy(), []
        for values, index, flip in zip(rows, indices, flips, strict=True):
            shard, row = self._locate(index)
            shard.read_into(values, row, int(flip))
            labels.append(shard.columns["labels"].item(row))
        self._rescale_in_place(rows)
        return batch, torch.tensor(labels)

    def rescale(self, scaling: Scaling) -> None:
        """Makes rows read as if they had been stored under this scaling."""
        if not self.manifest.latent_scale:
            raise UserError(
                "This cache does not record its scaling, so it cannot be scaled by channel. Encode it again."
            )
        (old_shift, old_scale), (shift, scale) = np.array(self.manifest.scaling), np.array(scaling)
        factor, offset = np.tile(scale / old_scale, 2), np.concatenate([(old_shift - shift) * scale, 0 * shift])
        self._change = factor.astype(np.float32)[:, None, None], offset.astype(np.float32)[:, None, None]
        self.scaling = scaling

    def _rescale_in_place(self, rows: np.ndarray) -> None:
        """`rows` is a batch of posteriors, or of their means alone."""
        if self._change is not None:
            (factor, offset), channels = self._change, rows.shape[1]
            rows *= factor[:channels]
            rows += offset[:channels]

    def read_inputs(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        batches = {}
        for name, form in self.inputs.items():
            places = zip(map(self._locate, indices), flips, strict=True)
            rows = np.stack([shard.inputs(name, form).read(row, int(flip)) for (shard, row), flip in places])
            if form.is_picture:
                self._rescale_in_place(rows)
            batches[name] = torch.from_numpy(rows)
        return batches

    def source_of(self, index: int) -> int:
        """The digest of the image file that a row was encoded from."""
        shard, row = self._locate(index)
        return int(shard.columns["source_digests"][row])

    def picture_digests(self) -> np.ndarray | None:
        return self._column("source_digests") if self.manifest.has_checksums else None

    def open_source(self, folder: Path, changes: dict[str, Any]) -> ImageSource:
        """The images in `folder`, read as this cache's were but for the `changes`. Each row's image is then found by
        its digest, so the container and its labels may have changed."""
        recorded = {name: each for name, each in self.fingerprint.items() if name in ReadConfig.model_fields}
        reading = {"colour_profiles": False, "exclude": self.manifest.exclude, "skip_broken": True} | recorded
        return open_images(folder, ReadConfig.derived(reading | changes), by_class=False)

    def find_images(self, folder: Path | None) -> None:
        if not self.manifest.has_checksums:
            super().find_images(folder)
        self._reads_crops = has_crops(self._folder) or self._locate(0)[0].holds_pixels
        if self._reads_crops:
            if folder:
                log.warning("%s holds its own crops, so --align-images has no effect.", self._folder)
            return
        folder = folder or Path(str(self.manifest.source))
        if not (folder.exists() or matching(folder)):
            raise UserError(f"This cache's images were in {folder}. Say where they are now with --align-images.")
        self._images = self.open_source(folder, {})
        try:
            self._images.expect_any_order()
        except UserError:
            log.warning(
                "%s is slow to read out of order. To store the teacher's images in the cache, run the same vca-gen "
                "encode command with --crops, which leaves the latents as they are.", folder,
            )  # fmt: skip
        self._places = {digest: place for place, digest in enumerate(self._images.digests.tolist())}
        if self.source_of(0) not in self._places:
            raise UserError(f"{folder} does not hold the images that this cache was encoded from.")

    def has_images(self, folder: Path | None) -> bool:
        try:
            with unlogged():
                self.find_images(folder)
        except UserError:
            return False
        return self._reads_crops or self._places.keys() >= set(self._column("source_digests").tolist())

    def decodes_files(self, with_images: bool) -> bool:
        return with_images and not self._reads_crops

    def file_of(self, index: int) -> tuple[ImageSource, int]:
        if (place := self._places.get(self.source_of(index))) is None:
            raise UserError(f"The image of row {index} has changed since it was encoded from {self._images.root}.")
        return self._images, place

    def _read_crop(self, index: int, pixels: np.ndarray) -> None:
        if self._reads_crops:
            shard, row = self._locate(index)
            shard.crops(pixels.shape).read_stored(pixels, row)
        else:
            pixels[:] = self._images.read(self.file_of(index)[1], self.image_size, len(pixels))

    def images_of(self, indices: list[int], flips: list[bool]) -> Tensor:
        images = torch.empty(len(indices), self.picture_channels, *sides_of(self.image_size), dtype=torch.uint8)
        for image, index, flip in zip(images, indices, flips, strict=True):
            self._read_crop(index, image.numpy())
            if flip:
                image.copy_(image.flip(-1))
        return images


def pictures_of_caches(caches: Sequence[LatentCache], changes: dict[str, Any]) -> ImageSource:
    """Just the pictures that these caches of one set were encoded from, with the classes that they have there.

    `changes` are fields of `ReadConfig` to read with. Under another split they give that split whole.
    """
    first = caches[0]
    folder = Path(first.manifest.source or "")
    if not (folder.is_absolute() and (folder.exists() or matching(folder))):
        raise UserError("The images of the run's cache are no longer where they were encoded from.")
    images = first.open_source(folder, changes)
    if images.config.split != first.fingerprint.get("split"):
        return open_images(folder, images.config)
    places = {digest: place for place, digest in enumerate(images.digests.tolist())}
    wanted = np.concatenate([each._column("source_digests") for each in caches]).tolist()
    if not places.keys() >= set(wanted):
        raise UserError(f"{folder} no longer holds all of the pictures that the run's cache was encoded from.")
    chosen = SelectedImages(images, [places[digest] for digest in wanted])
    chosen.labels = np.concatenate([each.all_labels() for each in caches]).astype(np.int64)
    chosen.class_names, chosen.named_classes = first.class_names, first.named_classes
    return chosen


def measured_scaling(caches: Sequence[LatentCache]) -> Scaling:
    """The scaling that gives each channel a mean of 0 and a standard deviation of 1, over all of these caches."""
    first = caches[0].manifest
    if first.channel_mean is None or first.vae == PIXELS:
        raise UserError(
            "--normalise-latents needs a cache of a VAE's latents, with the statistics that encode measures."
        )
    shift, scale = np.array(first.scaling)
    means = np.array([each.manifest.channel_mean for each in caches]) / scale
    deviations = np.array([each.manifest.channel_std for each in caches]) / scale
    shares = np.array([len(each) for each in caches]) / sum(map(len, caches))
    mean = shares @ means
    deviation = np.sqrt(shares @ (deviations**2 + (means - mean) ** 2))
    return Scaling.normalising(mean + shift, deviation, len(shift), MANIFEST)
