"""A sheet of pictures with a caption under each."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import atomic_write

_SMALLEST_CELL, _GAP, _FONT_SIZE, _LINE = 84, 4, 12, 15


@functools.cache
def _font_for(text: str) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, or else an installed font that has all the text's characters."""
    from matplotlib import font_manager

    default = font_manager.findfont("DejaVu Sans")
    paths = (default, *sorted(font.fname for font in font_manager.fontManager.ttflist if "Last" not in font.name))
    covering = (path for path in paths if all(map(font_manager.get_font(path).get_char_index, map(ord, text))))
    return ImageFont.truetype(str(next(covering, default)), _FONT_SIZE)


def _wrapped(text: str, width: int) -> list[str]:
    """Up to three lines, broken at spaces where that is possible."""
    text = " ".join(text.split())
    font, lines = _font_for(text), [""]
    for character in text:
        if lines[-1] and font.getlength(lines[-1] + character) > width:
            head, space, rest = (lines[-1] + character).rpartition(" ")
            lines[-1:] = [head, rest] if space else [lines[-1], character]
        else:
            lines[-1] += character
    return lines if len(lines) <= 3 else [*lines[:2], lines[2][:-1] + "…"]


def draw_grid(images: Sequence[Image.Image], captions: Sequence[str], columns: int | None = None) -> Image.Image:
    """Small pictures are enlarged by a whole factor, so that their pixels stay sharp."""
    columns = min(columns or max(4, math.ceil(math.sqrt(len(images)))), len(images))
    zoom = math.ceil(_SMALLEST_CELL / images[0].width)
    width, height = images[0].width * zoom, images[0].height * zoom
    wrapped = [_wrapped(caption, width) if caption else [] for caption in captions]
    rows = [range(len(images))[start : start + columns] for start in range(0, len(images), columns)]
    heights = [height + _GAP + _LINE * max(len(wrapped[index]) for index in row) for row in rows]
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, sum(heights) + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for number, row in enumerate(rows):
        for column, index in enumerate(row):
            left, top = _GAP + column * (width + _GAP), _GAP + sum(heights[:number])
            sheet.paste(images[index].resize((width, height), Image.Resampling.NEAREST), (left, top))
            for offset, line in enumerate(wrapped[index]):
                pen.text((left + width / 2, top + height + 1 + offset * _LINE), line, "black", _font_for(line), "ma")
    return sheet


def picture_format(path: Path) -> str:
    formats = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
    if path.suffix.lower() not in formats or path.is_dir():
        raise UserError(f"Cannot write a picture to {path}. Give a file name that ends in .png, .jpg or .webp.")
    return formats[path.suffix.lower()]


def save_picture(image: Image.Image, path: Path) -> None:
    with atomic_write(path) as scratch:
        image.save(scratch, picture_format(path))
