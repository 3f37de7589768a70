"""The one table of figures, as Markdown, CSV or LaTeX. In each, a user's text stays text."""

import csv
import html
import io
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vca_gen.runtime.storage.files import write_text
from vca_gen.runtime.storage.outputs import TABLE_MARK, mark_from_beside

_LATEX_WORDS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
}  # fmt: skip


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


class Figure(NamedTuple):
    """A measured value, with its standard deviation over seeds where there were several."""

    value: float
    spread: float | None = None

    @classmethod
    def over(cls, values: Sequence[float]) -> "Figure":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def text(self, plus_minus: str = " ± ") -> str:
        """The value to four digits, and the deviation to the same decimal place."""
        if 0 < abs(self.value) < 1e-4:
            return plus_minus.join(f"{each:.3g}" for each in self if each is not None)
        places = 0
        if 0 < abs(self.value) < math.inf:
            places = min(6, max(0, 3 - math.floor(math.log10(abs(self.value)))))
        return plus_minus.join(f"{each:.{places}f}" for each in self if each is not None)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&$~]", r"\\\g<0>", text)


def _latex_text(text: str) -> str:
    text = re.sub(r"[\\~^<>|\[\]*`&%$#_{}]", lambda found: _LATEX_WORDS.get(found[0], f"\\{found[0]}"), text)
    return re.sub("-(?=-)", "-{}", text)  # Two hyphens would become a dash.


def _csv_text(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


Row = dict[str, Any]
"""Cells by their columns' titles. A cell is text, a number, a `Figure`, or None."""


def _cell(value: Any, escaped: Callable[[str], str], plus_minus: str = " ± ") -> str:
    if value is None:
        return ""
    if isinstance(value, Figure):
        return value.text(plus_minus)
    if isinstance(value, str):
        return escaped(" ".join(value.split()))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _latex_line(cells: Iterable[Any]) -> str:
    texts = []
    for cell in cells:
        text = _cell(cell, _latex_text, r" $\pm$ ")
        texts.append(text if isinstance(cell, str) else re.sub("^-", "$-$", text))
    return " & ".join(texts) + r" \\"


class Table(NamedTuple):
    """Rows that all have the same columns, and the notes that go under them."""

    rows: Sequence[Row]
    notes: Sequence[str] = ()

    def as_text(self, escaped: Callable[[str], str] = str) -> str:
        """The table for a terminal."""
        cells = [[_cell(cell, escaped) for cell in row.values()] for row in self.rows]
        return "\n\n".join([markdown_table(list(map(escaped, self.rows[0])), cells), *map(escaped, self.notes)])

    def as_markdown(self) -> str:
        return f"{self.as_text(_markdown_text)}\n\n<!-- {TABLE_MARK} -->\n"

    def as_html(self) -> str:
        """The table for a notebook."""
        lines = ["".join(f"<th>{html.escape(title)}</th>" for title in self.rows[0])]
        lines += ["".join(f"<td>{_cell(cell, html.escape)}</td>" for cell in row.values()) for row in self.rows]
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<table>{table}</table>" + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)

    def as_latex(self) -> str:
        header = list(self.rows[0])
        aligned = "".join("l" if any(isinstance(row[title], str) for row in self.rows) else "r" for title in header)
        lines = [rf"% {TABLE_MARK} It needs \usepackage{{booktabs}}.", rf"\begin{{tabular}}{{{aligned}}}"]
        lines += [r"\toprule", _latex_line(header), r"\midrule"]
        lines += [*(_latex_line(row.values()) for row in self.rows), r"\bottomrule"]
        for note in map(_latex_text, self.notes):
            lines.append(rf"\multicolumn{{{len(header)}}}{{p{{0.9\linewidth}}}}{{\footnotesize {note}}} \\")
        return "\n".join([*lines, "\\end{tabular}\n"])

    def as_csv(self) -> str:
        """Figures keep all of their digits. Deviations and notes get columns of their own."""
        columns: list[list[Any]] = []
        for title in self.rows[0]:
            cells = [row[title] for row in self.rows]
            columns.append([title, *(cell.value if isinstance(cell, Figure) else cell for cell in cells)])
            spreads = [getattr(cell, "spread", None) for cell in cells]
            if any(spread is not None for spread in spreads):
                columns.append([f"{title} deviation", *spreads])
        if self.notes:
            columns.append(["notes", *(" ".join(self.notes) for _ in self.rows)])
        text = io.StringIO()
        csv.writer(text).writerows(map(_csv_text, row) for row in zip(*columns, strict=True))
        return text.getvalue()

    def write(self, path: Path) -> None:
        """Writes the table in the format of the path's ending."""
        write_text(path, TABLE_FORMATS[path.suffix.lower()](self))
        mark_from_beside(path)


TABLE_FORMATS = {".md": Table.as_markdown, ".csv": Table.as_csv, ".tex": Table.as_latex}
