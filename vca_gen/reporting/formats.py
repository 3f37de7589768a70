"""A report's table as Markdown, CSV or LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vca_gen.reporting.table import Figure, Table
from vca_gen.runtime.tables import markdown_table

_MARK = "Written by vca-gen report."
_LATEX_WORDS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
}  # fmt: skip


def _cell(value: Any, escaped: Callable[[str], str], plus_minus: str) -> str:
    if isinstance(value, Figure):
        return plus_minus.join(value.parts())
    if isinstance(value, str):
        return escaped(" ".join(value.split()))
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&$~]", r"\\\g<0>", text)


def as_markdown(table: Table) -> str:
    header, *rows = ([_cell(each, _markdown_text, " ± ") for each in row] for row in (table.header, *table.rows))
    return "\n\n".join([markdown_table(header, rows), *map(_markdown_text, table.notes)])


def _latex_text(text: str) -> str:
    text = re.sub(r"[\\~^<>|\[\]*`&%$#_{}]", lambda found: _LATEX_WORDS.get(found[0], f"\\{found[0]}"), text)
    return re.sub("-(?=-)", "-{}", text)  # Two hyphens would become a dash.


def as_latex(table: Table) -> str:
    def line(row: list[Any]) -> str:
        cells = [_cell(each, _latex_text, r" $\pm$ ") for each in row]
        pairs = zip(row, cells, strict=True)
        return " & ".join(text if isinstance(each, str) else re.sub("^-", "$-$", text) for each, text in pairs) + r" \\"

    aligned = "".join(
        "l" if any(isinstance(cell, str) for cell in column) else "r" for column in zip(*table.rows, strict=True)
    )
    notes = [
        rf"\multicolumn{{{len(aligned)}}}{{p{{0.9\linewidth}}}}{{\footnotesize {_latex_text(note)}}} \\"
        for note in table.notes
    ]
    body = [r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule", *notes]
    return "\n".join(
        [rf"% {_MARK} It needs \usepackage{{booktabs}}.", rf"\begin{{tabular}}{{{aligned}}}", *body, "\\end{tabular}\n"]
    )


def _csv_text(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def as_csv(table: Table) -> str:
    """Figures keep all of their digits. Deviations and notes get columns of their own."""
    columns: list[list[Any]] = []
    for title, cells in zip(table.header, zip(*table.rows, strict=True), strict=True):
        columns.append([title, *(cell.value if isinstance(cell, Figure) else cell for cell in cells)])
        spreads = [getattr(cell, "spread", None) for cell in cells]
        if any(spread is not None for spread in spreads):
            columns.append([f"{title} deviation", *spreads])
    columns += [["notes", *[" ".join(table.notes)] * len(table.rows)]] if table.notes else []
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_text, row) for row in zip(*columns, strict=True))
    return text.getvalue()


FORMATS: dict[str, Callable[[Table], str]] = {
    ".md": lambda table: f"{as_markdown(table)}\n\n<!-- {_MARK} -->\n",
    ".csv": as_csv,
    ".tex": as_latex,
}


def is_our_table(path: Path) -> bool:
    content = path.read_bytes()
    if path.suffix.lower() == ".csv":  # It has no place for a mark, so it is known by its header.
        titles = "s?FID|FD[- ]|KID|Inception Score|precision|recall|density|coverage|memorised|fd_|fid"
        return bool(re.match(f"name,(model,attention,step,|step,|{titles})".encode(), content))
    return _MARK.encode() in content
