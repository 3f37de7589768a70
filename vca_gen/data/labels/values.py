"""Turns one column's values into class labels, and refuses values that are no classes."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vca_gen.data.labels.classes import default_class_names
from vca_gen.data.sources.listing import composed
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.limits import MOST_CLASSES

log = logging.getLogger(__name__)
_WHOLE = re.compile(r"[-+]?\d+([.,]0*)?")
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?%?|inf)", re.I)
_MISSING = {"", "nan", "n/a", "#n/a", "<na>", "#value!", "#ref!", "#div/0!"}
# These mean a missing value only among numbers. Among names, each could be a real class.
_MISSING_AMONG_NUMBERS = {"na", "null", "none", "nil", "missing", "?", "-", "."}


class Labelling(NamedTuple):
    """Each image's class."""

    labels: np.ndarray
    """An index into `class_names` for each image."""
    class_names: list[str]
    named: bool
    """False where the class names are placeholders, so that only their order means anything."""


def _why_no_class(text: str, all_numbers: bool, mostly_numbers: bool) -> str | None:
    if text.lower() in _MISSING or (all_numbers and text.lower() in _MISSING_AMONG_NUMBERS):
        return "Give every image a label"
    if text.startswith("[") and text.endswith("]"):
        return "Each image has one class, and this is a list"
    if (all_numbers or mostly_numbers) and _NUMBER.fullmatch(text) and not _WHOLE.fullmatch(text):
        return "A class is a name or a whole number"
    if all_numbers and not 0 <= _as_index(text) < MOST_CLASSES:
        return f"Classes count from 0 up to {MOST_CLASSES:,}. Use a split that has labels, such as train or validation"
    return None


def _as_index(text: str) -> int:
    return int(re.split("[.,]", text)[0])


def labelling_of(values: Sequence[Any], images: Sequence[str], where: object) -> Labelling:
    """Labels from a column's values. Whole numbers are class indices. Others are names, numbered in sorted order."""
    texts = [
        composed("" if value is None or isinstance(value, list | dict) else str(value)).strip() for value in values
    ]
    distinct = dict.fromkeys(texts)
    words = [text for text in distinct if not _NUMBER.fullmatch(text)]
    all_numbers = len(words) < len(distinct) and {word.lower() for word in words} <= _MISSING | _MISSING_AMONG_NUMBERS
    for text in distinct:
        if mend := _why_no_class(text, all_numbers, 2 * len(words) < len(distinct)):
            at = texts.index(text)
            raise UserError(f"{where} gives {images[at]} the label {values[at]!r}, which is no class. {mend}.")
    if all_numbers:
        indices = {text: _as_index(text) for text in distinct}
        names = default_class_names(max(indices.values()) + 1)
    else:
        names = sorted(distinct)
        indices = {name: index for index, name in enumerate(names)}
        odd = [word for word in words if word in ("NA", "NULL", "null", "?")]
        if len(words) == 1 and len(distinct) > 1:  # One word among numbers.
            odd = words
        if odd:
            at = texts.index(odd[0])
            log.warning("%s gives %s the label '%s', which is taken for a class's name.", where, images[at], odd[0])
    return Labelling(np.array([indices[text] for text in texts]), names, not all_numbers)
