"""Our picture files. Each says what sort it is, so that a rerun can tell its own from a user's photograph."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import atomic_write

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_FRAME, _SMALLEST_CELL = 4, 84
LONGEST_SIDE = {"PNG": 2**31 - 1, "JPEG": 65_500, "WEBP": 16_383}


def picture_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise UserError(f"Cannot write a picture to {path}. Give a file name that ends in .png, .jpg or .webp.")
    return _FORMATS[path.suffix.lower()]


def tags_of(sort: str) -> Image.Exif:
    tags = Image.Exif()
    tags[Base.Software] = f"vca-gen {sort}"
    return tags


def save_picture(image: Image.Image, path: Path, sort: str = "grid") -> None:
    with atomic_write(path) as scratch:
        image.save(scratch, picture_format(path), exif=tags_of(sort))


def untagged_picture(path: Path) -> Image.Image | None:
    """The picture, or None if it has metadata that the first release did not write, as a camera's or editor's does."""
    with suppress(Exception), Image.open(path, formats=list(LONGEST_SIDE)) as image:  # Pillow's errors are many.
        if not image.getexif() and not {"icc_profile", "xmp", "comment"} & image.info.keys():
            return image.copy()
    return None


def _is_untagged_grid(image: Image.Image) -> bool:
    """Whether the picture looks like a grid of the first release: a white frame of four pixels, with a line of captions
    above its lower side."""
    if image.mode != "RGB" or min(image.size) < _SMALLEST_CELL + 2 * _FRAME:
        return False
    darkness, inset = 255 - np.asarray(image.convert("L"), float), _FRAME
    # JPEG and WebP smear the pictures a little into the frame.
    frame = [darkness[:inset], darkness[-inset:], darkness[:, :inset], darkness[:, -inset:]]
    edges = [darkness[inset], darkness[:, inset], darkness[:, -inset - 1]]
    is_framed = max(side.mean() for side in frame) < min(6, min(edge.mean() for edge in edges) / 3)
    return bool(is_framed and darkness[-4 * inset :].mean() < 64)


def is_own_picture(sort: str) -> Callable[[Path], bool]:
    """A predicate for our own pictures of that sort, which may be replaced: tagged ones, or the first release's."""

    def test(path: Path) -> bool:
        if is_picture_of(sort)(path):
            return True
        is_preview = path.parent.name == "samples" and (path.parents[1] / "checkpoints").is_dir()
        if is_preview or (image := untagged_picture(path)) is None:
            return False
        is_plot = "Matplotlib" in image.info.get("Software", "") and round(image.info.get("dpi", [0])[0]) == 110
        return _is_untagged_grid(image) if sort == "grid" else is_plot and path.name != "loss.png"

    return test


def is_picture_of(sort: str) -> Callable[[Path], bool]:
    def test(path: Path) -> bool:
        # A grid may have more pixels than Pillow will open, so the tag is sought as bytes: at the start of a PNG or
        # JPEG, and at the end of a WebP.
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(256)
            file.seek(max(0, path.stat().st_size - 256))
            return f"vca-gen {sort}\0".encode() in start + file.read()

    return test
