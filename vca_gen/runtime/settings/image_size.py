"""An image's size in pixels: a whole number for a square, or text such as 256x384, which is height by width.

Each size has one spelling, so sizes can be compared, stored as JSON and shown as they are.
"""

import functools
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter

from vca_gen.runtime.settings.limits import MOST_IMAGE_SIDE, ImageSide

_SIDE = TypeAdapter(ImageSide)


def size_of(height: int, width: int) -> int | str:
    return height if height == width else f"{height}x{width}"


@functools.cache
def sides_of(size: int | str) -> tuple[int, int]:
    """The height and the width."""
    height, _, width = str(size).partition("x")
    return int(height), int(width or height)


def _as_size(value: Any) -> int | str:
    sides = re.split(r"[xX\N{MULTIPLICATION SIGN}]", value) if isinstance(value, str) else value
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if len(sides) in (1, 2):
        with suppress(ValueError):
            return size_of(_SIDE.validate_python(sides[0]), _SIDE.validate_python(sides[-1]))
    raise ValueError(
        f"give one side, or a height and a width, as in 256x384. For a side, the limit is {MOST_IMAGE_SIDE:,}"
    )


ImageSize = Annotated[int | str, BeforeValidator(_as_size)]
