"""Turns one column's values into class labels, and refuses values that are no classes."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from vca_gen.data.labels.classes import default_class_names
from vca_gen.data.sources.listing import composed
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.limits import MOST_CLASSES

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


def _several_labels(text: str, names: Collection[str]) -> bool:
    """Whether a name is a list of other labels. With a space or the like between them, all must be labels."""
    if any(part.strip(" (){}'\"") in names for part in re.split("[;|,]", text) if part != text):
        return True
    splittings = (re.split(between, text) for between in (r"\s*[:+/&]\s*", r"\s+"))
    return any(len(parts) > 1 and all(part in names for part in parts) for parts in splittings)


def _why_no_name(text: str, names: Collection[str], words: Sequence[str]) -> str | None:
    """Why a label that would be a class's name may not be meant as one. `words` are those that are no numbers."""
    if text in ("NA", "NULL", "Null", "null", "?", "-") or (words == [text] and len(names) > 1):
        return "which may stand for a missing one. Give every image a label"
    if len(text) > 1 and text != text.lower() and text.lower() in names:
        return f"which may be '{text.lower()}' in other letters. Spell each class in one way"
    if _several_labels(text, names):
        return "which may be several labels. An image has one class, and --condition-columns takes further labels"
    return None


def labelling_of(values: Sequence[Any], images: Sequence[str], where: object, literal: bool = False) -> Labelling:
    """Labels from a column's values. Whole numbers are class indices. Others are names, numbered in sorted order.

    Under `literal`, a name is not questioned.
    """
    texts = [
        composed("" if value is None or isinstance(value, list | dict) else str(value)).strip() for value in values
    ]
    distinct = dict.fromkeys(texts)
    if all(map(_WHOLE.fullmatch, distinct)) and set(map(_as_index, distinct)) == {-1, 1}:
        return Labelling(np.array([int(_as_index(text) > 0) for text in texts]), ["-1", "1"], True)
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
        for text in words:
            if not literal and (doubt := _why_no_name(text, distinct, words)):
                raise UserError(
                    f"{where} gives {images[texts.index(text)]} the label '{text}', {doubt}. If it is a class's name, "
                    "pass --literal-labels."
                )
        names = sorted(distinct)
        indices = {name: index for index, name in enumerate(names)}
    return Labelling(np.array([indices[text] for text in texts]), names, not all_numbers)


def are_quantities(values: Sequence[Any]) -> bool:
    """Whether a column is all numbers, of which some are negative or fractions."""
    distinct = {str(value).strip() for value in values}
    return all(map(_NUMBER.fullmatch, distinct)) and any(
        text.startswith("-") or not _WHOLE.fullmatch(text) for text in distinct
    )
