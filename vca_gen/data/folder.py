"""A folder of class folders."""

import functools
import logging
import os
from pathlib import Path

import numpy as np
from PIL import Image

from vca_gen.data.images import is_unreadable_picture, looks_like_image, open_image
from vca_gen.data.listing import composed, walk
from vca_gen.data.own_folders import RUN_CONFIG as RUN_CONFIG
from vca_gen.data.own_folders import RUN_HEADING as RUN_HEADING
from vca_gen.data.own_folders import is_run_folder
from vca_gen.data.source import ImageSource
from vca_gen.data.source import ReadConfig as ReadConfig
from vca_gen.runtime.content import file_digests
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import digest_of
from vca_gen.runtime.pictures import is_picture_of
from vca_gen.runtime.progress import Progress

log = logging.getLogger(__name__)
_MOST_GRIDS = 100
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageFolder(ImageSource):
    """Every image under `root`, in sorted order. With `by_class`, its top folder is its class."""

    def __init__(self, root: Path, config: ReadConfig, by_class: bool = True) -> None:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder." if root.exists() else f"The folder {root} does not exist.")
        if is_run_folder(root):
            raise UserError(f"{root} is a training run, not a folder of images.")
        super().__init__(root, config)
        self.files = []
        others: list[str] = []
        for name in Progress(walk(str(root)), desc=f"listing {root.name}", unit=" files", delay=2, leave=False):
            (self.files if looks_like_image(os.path.join(root, name)) else others).append(name)
        self._pass_over_grids()
        self._check_unreadable([name for name in others if is_unreadable_picture(name)])
        if not self.files:
            raise UserError(f"{root} holds no images. Expected JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF files.")
        if others:
            log.info("Passing over %d file(s) in %s that are not images, such as %s", len(others), root, others[0])
        loose = [name for name in self.files if "/" not in name]
        if by_class and 0 < len(loose) < len(self.files):
            log.warning("Passing over %d image(s) outside any class folder, such as %s", len(loose), root / loose[0])
            self.files = [name for name in self.files if "/" in name]
        tops = [name.partition("/")[0] if "/" in name else root.resolve().name for name in self.files]
        indices = {top: index for index, top in enumerate(dict.fromkeys(tops))}
        self.class_names = [composed(top) for top in indices]
        self.named_classes = "/" in self.files[0]
        """False for a flat folder, whose one class is merely called after it."""
        if by_class and len(indices) > 1 and {name.lower() for name in indices} <= _SPLITS:
            split = root / next((name for name in indices if name.lower().startswith("train")), tops[0])
            raise UserError(f"{root} holds the splits {', '.join(indices)}, not classes. Give one, such as {split}.")
        self.labels = np.array([indices[top] for top in tops])

    def _pass_over_grids(self) -> None:
        """A grid may lie beside the numbered samples that it shows. Only a few files are opened to find out."""
        unnumbered = [name for name in self.files if "/" not in name and not name[:6].isdecimal()]
        if len(unnumbered) <= _MOST_GRIDS:
            grids = {name for name in unnumbered if is_picture_of("grid")(self.root / name)}
            self.files = [name for name in self.files if name not in grids]

    def _check_unreadable(self, names: list[str]) -> None:
        if not names:
            return
        kept = {name.rpartition("/")[0].partition("/")[0] for name in self.files}
        # Beside images that can be read they may be a camera's raw twins. A whole folder of them would vanish.
        lost = [
            name
            for name in names
            if name.rpartition("/")[0].partition("/")[0] not in kept and ("/" in name or not kept)
        ]
        if lost and not self.config.skip_broken:
            raise UserError(
                f"{(self.root / lost[0]).parent} holds only {Path(lost[0]).suffix[1:].upper()} pictures or the like, "
                "which cannot be read. Convert them to JPEG or PNG, or pass --skip-broken to go without them."
            )
        log.warning(
            "Passing over %d picture(s) in a format that cannot be read, such as %s", len(names), self.root / names[0]
        )

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """Of each file's content."""
        return file_digests(self.root, self.files)

    def fingerprint(self) -> str:
        """Of the files' names, which fix their order and classes."""
        return f"{len(self)} files, {digest_of([composed(name) for name in self.files])[:12]}"

    def open(self, index: int) -> Image.Image:
        return open_image(self.root / self.files[index], self.config.exif_rotate)
