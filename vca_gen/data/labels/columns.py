"""Picks a table's column of classes, of images or of splits. The table may be a label file, parquet or sidecars."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings.names import folded

log = logging.getLogger(__name__)
Fields = Mapping[str, Sequence[Any]]
"""For each column, one value for each image."""

# Each list is in order of preference, and spelt as `folded` normalises names.
IMAGE_COLUMNS = ("filename", "file", "image", "imageid", "imagename", "imagepath", "filepath", "path", "id", "name")
LABEL_COLUMNS = (
    "label", "labels", "finelabel", "class", "classname", "cls", "category", "synset", "target", "classid", "labelid",
    "labelname", "categoryid", "predictionstring",
)  # fmt: skip
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset")
INDEX_COLUMNS = ("", "unnamed0", "index", "indexlevel0")
_NEVER_CLASSES = {
    *IMAGE_COLUMNS, *SPLIT_COLUMNS, *INDEX_COLUMNS, "key", "url", "text", "caption", "prompt", "description", "note",
    "notes", "width", "height", "license", "licence", "source", "date",
} - {"name"}  # fmt: skip
# With more rows than this, a column in which no value repeats holds captions or ids.
_MOST_CLASSES_OF_ONE = 20


class NoLabelColumn(UserError):
    """Raised when no column of a table is named or marked as the class, and elimination does not leave just one."""


def column_among(columns: Collection[str], wanted: Sequence[str]) -> str | None:
    """The column that has the earliest of the wanted names."""
    return next((column for name in wanted for column in columns if folded(column) == name), None)


def asked_column(columns: Sequence[str], asked: str, flag: str, where: object) -> str:
    if asked in columns:
        return asked
    if (found := column_among(columns, [folded(asked)])) is None:
        raise UserError(
            f"{where} has no column '{asked}' for {flag}.{suggestion(asked, columns)} It has {_listed(columns)}."
        )
    return found


def _listed(columns: Collection[str]) -> str:
    return ", ".join(f"'{column}'" for column in columns) or "no other"


def group_alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = set(zip(map(str, first), map(str, second), strict=True))
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})


def _could_be_classes(column: str, values: Sequence[Any]) -> bool:
    if folded(column) in _NEVER_CLASSES:
        return False
    return len(values) <= _MOST_CLASSES_OF_ONE or len(set(map(str, values))) < len(values)


def label_column(fields: Fields, marked: Collection[str], where: object, by_elimination: bool) -> str:
    """The column of classes: one with a name such as `label`, else the marked one.

    Args:
        marked: The columns that the container itself marks as classes, such as parquet's ClassLabel columns.
        by_elimination: Whether a column that is neither may be taken when it is the only one left.
    """
    if named := column_among(fields, LABEL_COLUMNS):
        rivals = [each for each in fields if folded(each) in LABEL_COLUMNS or each in marked]
        differing = [each for each in rivals if each != named and not group_alike(fields[each], fields[named])]
        if differing:
            log.info(
                "The classes of %s come from '%s'. --label-column would take %s.", where, named, _listed(differing)
            )
        return named
    candidates = list(marked) or [column for column in fields if _could_be_classes(column, fields[column])]
    if len(candidates) == 1 and (marked or by_elimination):
        if not marked and len(fields) > 1:
            log.info("No column of %s is named as the class. '%s' is the only one that could be.", where, candidates[0])
        return candidates[0]
    raise NoLabelColumn(
        f"{where} does not say which column holds the classes. It has {_listed(candidates or fields)}. Name one with "
        "--label-column, or pass --labels none to go without."
    )


def as_flag(cell: Any) -> bool | None:
    """True for 1 or yes in any spelling, False for 0, -1, no or an empty cell, and None for anything else."""
    text = str("" if cell is None else cell).strip().lower()
    with suppress(ValueError):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(text))
    return {"true": True, "yes": True, "false": False, "no": False, "": False}.get(text)


def one_hot_classes(fields: Fields) -> list[str | None] | None:
    """Each row's class, where every class has a column of 0 and 1. It is None for a row without a single 1, and the
    result is None where most rows are so."""
    flags = {name: list(map(as_flag, cells)) for name, cells in fields.items()}
    columns = [name for name in flags if 5 * flags[name].count(None) <= len(flags[name])]
    classes: list[str | None] = []
    for row in zip(*(flags[name] for name in columns), strict=True):
        classes.append(columns[row.index(True)] if row.count(True) == 1 and None not in row else None)
    return classes if len(columns) > 1 and 2 * classes.count(None) < len(classes) else None
