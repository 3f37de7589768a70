"""A sheet of pictures with a caption under each."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import LONGEST_SIDE, picture_format
from vca_gen.runtime.plots import load_matplotlib

USUAL_GAP = 4
_SMALLEST_CELL = 84
_FONT_SIZE, _LINE = 12, 15
_MOST_PIXELS = 4 * 10**9


@functools.cache
def _font_for(text: str) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu Sans, or else an installed font that has all the text's characters."""
    load_matplotlib()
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


class _Layout:
    """Where a grid's pictures and captions go, in pixels. Sizes are (width, height)."""

    def __init__(self, size: tuple[int, int], captions: Sequence[str], columns: int | None, gap: int) -> None:
        self.columns = min(columns or max(4, math.ceil(math.sqrt(len(captions)))), len(captions))
        zoom = math.ceil(_SMALLEST_CELL / size[0]) if any(captions) else 1
        width, height = self.cell_size = size[0] * zoom, size[1] * zoom
        self.lines = {caption: _wrapped(caption, width) if caption else [] for caption in set(captions)}
        self.tops = [gap]
        for start in range(0, len(captions), self.columns):
            most_lines = max(len(self.lines[caption]) for caption in captions[start : start + self.columns])
            self.tops.append(self.tops[-1] + height + _LINE * most_lines + gap)
        self.sheet_size = self.columns * (width + gap) + gap, self.tops[-1]


def check_grid(
    size: tuple[int, int], captions: Sequence[str], columns: int | None, path: Path, gap: int = USUAL_GAP
) -> None:
    """Raises if the grid would be too large to save, so that this is known before any sampling."""
    width, height = _Layout(size, captions, columns, gap).sheet_size
    longest = LONGEST_SIDE[picture_format(path)]
    if width * height > _MOST_PIXELS:
        raise UserError(
            f"The grid would have {width * height:,} pixels, and the limit is {_MOST_PIXELS:,}. Draw fewer images, or "
            "write them with vca-gen evaluate --sample-dir."
        )
    if max(width, height) > longest:
        raise UserError(
            f"The grid would be {width:,} x {height:,} pixels, and {picture_format(path)} takes {longest:,} a side. "
            "Change --columns, or give an --out that ends in .png."
        )


def draw_grid(
    images: Sequence[Image.Image], captions: Sequence[str], columns: int | None = None, gap: int = USUAL_GAP
) -> Image.Image:
    """A grid of the images, `gap` pixels apart. To fit captions, small ones are enlarged by a whole factor."""
    layout = _Layout(images[0].size, captions, columns, gap)
    width, height = layout.cell_size
    sheet = Image.new("RGB", layout.sheet_size, "white")
    pen = ImageDraw.Draw(sheet)
    for index, caption in enumerate(captions):
        row, column = divmod(index, layout.columns)
        left, top = gap + column * (width + gap), layout.tops[row]
        sheet.paste(images[index].resize(layout.cell_size, Image.Resampling.NEAREST), (left, top))
        for offset, line in enumerate(layout.lines[caption]):
            pen.text((left + width / 2, top + height + 1 + offset * _LINE), line, "black", _font_for(line), "ma")
    return sheet
