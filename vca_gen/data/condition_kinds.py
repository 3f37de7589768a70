"""The built-in conditions: a paired picture of the same name, and numeric columns of the label file."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from vca_gen.conditions.base import COLUMNS, IMAGE, Condition, register_condition
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.listing import composed
from vca_gen.data.sources.parquet import ParquetImages
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings import Settings, UserPath

_TRUTH_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


class PairedImageOptions(Settings):
    """The options of the paired pictures, which --condition-images sets."""

    folder: UserPath


class ColumnOptions(Settings):
    """The options of the numeric columns, which --condition-columns sets."""

    columns: list[str]


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(composed(name)).with_suffix("").parts


def _partners(targets: ImageSource, partners: ImageSource) -> list[int]:
    """For each target, the partner whose path is the same but for its extension. One path may lack leading folders."""
    by_path, by_tail = defaultdict(list), defaultdict(list)
    for index, parts in enumerate(map(_parts, partners.files)):
        by_path[parts].append(index)
        for start in range(len(parts)):
            by_tail[parts[start:]].append(index)
    taken: dict[int, str] = {}
    for name in targets.files:
        parts = _parts(name)
        candidates = [by_path.get(parts), by_tail.get(parts), *(by_path.get(parts[at:]) for at in range(len(parts)))]
        if not (found := next(filter(None, candidates), None)):
            raise UserError(f"{targets.root / name} has no picture of the same name in {partners.root}.")
        first, last = (partners.root / partners.files[found[at]] for at in (0, -1))
        if len(found) > 1:
            raise UserError(f"The partner of {targets.root / name} could be {first} or {last}. Remove one.")
        if (other := taken.setdefault(found[0], name)) != name:
            raise UserError(f"{first} could belong to {other} or to {name}. Give it the same folders as its image.")
    return list(taken)


@register_condition(IMAGE, PairedImageOptions)
class PairedImages(Condition):
    """For each image, the picture of the same name in another folder. A value is its index and its target's sides."""

    def __init__(self, options: PairedImageOptions) -> None:
        self.folder = options.folder

    def values(self, images: ImageSource) -> Sequence[Any]:
        if images.root.resolve() in self.folder.resolve().parents:
            raise UserError(f"--condition-images {self.folder} is inside {images.root}, so it would be trained on too.")
        if isinstance(images, ParquetImages):
            raise UserError(
                "--condition-images pairs images by their file names, which parquet's rows lack. Unpack them."
            )
        self._partners = open_images(self.folder, ReadConfig(exif_rotate=images.config.exif_rotate), by_class=False)
        self._partners.expect_any_order()
        values, own_sides = (
            list(zip(_partners(images, self._partners), images.all_sides(), strict=True)),
            self._partners.all_sides(),
        )
        for name, (index, sides) in zip(images.files, values, strict=True):
            if (own := own_sides[index]) is None:
                if not images.config.skip_broken:
                    self._partners.open(index)  # It raises, with the cause.
            # A smaller copy may have had each side rounded.
            elif sides and abs(own[0] * sides[1] - own[1] * sides[0]) >= max(*own, *sides):
                raise UserError(
                    f"{self.folder / self._partners.files[index]} is {own[0]}x{own[1]}, and {images.root / name} is "
                    f"{sides[0]}x{sides[1]}. A pair must have the same shape, or the crops would not match."
                )
        return values

    def convert(self, value: Any) -> Image.Image:
        index, sides = value
        image = self._partners.open(index)
        return image.resize(sides[::-1], Image.Resampling.BICUBIC) if sides else image

    def digests(self, values: Sequence[Any]) -> np.ndarray:
        return self._partners.digests[[index for index, _ in values]]


def as_number(cell: Any) -> float | None:
    """A cell's finite value, with true and yes as 1 and false and no as 0. None for anything else."""
    text = str(cell).strip().lower()
    try:
        number = _TRUTH_VALUES[text] if text in _TRUTH_VALUES else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and abs(number) < _LARGEST else None


@register_condition(COLUMNS, ColumnOptions)
class Columns(Condition):
    """Numeric columns of the label file. A value is one image's list of numbers."""

    def __init__(self, options: ColumnOptions) -> None:
        self.names = options.columns

    def values(self, images: ImageSource) -> Sequence[Any]:
        columns = []
        for name in self.names:
            cells = images.column(name)
            columns.append(numbers := list(map(as_number, cells)))
            if None in numbers:
                cell, image = cells[numbers.index(None)], images.root / images.files[numbers.index(None)]
                problem = "is blank" if cell is None or not str(cell).strip() else f"is '{cell}'"
                raise UserError(f"The '{name}' of {image} {problem}. A condition needs a number, such as 0.5.")
        return [list(row) for row in zip(*columns, strict=True)]

    def convert(self, value: Any) -> Any:
        return value
