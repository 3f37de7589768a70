"""Our picture files. Each has a tag that says what kind of output it is."""

from pathlib import Path

from PIL import ExifTags, Image

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import atomic_write
from vca_gen.runtime.storage.outputs import tag_of

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
LONGEST_SIDE = {"PNG": 2**31 - 1, "JPEG": 65_500, "WEBP": 16_383}


def picture_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise UserError(f"Cannot write a picture to {path}. Give a file name that ends in .png, .jpg or .webp.")
    return _FORMATS[path.suffix.lower()]


def exif_of(kind: str) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = tag_of(kind)
    return exif


def save_picture(image: Image.Image, path: Path, kind: str = "grid") -> None:
    with atomic_write(path) as scratch:
        image.save(scratch, picture_format(path), exif=exif_of(kind))
