"""Image files as people have them, to clean pixels."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vca_gen.runtime.errors import UserError

# Just under the count at which Pillow starts to warn of a decompression bomb.
MOST_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ENDINGS = {f".{ending}" for ending in "jpg jpeg jfif png webp bmp gif tif tiff ppm pgm pbm avif".split()}  # noqa: SIM905


class BrokenImage(UserError):
    pass


def looks_like_image(path: str) -> bool:
    """By its ending, or else by its first bytes."""
    if os.path.splitext(path)[1].lower() in _ENDINGS:
        return True
    try:
        Image.open(path, formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # Pillow raises many kinds of error for damaged EXIF, and the pixels are still good.
        return image


def _eight_bit_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(path: Path | str, exif_rotate: bool = True) -> Image.Image:
    """8-bit RGB, with transparent parts laid over white."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return _eight_bit_rgb(_upright(image) if exif_rotate else image)
    except Image.DecompressionBombError:
        raise BrokenImage(f"{path} is past the limit of {MOST_PIXELS:,} pixels. Shrink it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BrokenImage(f"{path} cannot be read as an image ({error}). Replace it with a good image") from None


def centre_crop(image: Image.Image, size: int) -> Image.Image:
    """ADM's rule: halve by BOX while that leaves enough, resize the short side by BICUBIC, and cut out the centre."""
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    factor = size / min(image.size)
    image = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def to_array(image: Image.Image, size: int, channels: int) -> np.ndarray:
    """uint8 (channels, size, size)."""
    image = centre_crop(image, size)
    return np.atleast_3d(np.array(image.convert("L") if channels == 1 else image)).transpose(2, 0, 1)


def to_pil(pixels: Tensor) -> Image.Image:
    """From uint8 (channels, height, width)."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def to_bytes(images: Tensor) -> Tensor:
    """From [-1, 1], rounding half up as the original samplers do."""
    return (127.5 * images + 128).clamp(0, 255).to(torch.uint8)
