"""Our picture files. Each says what sort it is, so that a rerun can tell its own from a user's photograph."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image
from PIL.ExifTags import Base

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import atomic_write

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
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
