"""The interface of a container of images. A new kind is a subclass, and an entry in `containers.open_images`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from vca_gen.data.images import BrokenImage, open_image, to_array, upright_sides
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings import Settings

log = logging.getLogger(__name__)


class ReadConfig(Settings):
    """The settings for reading images and their labels from any container."""

    exif_rotate: bool = True
    """Turn photos upright as their EXIF says. The original scripts do not."""
    skip_broken: bool = False
    """Name an unreadable image and go on, rather than stop."""
    label_column: str | None = None
    """The column of a label file or of parquet, or the key of JSON sidecars, that holds the classes."""
    image_column: str | None = None
    """The column that holds the images or their names. For WebDataset, the ending of the picture, such as rgb.png."""
    split: str | None = None
    """Read only this split, such as train, of a set whose folders, shards or split column have several."""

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

    def open(self, index: int) -> Image.Image:
        """The whole image in 8-bit RGB, or a `BrokenImage` error."""
        return open_image(self.root / self.files[index], self.config.exif_rotate, self.opener(index))

    def sides(self, index: int) -> tuple[int, int] | None:
        """The whole image's height and width, without decoding it. None for a broken one."""
        return upright_sides(self.opener(index), self.config.exif_rotate)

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

    def common_size(self) -> int | None:
        """The length of the short side, if an evenly spaced sample of the images all share it, or else None."""
        sides = set()
        for index in range(0, len(self), len(self) // 32 + 1):
            with suppress(BrokenImage):  # Reading it for real reports it.
                sides.add(min(self.open(index).size))
        return sides.pop() if len(sides) == 1 else None
