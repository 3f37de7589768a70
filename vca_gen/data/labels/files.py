"""Reads a label file as a table. docs/data.md lists the forms."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vca_gen.data.images import has_picture_ending
from vca_gen.data.labels.columns import (
    IMAGE_COLUMNS,
    INDEX_COLUMNS,
    LABEL_COLUMNS,
    Fields,
    asked_column,
    column_among,
)
from vca_gen.data.labels.rows import ImageNames
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.names import folded

_DELIMITERS = "\t;,"
_MOST_TITLE_LINES, _LINES_SNIFFED = 10, 50


class LabelTable(NamedTuple):
    """The cells of a label file, of parquet shards or of sidecars, by column."""

    where: object
    fields: Fields
    """The columns, but for that of the images. Where a file has no header they are named by their numbers, from 1."""
    names: list[str] | None = None
    """The image that each row is about. None where the rows are the container's images, in its own order."""
    has_header: bool = True
    class_lists: Mapping[str, list[str]] = {}
    """For each column that the container marks as a class, the names that its numbers stand for."""
    beats_folders: bool = True
    """False for fields that are read only where the paths give no classes."""
    unlabelled: bool = False
    """Whether the file says that there are no labels, as a dataset.json can."""

    def likely_classes(self) -> Fields:
        """The columns that may hold the class.

        With no header, a single column of names among columns of numbers, such as a box's, is the class.
        """
        if self.has_header:
            return self.fields
        worded = {name: cells for name, cells in self.fields.items() if re.search(r"[^-\d.]", "".join(map(str, cells)))}
        return worded if len(worded) == 1 else self.fields


def _image_column(fields: dict[str, list[Any]], images: ImageNames, where: object) -> str:
    """The column that names the most images. Names with an extension win, since a row index could match bare ones."""
    heads = {name: list(map(str, cells[:_LINES_SNIFFED])) for name, cells in fields.items()}
    found = {name: sum(bool(images.places_of(cell)) for cell in set(cells)) for name, cells in heads.items()}
    best = [name for name in heads if found[name] == max(found.values()) > 0]
    whole_names = [name for name in best or heads if any(map(has_picture_ending, heads[name]))]
    best = whole_names or [name for name in best if folded(name) not in INDEX_COLUMNS] or best
    if named := column_among(best or fields, IMAGE_COLUMNS):
        return named
    if len({str([images.places_of(cell) for cell in heads[name]]) for name in best}) == 1:
        return best[0]
    raise UserError(
        f"{where} does not say which column names these images. It has {list(fields)}. Give --image-column."
    )


def _table_of(records: list[dict[str, Any]], asked: str | None, images: ImageNames, where: object) -> LabelTable:
    columns = list(dict.fromkeys(column for record in records for column in record))
    fields = {column: [record.get(column) for record in records] for column in columns}
    chosen = asked_column(columns, asked, "--image-column", where) if asked else _image_column(fields, images, where)
    names = list(map(str, fields.pop(chosen)))
    return LabelTable(where, fields, names)


def _first_row_of_data(rows: list[list[str]], headings: set[str], images: ImageNames, where: object) -> int:
    """The index of the first data row: the one after a header with an image column, or the first with an image."""
    for number, row in enumerate(rows):
        # After a heading, a cell such as 0 is a class's column, though an image may have that name too.
        if (
            len(row) > 1
            and (row[0] in images or folded(row[0]) not in headings)
            and any(cell in images for cell in row)
        ):
            return number
        if sum(map(bool, row)) > 1 and any(folded(cell) in headings for cell in row):
            return number + 1
    raise UserError(f"{where} needs an image's name and its label on each line. It names none of these images.")


def _split_into_cells(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == " ":
        if lines and has_picture_ending(lines[-1].split()[0]):
            return [line.split() for line in lines]
        return [line.strip().rsplit(None, 1) for line in lines]  # A name may hold spaces, and a label may not.
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    if delimiter == ";":  # Spreadsheets write these where the comma is the decimal mark.
        rows = [[re.sub(r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2", cell) for cell in row] for row in rows]
    return rows


def _check_row_lengths(first: list[str], rows: list[list[str]], where: object) -> None:
    """Raises unless each row has as many cells as the first line, apart from empty ones at the end of either."""
    named = max((place + 1 for place, cell in enumerate(first) if cell), default=0)
    for row in rows:
        if len(row) < named or any(row[len(first) :]):
            raise UserError(
                f"{where} starts with {len(first)} columns, and the row of {row[0]} has {len(row)} cells, so a value "
                "could land in the wrong column. Name every column, and quote any cell that holds the delimiter."
            )


def _with_the_first_column_named(
    header: list[str], rows: list[list[str]], headings: set[str], where: object, delimiter: str
) -> list[str]:
    """The header, moved on by one where it lacks the column of names, as that of CelebA's attributes does."""
    if re.fullmatch(r"Unnamed: \d+", header[-1]):  # What pandas calls the column that such a header leaves over.
        header = [*header[:-1], ""]
    has_an_index = not header[0] and all(len(row) > 1 and has_picture_ending(row[1]) for row in rows)
    if has_an_index and not header[-1] and len(header) > 3:
        return ["", *_with_the_first_column_named(header[1:], [row[1:] for row in rows], headings, where, delimiter)]
    named = header[: max(place + 1 for place, cell in enumerate(header) if cell)]
    has_a_cell_more = all(any(row[len(named) : len(named) + 1]) and not any(row[len(named) + 1 :]) for row in rows)
    if not has_a_cell_more or not named[0] or any(folded(cell) in headings for cell in named):
        return header
    cells = {cell for row in rows for cell in row[1:]} - {""}
    ends_in_a_delimiter = len(header) > len(named)
    if delimiter == " " or cells <= {"1", "-1"} or (ends_in_a_delimiter and cells <= {"1", "0"}):
        return ["file", *named]
    raise UserError(
        f"The header of {where} names {len(named)} columns and its rows fill {len(named) + 1}, so a value could land "
        "in the wrong column. Name every column."
    )


def _delimiter_of(lines: list[str], headings: set[str], images: ImageNames) -> str:
    """A tab, a semicolon or a comma, or else a space. `headings` are the names that the column of images may have."""
    sample = lines[:_LINES_SNIFFED]
    # A title may stand above the table, and would mislead the sniffer.
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        cells = [cell.strip(' "\n') for cell in re.split(f"[{_DELIMITERS}]", line)]
        if len(cells) < 2:
            continue
        if any(folded(cell) in (*headings, *LABEL_COLUMNS) for cell in cells):
            sample = [line]  # A header has no notes and no ragged end, so it shows the delimiter best.
            break
        if any(cell in images for cell in cells):
            sample = lines[number : number + _LINES_SNIFFED]
            break
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff("".join(sample), _DELIMITERS).delimiter
    except csv.Error:
        return " "


def _read_text(text: str, asked: str | None, images: ImageNames, where: object) -> LabelTable:
    lines = [line for line in io.StringIO(text, newline=None) if line.strip(f' "\n{_DELIMITERS}')]
    headings = {*IMAGE_COLUMNS, folded(asked or "file")}
    delimiter = _delimiter_of(lines, headings, images)
    if lines and lines[0].startswith("# ") and folded(re.split(r"[\s,;]", lines[0][2:])[0]) in headings:
        lines[0] = lines[0][2:]  # NumPy writes a header as a comment.
    rows = _split_into_cells(lines, delimiter)
    start = _first_row_of_data(rows, headings, images, where)
    if start == len(rows):
        raise UserError(f"{where} has a header and no rows.")
    has_header = start > 0 and sum(map(bool, rows[start - 1])) > 1
    header = rows[start - 1] if has_header else [str(number + 1) for number in range(len(rows[start]))]
    if has_header:
        header = _with_the_first_column_named(header, rows[start:], headings, where, delimiter)
    _check_row_lengths(header if has_header else rows[start], rows[start:], where)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{where} has two columns named '{repeated[0]}'. Rename one.")
    records = [dict(zip(header, row + [""] * len(header), strict=False)) for row in rows[start:]]
    table = _table_of(records, asked, images, where)
    fields = {name: cells for name, cells in table.fields.items() if name or any(cells)}
    return LabelTable(where, fields, table.names, has_header)


def read_table(content: bytes, where: Path, images: Sequence[str] = (), image_column: str | None = None) -> LabelTable:
    """Parses a label file by the extension of `where`, which may be a path inside an archive."""
    names, ending = ImageNames(images), where.suffix.lower()
    try:
        if ending == ".parquet":
            from pyarrow import parquet

            return _table_of(parquet.read_table(io.BytesIO(content)).to_pylist(), image_column, names, where)
        text = content.decode("utf-8-sig")
        if ending == ".json":
            if (pairs := json.loads(text)["labels"]) is None:
                return LabelTable(where, {}, unlabelled=True)
            return LabelTable(where, {"label": [label for _, label in pairs]}, [str(name) for name, _ in pairs])
        if ending == ".jsonl":
            records = [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
            return _table_of(records, image_column, names, where)
        return _read_text(text, image_column, names, where)
    except UserError:
        raise
    except UnicodeDecodeError:
        raise UserError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise UserError(f"{where} is not a list of images and labels ({type(error).__name__}: {error}).") from None


def class_cells(column: str, cells: Sequence[Any]) -> Sequence[Any]:
    """A column's class values.

    Kaggle's ImageNet lists a synset and a box for each object, and the first synset is the image's class.
    """
    return [str(cell).partition(" ")[0] for cell in cells] if folded(column) == "predictionstring" else cells
