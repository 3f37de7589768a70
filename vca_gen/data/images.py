"""Decodes image files of any common format to 8-bit RGB, and crops them."""

import functools
import io
import mimetypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps, ImageSequence

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.settings.image_size import ImageSize, sides_of

if TYPE_CHECKING:  # The decoding processes import this file, and would take seconds longer to start with torch.
    from torch import Tensor

# Just under the count at which Pillow starts to warn of a decompression bomb.
MOST_PIXELS = 80_000_000
FULL_RANGE = 65_535
"""The white level under which an image of 8 or 16 bits is read over its format's whole range."""
_MOST_RESIZED_ASPECT = 64
_NEARLY_WHITE = 235
_QUARTER_TURNS = (5, 6, 7, 8)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ENDINGS = {f".{ending}" for ending in "jpg jpeg jpe jfif pnm png webp bmp gif tif tiff ppm pgm pbm avif".split()}  # noqa: SIM905
_UNREADABLE_ENDINGS = {
    f".{ending}"
    for kind in ("heic heif hif jxl jp2 j2k psd xcf tga pcx dds qoi exr hdr svg dcm", "dng cr2 cr3 nef arw orf raf rw2")
    for ending in kind.split()
}


class BrokenImage(UserError):
    """An image that cannot be decoded, or is too large. --skip-broken passes over these."""


class Decoding(NamedTuple):
    """The settings that change which pixels are read from a file."""

    exif_rotate: bool = True
    white_level: int = FULL_RANGE
    colour_profiles: bool = True


USUAL_DECODING = Decoding()


def is_unreadable_picture(name: str) -> bool:
    ending = os.path.splitext(name)[1].lower()
    is_picture = ending in _UNREADABLE_ENDINGS or mimetypes.types_map.get(ending, "").startswith("image/")
    return is_picture and ending not in _ENDINGS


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


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, whose pixels must not be rounded anew, and for a profile that is damaged or is of another
    mode, which viewers ignore too."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            # Its cache of the last pixel would be shared between threads.
            srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
            return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    return None


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    colours = image if image.mode == "CMYK" else image.convert("RGB")
    if profile and profile[16:20] == b"GRAY" and image.mode == "L":  # Its header names the colour space there.
        colours = image
    transform = _to_srgb(profile, colours.mode) if profile else None
    if transform:
        return transform.apply(colours)
    return colours if colours.mode == "RGB" else image.convert("RGB")


def _background_for(colours: Image.Image, opacity: Image.Image) -> str:
    """White, unless the picture is mostly white up to its outline, and so would vanish on it."""
    is_visible, is_white = np.asarray(opacity) > 0, np.asarray(colours).min(axis=2) >= _NEARLY_WHITE
    if is_visible.any() and is_white[is_visible].mean() > 0.5:
        is_outline = is_visible & (np.asarray(opacity.filter(ImageFilter.MinFilter(3))) < 255)
        if is_outline.any() and is_white[is_outline].mean() > 0.75:
            return "black"
    return "white"


def _eight_bit_rgb(image: Image.Image, file_format: str | None, decoding: Decoding) -> Image.Image:
    # Pillow stretches a 16-bit PGM to 65,535 and gives it the 32-bit mode.
    if image.mode == "F" or (image.mode == "I" and file_format != "PPM"):
        raise ValueError(f"its pixels are {'floats' if image.mode == 'F' else 'signed or 32-bit'}, of unknown range")
    if image.mode.startswith("I"):
        return _stretched(image, decoding.white_level).convert("RGB")
    profile = image.info.get("icc_profile") if decoding.colour_profiles else None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        layer, opacity = _in_srgb(image, profile), image.getchannel("A")
        background = Image.new("RGBA", image.size, _background_for(layer, opacity))
        layer.putalpha(opacity)
        rgb = Image.alpha_composite(background, layer).convert("RGB")
    else:
        rgb = _in_srgb(image, profile)
    if decoding.white_level < 255:
        rgb = _stretched(rgb, decoding.white_level)
    rgb.info = {}  # So that no later step turns it by an EXIF tag, or applies its profile again.
    return rgb


def _stretched(image: Image.Image, white_level: int) -> Image.Image:
    return Image.fromarray((np.asarray(image) / (white_level / 255)).round().clip(max=255).astype(np.uint8))


def upright_rgb(image: Image.Image, decoding: Decoding = USUAL_DECODING) -> Image.Image:
    """An image in memory, converted as `open_image` converts a file."""
    try:
        return _eight_bit_rgb(_upright(image), image.format, decoding)
    except ValueError as error:
        raise BrokenImage(f"The picture cannot be read ({first_line(error)}). Convert it to 8 bits") from None


def open_image(
    path: Path | str,
    decoding: Decoding = USUAL_DECODING,
    opener: Callable[[], IO[bytes]] | None = None,
    least_side: int | None = None,
) -> Image.Image:
    """Opens an image as 8-bit sRGB, with transparency laid over a background. With `opener`, `path` only names it.

    With `least_side`, a JPEG may come out smaller, down to that size, which is far quicker.
    """
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and there it mixes up a turned image's sides.
        with opener() if opener else open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if 255 <= decoding.white_level < FULL_RANGE and _is_sixteen_bit(image) and not image.mode.startswith("I"):
                raise ValueError("a white level needs grey pixels, and it has 16-bit colour")
            if least_side:
                image.draft(None, (least_side, least_side))
            image.load()
            return _eight_bit_rgb(_upright(image) if decoding.exif_rotate else image, image.format, decoding)
    except Image.DecompressionBombError:
        raise BrokenImage(f"{path} is past the limit of {MOST_PIXELS:,} pixels. Shrink it") from None
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        reason = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise BrokenImage(f"{path} cannot be read as an image ({reason}). Replace it with a good image") from None


def _is_sixteen_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I") or any(";16B" in str(tile.args) for tile in getattr(image, "tile", ()))


class Header(NamedTuple):
    """What an image says of itself before it is decoded. The sides are those of its stored pixels."""

    height: int
    width: int
    orientation: int
    """Its EXIF orientation, where 1 is upright."""
    is_sixteen_bit: bool
    has_colour_channels: bool
    pages: int
    """The pages of a TIFF that have its size. A smaller one is only a preview."""
    frames: int
    """Those of an animation."""
    is_our_figure: bool

    @classmethod
    def of(cls, image: Image.Image) -> "Header":
        height, width, orientation, software = image.height, image.width, 1, ""
        with suppress(Exception):  # Damaged EXIF counts as none. A PNG's own getexif would decode all of its pixels.
            exif = Image.Image.getexif(image)
            orientation, software = exif.get(ExifTags.Base.Orientation, 1), str(exif.get(ExifTags.Base.Software))
        if image.format == "TIFF" or orientation not in range(1, 9):  # Pillow turns a TIFF by itself.
            orientation = 1
        is_sixteen_bit, has_colour_channels, pages = _is_sixteen_bit(image), Image.getmodebase(image.mode) != "L", 1
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            present = image.tell()
            pages = sum(page.size == (width, height) for page in ImageSequence.Iterator(image))
            image.seek(present)
        frames = getattr(image, "n_frames", 1) if image.format in ("GIF", "WEBP", "PNG", "AVIF") else 1
        is_our_figure = software.startswith("vca-gen ") and not software.endswith(" image")
        return cls(height, width, orientation, is_sixteen_bit, has_colour_channels, pages, frames, is_our_figure)

    def sides(self, turned: bool = True) -> tuple[int, int]:
        """The height and the width, once it is upright if it is `turned`."""
        if turned and self.orientation in _QUARTER_TURNS:
            return self.width, self.height
        return self.height, self.width


def image_header(opener: Callable[[], IO[bytes]]) -> Header | None:
    """None if the file cannot be read."""
    with suppress(Exception), opener() as file, Image.open(file, formats=_FORMATS) as image:
        return Header.of(image)
    return None


def has_content(opener: Callable[[], IO[bytes]]) -> bool:
    """Whether a file, as it is stored, holds more than one flat colour in any channel or frame."""
    with suppress(Exception), opener() as file, Image.open(file, formats=_FORMATS) as image:
        for frame in ImageSequence.Iterator(image):
            values = np.asarray(frame)
            if (values != values[0, 0]).any():
                return True
    return False


def levels_used(opener: Callable[[], IO[bytes]]) -> tuple[int, int]:
    """The least and the largest value that a file stores, in its own 8 or 16 bits, or zeros if it cannot be read.

    Full white does not count, since it also marks a mask's void and a sensor's hot pixels.
    """
    with suppress(Exception), opener() as file, Image.open(file, formats=_FORMATS) as image:
        full = FULL_RANGE if _is_sixteen_bit(image) else 255
        if image.mode.startswith("I"):
            values = np.asarray(image)
        else:  # Of 16-bit colour, Pillow gives only the upper bytes.
            values = np.asarray(image.convert("RGB"), np.int32) * (full // 255)
        return int(values.min()), int(values.max(where=values < full, initial=0))
    return 0, 0


def orientation_of_partner(photo: Header, partner: Header) -> int | None:
    """The EXIF orientation to turn a mask or paired picture by, so that it lies on its upright photograph.

    One with no rotation of its own may have been made from the stored pixels or from the upright ones. Its shape tells
    which only after a quarter turn of an oblong. Otherwise this gives None.
    """
    if photo.orientation == 1 or partner.orientation != 1:
        return 1
    if photo.sides() == photo.sides(turned=False):
        return None
    is_as_stored = (partner.height > partner.width) == (photo.height > photo.width)
    return photo.orientation if is_as_stored else 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """The image, turned as that EXIF orientation says."""
    if orientation == 1:
        return image
    image = image.copy()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return _upright(image)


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


def to_pil(pixels: "Tensor") -> Image.Image:
    """A PIL image from uint8 (channels, height, width)."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())
