"""Labels that stand in a file: a CSV, a text list, JSON lines or a dataset.json."""

import csv
import io
import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from vca_gen.data.classes import default_class_names
from vca_gen.data.listing import composed
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.limits import MOST_CLASSES

log = logging.getLogger(__name__)
_IMAGE_COLUMNS = ("filename", "file", "image", "imageid", "imagename", "imagepath", "filepath", "path", "id", "name")
LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "classname", "cls", "category", "synset", "target")
_KAGGLE_COLUMN = "predictionstring"
Row = tuple[str, Any]


class Labelling(NamedTuple):
    labels: np.ndarray
    class_names: list[str]
    named: bool


class NoLabelColumn(UserError):
    pass


def column_among(columns: Sequence[str], wanted: Sequence[str]) -> str | None:
    loosely = {re.sub("[^a-z]", "", column.lower()): column for column in columns}
    return next((loosely[name] for name in wanted if name in loosely), None)


def labelling_of(values: Sequence[Any], images: Sequence[str], where: object) -> Labelling:
    """Whole numbers are class indices. Anything else is a class's name, and names are numbered as folders are."""
    texts = [composed(str("" if value is None else value)).strip() for value in values]
    numbers = all(re.fullmatch(r"-?\d+(\.0*)?", text) for text in texts if text)
    for text, value, image in zip(texts, values, images, strict=True):
        if not text or isinstance(value, list | dict) or (numbers and not 0 <= float(text) < MOST_CLASSES):
            raise UserError(
                f"{where} gives {image} the label {value!r}, which is no class. Use a split that has labels, such as "
                "train or validation."
            )
    if numbers:
        labels = np.array([int(float(text)) for text in texts])
        return Labelling(labels, default_class_names(int(labels.max()) + 1), False)
    indices = {name: index for index, name in enumerate(sorted(set(texts)))}
    return Labelling(np.array([indices[text] for text in texts]), list(indices), True)


def _by_columns(records: list[dict[str, Any]], where: object) -> list[Row]:
    columns = list(records[0]) if records else []
    image, label = column_among(columns, _IMAGE_COLUMNS), column_among(columns, (*LABEL_COLUMNS, _KAGGLE_COLUMN))
    if not image or not label:
        raise NoLabelColumn(f"{where} needs a column such as file_name and one such as label. It has {columns}.")
    rows = [(str(record.get(image)), record.get(label)) for record in records]
    # Kaggle's ImageNet lists a synset and a box for each object, and the first is the image's class.
    return (
        [(name, str(value).partition(" ")[0]) for name, value in rows]
        if column_among([label], [_KAGGLE_COLUMN])
        else rows
    )


def _text_rows(text: str, where: object) -> list[Row]:
    lines = [line for line in io.StringIO(text, newline=None) if line.strip(" ,;\t\n")]
    delimiter = next((mark for mark in "\t;," if lines and mark in lines[-1] and mark in "".join(lines[:5])), None)
    if delimiter:
        table = [
            [cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
    else:
        table = [line.strip().rsplit(None, 1) for line in lines]
    for number, header in enumerate(table[:10]):  # A title may stand above it.
        if column_among(header, _IMAGE_COLUMNS) and len(header) > 1:
            return _by_columns(
                [dict(zip(header, row + [""] * len(header), strict=False)) for row in table[number + 1 :]], where
            )
    if not table or any(len(row) != 2 for row in table):
        raise UserError(
            f"{where} needs an image's name and its label on each line, or a header that names those columns."
        )
    return [(name, label) for name, label in table]


def rows_of(content: bytes, ending: str, where: object) -> list[Row] | None:
    """(image, label) pairs. None for a dataset.json that says that there are no labels."""
    try:
        text = content.decode("utf-8-sig")
        if ending == ".json":
            pairs = json.loads(text)["labels"]
            return None if pairs is None else [(str(name), label) for name, label in pairs]
        if ending == ".jsonl":
            return _by_columns([dict(json.loads(line)) for line in text.split("\n") if line.strip()], where)
        return _text_rows(text, where)
    except UserError:
        raise
    except UnicodeDecodeError:
        raise UserError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise UserError(f"{where} is not a list of images and labels ({type(error).__name__}: {error}).") from None


def labels_from(rows: list[Row], images: Sequence[str], where: object) -> Labelling:
    """A row may name its image by its path, its file name or that without the ending, as long as only one fits."""
    by_name: dict[str, list[int]] = defaultdict(list)
    for index, image in enumerate(map(composed, images)):
        for key in {image, PurePosixPath(image).name, PurePosixPath(image).stem}:
            by_name[key].append(index)
    found: dict[int, Any] = {}
    strays = []
    for name, label in rows:
        name = composed(name).replace("\\", "/").removeprefix("./")
        matches = by_name.get(name) or by_name.get(PurePosixPath(name).name, [])
        if len(matches) > 1:
            raise UserError(f"{name} in {where} could be {images[matches[0]]} or {images[matches[1]]}. Give its path.")
        if not matches:
            strays.append(name)
        elif found.setdefault(matches[0], label) != label:
            raise UserError(f"{where} gives {name} two labels, {found[matches[0]]} and {label}.")
    if lacking := [image for index, image in enumerate(images) if index not in found]:
        raise UserError(f"{where} has no label for {len(lacking)} image(s), such as {lacking[0]}.")
    if strays:
        log.warning("%s names %d image(s) that are not there, such as %s", where, len(strays), strays[0])
    return labelling_of([found[index] for index in range(len(images))], images, where)
