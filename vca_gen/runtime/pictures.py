"""Our picture files. Each has a tag that says what kind of output it is."""

import itertools
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import atomic_write
from vca_gen.runtime.storage.outputs import Outputs, is_own, require_same_model, tag_of

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
LONGEST_SIDE = {"PNG": 2**31 - 1, "JPEG": 65_500, "WEBP": 16_383}


def picture_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise UserError(f"Cannot write a picture to {path}. Give a file name that ends in .png, .jpg or .webp.")
    return _FORMATS[path.suffix.lower()]


def exif_of(kind: str, origin: str | None = None) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = tag_of(kind)
    if origin:
        exif[ExifTags.Base.Model] = origin
    return exif


def save_picture(image: Image.Image, path: Path, kind: str = "grid", origin: str | None = None) -> None:
    """`origin` is that of the model whose work the picture shows."""
    with atomic_write(path) as scratch:
        image.save(scratch, picture_format(path), exif=exif_of(kind, origin))


def _origin_of(path: Path) -> str | None:
    with suppress(OSError), Image.open(path) as image:
        if image.format == "GIF":  # It has no EXIF, so its comment starts with the origin.
            return image.info.get("comment", b"").decode(errors="replace").partition(" ")[0]
        return image.getexif().get(ExifTags.Base.Model)
    return None


def claim_picture(outputs: Outputs, path: Path, kind: str, origin: str, is_asked_for: bool) -> Path:
    """Claims --out for a model's picture, and returns where to write it. It never replaces another model's. A name
    that was asked for is then refused, and the usual one gets a number."""
    first, numbers = path, itertools.count(2)
    while is_own(path, kind) and (recorded := _origin_of(path)) != origin:
        if is_asked_for:
            require_same_model(recorded, origin, path, "--out")
        path = first.with_stem(f"{first.stem}-{next(numbers)}")
    outputs.file(path, "--out", kind)
    return path
