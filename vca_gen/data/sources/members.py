"""A tree of files that are listed and read by name: the interface, and a folder on disk."""

import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from vca_gen.data.images import has_picture_ending, looks_like_image
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.listing import walk
from vca_gen.runtime.progress import progress
from vca_gen.runtime.storage.file_digests import file_digests

log = logging.getLogger(__name__)


class Members:
    """The interface to a tree of files that are listed and read by name."""

    root: Path
    excluded: Sequence[str] = ()
    """The files that --exclude has taken out of `names`."""
    names: list[str]
    """Relative, with slashes, in the order of `listing.walk`."""
    tops_are_archives = False
    """Whether each top folder stands for an archive of that name."""

    def open(self, name: str) -> IO[bytes]:
        raise NotImplementedError

    def digests(self, names: Sequence[str]) -> np.ndarray:
        raise NotImplementedError

    def leave_out(self, config: ReadConfig) -> set[str]:
        """Applies --exclude, and returns the patterns that left something out."""
        found = config.excluded_among(self.names, self.root)
        if excluded := set().union(*found.values()):
            log.info("--exclude leaves out %s file(s) of %s, such as %s", len(excluded), self.root, min(excluded))
            self.names, self.excluded = [name for name in self.names if name not in excluded], sorted(excluded)
        return {pattern for pattern in found if found[pattern]}

    def is_image(self, name: str) -> bool:
        return has_picture_ending(name)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()


class FolderMembers(Members):
    """The visible files under a folder on disk."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @functools.cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return list(progress(walk(str(self.root)), desc=f"listing {self.root.name}", unit=" files"))

    def open(self, name: str) -> IO[bytes]:
        return open(os.path.join(self.root, name), "rb")

    def digests(self, names: Sequence[str]) -> np.ndarray:
        return file_digests(self.root, names)

    def is_image(self, name: str) -> bool:
        return looks_like_image(os.path.join(self.root, name))
