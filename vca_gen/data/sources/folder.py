"""Image files in a folder or an archive, and their classes."""

import functools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from vca_gen.data.images import is_unreadable_picture
from vca_gen.data.labels.decision import TOP_FOLDERS, decide_classes
from vca_gen.data.labels.layouts import one_picture_each, shared_folder, top_of
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.listing import composed
from vca_gen.data.sources.members import FolderMembers, Members
from vca_gen.data.sources.sidecars import catalogue_of
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.outputs import USUAL_GRID_NAME, is_own

log = logging.getLogger(__name__)
_MOST_GRIDS = 100


class ImageFolder(ImageSource):
    """The images under `root`, in sorted order, with the classes that `decide_classes` gives them.

    `members` stands in for the folder's own files, as those of an archive do.
    """

    def __init__(
        self, root: Path, config: ReadConfig, by_class: bool = True, labels: str | None = None,
        members: Members | None = None,
    ) -> None:  # fmt: skip
        super().__init__(root, config)
        self.members, self.files = members or FolderMembers(root), []
        self.others: list[str] = []
        """The names of the files that are no images."""
        others = self.others
        for name in self.members.names:
            if self.members.is_image(name):
                self.files.append(name)
            else:
                others.append(name)
        self._pass_over_grids()
        self._check_unreadable([name for name in others if is_unreadable_picture(name)])
        if not self.files:
            raise UserError(
                f"{root} holds no images. Expected JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF files, in folders or "
                "in zip, tar or parquet files."
            )
        pictures = self.files
        if labels != TOP_FOLDERS:
            pictures = one_picture_each(self.files, set(others), config.image_column, root)
        decision = decide_classes(catalogue_of(self.members, pictures, others, config), config, labels, by_class)
        self.files = [pictures[index] for index in decision.chosen]
        self.origin, self.by_folders = decision.origin, decision.by_folders
        self.labels, self.class_names, self.named_classes = decision.labelling
        self.column, self.mixed_splits = decision.column, decision.mixed_splits
        if self.by_folders and others:
            log.info("Passing over %d file(s) in %s that are not images, such as %s", len(others), root, others[0])

    def _pass_over_grids(self) -> None:
        """Drops the grids that vca-gen wrote beside its numbered samples, or anywhere under the usual name. Only a few
        files are opened to check."""
        unnumbered = [name for name in self.files if "/" not in name and not name[:6].isdecimal()]
        candidates = [name for name in self.files if re.fullmatch(USUAL_GRID_NAME, name.rpartition("/")[2])]
        if len(unnumbered) <= _MOST_GRIDS:
            candidates += unnumbered
        grids = {name for name in candidates if is_own(self.root / name, "figure")}
        self.files = [name for name in self.files if name not in grids]

    def _check_unreadable(self, names: list[str]) -> None:
        if not names:
            return
        readable = {os.path.splitext(name)[0] for name in self.files}
        lost = [name for name in names if os.path.splitext(name)[0] not in readable]  # The rest are a camera's copies.
        wrapper = len(shared_folder([*self.files, *names]))
        kept = {top_of(name[wrapper:]) for name in self.files}
        whole_classes = [name for name in lost if "/" in name[wrapper:] and top_of(name[wrapper:]) not in kept]
        if whole_classes and not self.config.skip_broken:
            path = self.root / whole_classes[0]
            raise UserError(
                f"{path.parent} holds only {path.suffix[1:].upper()} pictures or the like, which cannot be read. "
                "Convert them to JPEG or PNG, or pass --skip-broken to go without them."
            )
        paths, fate = [str(self.root / name) for name in lost], "are in a format that cannot be read"
        self.config.account_for(paths, len(self.files) + len(lost), fate, "Convert them to JPEG or PNG")

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """The digest of each file's content."""
        return self.members.digests(self.files)

    def listing(self) -> str:
        """A hash of the files' names, and of their classes where those are not simply their folders."""
        names = [composed(name) for name in self.files]
        classes = [self.class_names[label] for label in self.labels]
        in_own_folder = (name.startswith(f"{own}/") for name, own in zip(names, classes, strict=True))
        listed = names if self.by_folders or all(in_own_folder) else [names, classes]
        return f"{len(self)} files, {digest_of(listed)[:12]}"

    def opener(self, index: int) -> Callable[[], IO[bytes]]:
        return functools.partial(self.members.open, self.files[index])
