"""The columns of a table that say which split each row is in."""

from vca_gen.data.labels.columns import SPLIT_COLUMNS, Fields, as_flag
from vca_gen.data.labels.layouts import SPLITS, split_named_by, words_of
from vca_gen.runtime.settings.names import folded

ALL_SPLITS = "all"
_CELLS_TRIED = 1000


def named_split_columns(fields: Fields) -> dict[str, list[str]]:
    """The cells of each column that has a name such as split, in lower case."""
    return {name: [str(cell).lower() for cell in fields[name]] for name in fields if folded(name) in SPLIT_COLUMNS}


def implied_splits(fields: Fields, class_column: str | None) -> list[str] | None:
    """Each row's split, from a column whose cells all name one, or from flags such as is_valid and is_test."""
    flags = {}
    for name in (name for name in fields if name != class_column):
        cells, words = fields[name], words_of(name)
        distinct = {str(cell).lower() for cell in cells[:: len(cells) // _CELLS_TRIED + 1]}
        is_a_flag = len(words) > 1 and words[0] == "is" and words[2:] in ([], ["image"], ["set"])
        if is_a_flag and words[1] in SPLITS and None not in map(as_flag, distinct):
            flags[words[1]] = list(map(as_flag, cells))
        elif distinct & {"train", "training"} and all(map(split_named_by, set(map(str, cells)))):
            return [str(cell).lower() for cell in cells]
    if not flags:
        return None
    unflagged = "test" if any(split.startswith("train") for split in flags) else "train"
    rows = zip(*flags.values(), strict=True)
    return [min((split for split, is_set in zip(flags, row, strict=True) if is_set), default=unflagged) for row in rows]
