"""Decodes image files of any common format to 8-bit RGB, and crops them."""

import functools
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.image_size import ImageSize, sides_of

log = logging.getLogger(__name__)
# Just under the count at which Pillow starts to warn of a decompression bomb.
MOST_PIXELS = 80_000_000
_MOST_RESIZED_ASPECT = 64
_QUARTER_TURNS = (5, 6, 7, 8)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ENDINGS = {f".{ending}" for ending in "jpg jpeg jfif png webp bmp gif tif tiff ppm pgm pbm avif".split()}  # noqa: SIM905
_UNREADABLE_ENDINGS = {
    f".{ending}"
    for ending in "heic heif hif jxl jp2 j2k psd tga exr hdr svg dcm dng cr2 cr3 nef arw orf raf rw2".split()  # noqa: SIM905
}


class BrokenImage(UserError):
    """An image that cannot be decoded, or is too large. --skip-broken passes over these."""


def is_unreadable_picture(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _UNREADABLE_ENDINGS


def has_picture_ending(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _ENDINGS


def looks_like_image(path: str) -> bool:
    """Whether a file is a readable image, judged by its extension, or else by its first bytes."""
    if has_picture_ending(path):
        return True
    if is_unreadable_picture(path):
        return False
    try:
        Image.open(path, formats=_FORMATS).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # Pillow raises many kinds of error for damaged EXIF, and the pixels are still good.
        return image


def _eight_bit_rgb(image: Image.Image, file_format: str | None) -> Image.Image:
    # Pillow stretches a 16-bit PGM to 65,535 and gives it the 32-bit mode.
    if image.mode == "F" or (image.mode == "I" and file_format != "PPM"):
        raise ValueError(f"its pixels are {'floats' if image.mode == 'F' else 'signed or 32-bit'}, of unknown range")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def upright_rgb(image: Image.Image) -> Image.Image:
    """An image in memory, converted as `open_image` converts a file."""
    try:
        return _eight_bit_rgb(_upright(image), image.format)
    except ValueError as error:
        raise BrokenImage(f"The picture cannot be read ({first_line(error)}). Convert it to 8 bits") from None


@functools.cache
def _warn_of_depth(folder: Path) -> None:
    log.warning(
        "%s has 16-bit images that use at most 12 bits, so they are read as nearly black. If they are 12-bit scans, "
        "stretch them to the full 16-bit range or save them as 8-bit.",
        folder,
    )


def open_image(
    path: Path | str, exif_rotate: bool = True, opener: Callable[[], IO[bytes]] | None = None
) -> Image.Image:
    """Opens an image as 8-bit RGB, with transparency laid over white. With `opener`, `path` is only for messages."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and there it mixes up a turned image's sides.
        with opener() if opener else open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            sixteen_bit = any(";16" in str(tile.args) for tile in image.tile)
            image.load()
            rgb = _eight_bit_rgb(_upright(image) if exif_rotate else image, image.format)
    except Image.DecompressionBombError:
        raise BrokenImage(f"{path} is past the limit of {MOST_PIXELS:,} pixels. Shrink it") from None
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        reason = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise BrokenImage(f"{path} cannot be read as an image ({reason}). Replace it with a good image") from None
    if sixteen_bit and np.asarray(rgb).max() <= 4095 / 255:
        _warn_of_depth(Path(path).parent)
    return rgb


def upright_sides(opener: Callable[[], IO[bytes]], exif_rotate: bool = True) -> tuple[int, int] | None:
    """The height and width that `open_image` would give, from the file's header. None if it cannot be read."""
    with suppress(Exception), opener() as file, Image.open(file, formats=_FORMATS) as image:
        height, width = image.height, image.width
        # Pillow turns a TIFF by itself. A PNG's own getexif would decode all of its pixels.
        if exif_rotate and image.format != "TIFF":
            with suppress(Exception):
                if Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
                    return width, height
        return height, width
    return None


def centre_crop(image: Image.Image, size: ImageSize) -> Image.Image:
    """ADM's rule: halve by BOX while that leaves enough, resize by BICUBIC to just cover `size`, and cut the centre."""
    rows, columns = sides_of(size)
    while image.height >= 2 * rows and image.width >= 2 * columns:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    factor = max(rows / image.height, columns / image.width)
    width, height = round(image.width * factor), round(image.height * factor)
    left, top = (width - columns) // 2, (height - rows) // 2
    right, bottom = left + columns, top + rows
    if width * height <= _MOST_RESIZED_ASPECT * rows * columns:
        return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, right, bottom))
    # Resizing only the centre of a thin image gives the same pixels up to rounding, and spares gigabytes.
    across, down = image.width / width, image.height / height
    box = left * across, top * down, min(image.width, right * across), min(image.height, bottom * down)
    return image.resize((columns, rows), Image.Resampling.BICUBIC, box)


def to_array(image: Image.Image, size: ImageSize, channels: int) -> np.ndarray:
    """The image's centre crop, as uint8 (channels, height, width)."""
    image = centre_crop(image, size)
    return np.atleast_3d(np.array(image.convert("L") if channels == 1 else image)).transpose(2, 0, 1)


def to_pil(pixels: Tensor) -> Image.Image:
    """A PIL image from uint8 (channels, height, width)."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())
