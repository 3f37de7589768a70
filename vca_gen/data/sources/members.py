"""The interface of a tree of named files, wherever they lie: in a folder, or in archives."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from vca_gen.data.images import has_picture_ending


class Members:
    """The interface to a tree of files that are listed and read by name."""

    root: Path
    names: list[str]
    """Relative, with slashes, in the order of `listing.walk`."""
    tops_are_archives = False
    """Whether each top folder stands for an archive of that name."""

    def open(self, name: str) -> IO[bytes]:
        raise NotImplementedError

    def digests(self, names: Sequence[str]) -> np.ndarray:
        raise NotImplementedError

    def is_image(self, name: str) -> bool:
        return has_picture_ending(name)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()
