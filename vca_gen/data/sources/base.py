"""The interface of a container of images. A new kind is a subclass, and an entry in `containers.open_images`."""

import fnmatch
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field

from vca_gen.data.decoders import Decoders
from vca_gen.data.images import (
    FULL_RANGE,
    BrokenImage,
    Decoding,
    Header,
    image_header,
    levels_used,
    open_image,
    to_array,
)
from vca_gen.data.labels.classes import is_imagenet
from vca_gen.data.sources.listing import composed, evenly_spaced
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.base import Settings, as_list
from vca_gen.runtime.settings.image_size import ImageSize

log = logging.getLogger(__name__)
WhiteLevel = Annotated[int, Field(gt=0, le=FULL_RANGE)]
_IMAGES_SAMPLED = 32


def matched_by(pattern: str, paths: Sequence[str]) -> list[int]:
    """The places of the paths in which a pattern matches the file or a folder above it. As in a shell, a star stands
    for no slash."""
    wanted = PurePosixPath(composed(pattern).replace("\\", "/").strip("/")).parts

    def matches(path: str) -> bool:
        parts = composed(path).split("/")
        starts = range(len(parts) - len(wanted) + 1)
        return any(all(map(fnmatch.fnmatchcase, parts[start:], wanted)) for start in starts)

    return [place for place, path in enumerate(paths) if wanted and matches(path)]


class ReadConfig(Settings):
    """The settings for reading images and their labels from any container."""

    exif_rotate: bool | None = None
    """Turn photos upright as their EXIF says. By default all but ImageNet's, which the original scripts do not turn."""
    colour_profiles: bool | None = None
    """Convert photos to sRGB by their own profiles. By default all but ImageNet's, as for --exif-rotate."""
    exclude: Annotated[list[str], BeforeValidator(as_list)] = []
    """Leave out the files and folders that these shell patterns match, at any depth, such as '*_mask.png' Trash."""
    white_level: WhiteLevel | None = None
    """The pixel value that stands for white, such as 4095 for 12-bit scans in 16-bit files."""
    skip_broken: bool = False
    """Name the images that are unreadable, absent or in no class, and go on without them."""
    literal_labels: bool = False
    """Take a label such as NA, or one that joins two other labels, for a class's name."""
    label_column: str | None = None
    """The column of a label file or of parquet, or the key of JSON sidecars, that holds the classes."""
    image_column: str | None = None
    """The column that holds the images or their names. For WebDataset, the ending of the picture, such as rgb.png."""
    split: str | None = None
    """Read only this split, such as train, of a set whose folders, shards or split column have several. all takes
    every row of a table."""

    def excluded_among(self, names: Sequence[str], root: Path) -> dict[str, list[str]]:
        """For each pattern of `exclude`, the paths from `root` that it leaves out. A pattern may start above them, as
        one does that a shell has completed."""
        found = {}
        for pattern in self.exclude:
            places = matched_by(pattern, names)
            if not places and len(PurePath(pattern).parts) > 1:
                places = matched_by(pattern, [f"{root.absolute().as_posix()}/{name}" for name in names])
            found[pattern] = [names[place] for place in places]
        return found

    def has_another_set(self) -> bool:
        """Whether these settings also read a second set, which a pattern of `exclude` may be meant for."""
        return False

    def account_for(self, unused: Sequence[str], total: int, fate: str, mend: str) -> None:
        """Notes a stray image or two that go unused, and raises for more, unless the user has allowed that."""
        if not unused:
            return
        finding = f"{len(unused):,} of {total:,} images {fate}, such as {unused[0]}."
        are_strays = len(unused) <= min(max(2, total // 500), total // 5)
        if not (are_strays or self.skip_broken):
            raise UserError(f"{finding} {mend}, or pass --skip-broken to go without them.")
        log.warning("%s They are passed over.", finding)

    def input_columns(self) -> list[str] | None:
        """The columns that hold further inputs of the model, and so no classes. None for a job that reads none."""
        return None


class ImageSource:
    """A container of labelled images, which several threads can read by index at once."""

    files: list[str]
    """Each image's name inside the container."""
    labels: np.ndarray
    class_names: list[str]
    named_classes: bool
    """False where the class names are placeholders."""
    origin: str
    """Where the classes came from, as words that follow "from"."""
    column: Callable[[str], Sequence[Any]]
    """Gives each image's cell in the named column of the label file, the parquet shards or the sidecars."""
    mixed_splits: Sequence[str] = ()
    """As in `Decision`."""
    by_folders = False
    """Whether the folders give the classes, so that no table vouches for each image."""
    reads_at_random = True
    """False where reading one image costs far more than decoding it, unless the images are read in order."""

    def __init__(self, root: Path, config: ReadConfig) -> None:
        self.root, self.config = root, config
        self._reported: set[int] = set()

    def __len__(self) -> int:
        return len(self.files)

    def opener(self, index: int) -> Callable[[], IO[bytes]]:
        """A function that opens the encoded image. An error in that function counts as a broken image."""
        raise NotImplementedError

    @functools.cached_property
    def is_imagenet(self) -> bool:
        """A reference's classes are not read, so its folders tell."""
        in_synsets = all(is_imagenet([os.path.basename(os.path.dirname(name))]) for name in self.files)
        return in_synsets or is_imagenet(self.class_names)

    @functools.cached_property
    def decoding(self) -> Decoding:
        """ImageNet's pictures are read as the original scripts read them, unless the user says otherwise."""
        config = self.config
        return Decoding(
            exif_rotate=not self.is_imagenet if config.exif_rotate is None else config.exif_rotate,
            white_level=config.white_level or FULL_RANGE,
            colour_profiles=not self.is_imagenet if config.colour_profiles is None else config.colour_profiles,
        )

    def open(self, index: int, least_side: int | None = None) -> Image.Image:
        """The whole image in 8-bit RGB, or a `BrokenImage` error."""
        return open_image(self.root / self.files[index], self.decoding, self.opener(index), least_side)

    def header(self, index: int) -> Header | None:
        """None for a broken image."""
        return image_header(self.opener(index))

    def all_headers(self) -> list[Header | None]:
        return [self.header(index) for index in progress(range(len(self)), desc="reading sizes")]

    def sides(self, index: int) -> tuple[int, int] | None:
        """The whole image's height and width, without decoding it. None for a broken one."""
        header = self.header(index)
        return header.sides(self.decoding.exif_rotate) if header else None

    def all_sides(self) -> list[tuple[int, int] | None]:
        return [self.sides(index) for index in progress(range(len(self)), desc="reading sizes")]

    @property
    def digests(self) -> np.ndarray:
        """An int64 digest of each image's encoded bytes."""
        raise NotImplementedError

    def listing(self) -> str:
        """A hash of everything that fixes the images' order and classes."""
        raise NotImplementedError

    def expect_any_order(self) -> None:
        """Prepares for training, which reads at random. A container that can be read only in order raises."""

    def read(self, index: int, size: ImageSize, channels: int) -> np.ndarray | None:
        """The cropped pixels, or None for a broken image that the user asked to skip."""
        try:
            return to_array(self.open(index), size, channels)
        except BrokenImage as error:
            if not self.config.skip_broken:
                raise BrokenImage(f"{error}, or pass --skip-broken.") from None
            if index not in self._reported:
                self._reported.add(index)
                log.error("Skipping: %s.", error)
            return None

    def read_with(
        self, decoders: Decoders, indices: Sequence[int], size: ImageSize, channels: int
    ) -> np.ndarray | None:
        """Those images' cropped pixels, as one batch. None if one is broken, which `read` then names or skips."""
        files = []
        try:
            for index in indices:
                with self.opener(index)() as file:
                    files.append(file.read())
        except Exception:  # As in `open`, any error of an opener counts as a broken image.
            return None
        return decoders.crops(files, self.decoding, size, channels)

    def sampled_headers(self) -> dict[int, Header]:
        """The headers of a few evenly spaced images, by their indices."""
        headers = {index: self.header(index) for index in evenly_spaced(len(self), _IMAGES_SAMPLED)}
        return {index: header for index, header in headers.items() if header}

    def require_white_level(self, flag: str = "--white-level", of_photographs: bool = True) -> None:
        """Raises if the images use under a quarter of their format's range, and the user has not said what is white.

        An 8-bit photograph that does is only dark.
        """
        if self.config.white_level:
            return
        headers = self.sampled_headers()
        deep = [index for index, header in headers.items() if header.is_sixteen_bit]
        if not headers or (of_photographs and not deep):
            return
        full = FULL_RANGE if deep else 255
        levels = [levels_used(self.opener(index)) for index in deep or headers]
        darkest, brightest = min(least for least, _ in levels), max(most for _, most in levels)
        if deep and brightest >= full / 4 and 0 < brightest - darkest < full / 16:
            raise UserError(
                f"The images in {self.root} lie between about {darkest:,} and {brightest:,}, so they would be read as "
                f"one flat tone. Stretch them over their {full:,} levels, or pass {flag} {full} to read them so."
            )
        if 0 < brightest < full / 4:
            raise UserError(
                f"The images in {self.root} reach about {brightest:,} of their {full:,} levels, so they would be read "
                f"as nearly black. Say which value is white, as in {flag} {2 ** brightest.bit_length() - 1}."
            )
