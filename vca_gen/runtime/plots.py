"""The frame that every plot shares, and the one plot of curves."""

import importlib.util
import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.storage.files import atomic_write
from vca_gen.runtime.storage.outputs import tag_of


def load_matplotlib() -> Any:
    """A notebook hands its own backend down to each command that a cell starts, whose Python may not have it.
    matplotlib would then refuse to load, though our plots need no backend."""
    backend = os.environ.get("MPLBACKEND", "")
    if "inline" in backend and not importlib.util.find_spec("matplotlib_inline"):
        del os.environ["MPLBACKEND"]
    return importlib.import_module("matplotlib")


@contextmanager
def figure(
    path: Path,
    rows: int = 1,
    columns: int = 1,
    panel: tuple[float, float] = (6, 4),
    kind: str = "plot",
    origin: str | None = None,
) -> Iterator[list[Any]]:
    """Yields the axes, row by row, and then saves them as a picture of that kind, or as a PDF if the path ends so."""
    matplotlib = load_matplotlib()
    from matplotlib.figure import Figure

    # A dollar sign in a user's name for something is not mathematics.
    style: Any = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "axes.axisbelow": True}
    with matplotlib.rc_context(style):
        drawing = Figure(figsize=(panel[0] * columns, panel[1] * rows), layout="constrained")
        yield list(drawing.subplots(rows, columns, squeeze=False).flat)
        drawn = io.BytesIO()  # matplotlib answers a full disk with errors of other kinds.
        if path.suffix.lower() == ".pdf":
            # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
            with matplotlib.rc_context({"pdf.fonttype": 42}):
                drawing.savefig(drawn, format="pdf", metadata={"Creator": tag_of(kind), "CreationDate": None})
            with atomic_write(path) as scratch:
                scratch.write_bytes(drawn.getvalue())
            return
        drawing.savefig(drawn, format="png", dpi=110)
    save_picture(Image.open(drawn).convert("RGB"), path, kind, origin)


class Curve(NamedTuple):
    """One line of a plot. Curves with the same label, such as several seeds, share a colour."""

    label: str
    points: Sequence[tuple[Any, ...]]
    """Each is (x, y), or (x, y, the deviation of y)."""


class Panel(NamedTuple):
    """One pair of axes, with their labels. An axis is logarithmic where its values span a wide range."""

    x: str
    y: str
    curves: Sequence[Curve]
    title: str = ""
    log_x: bool = False
    """Whether x may be logarithmic too."""
    log_y: bool = True


def _log_scale_if_wide(axis: Any) -> None:
    """Over a range of under a factor of 5, a logarithmic axis would have too few labels to read."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    least, most = sorted(axis.get_data_interval())
    if most > 5 * least > 0:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        in_each_decade = (1, 3) if axis.axis_name == "x" else (1, 2, 3, 5)  # Labels are wider than they are high.
        axis.set_major_locator(LogLocator(subs=in_each_decade))
        # The default labels are written as mathematics, which is switched off.
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def _draw(axes: Any, panel: Panel) -> None:
    curves = [curve for curve in panel.curves if curve.points]
    labels, lines = list(dict.fromkeys(curve.label for curve in curves)), {}
    for label, points in curves:
        number = labels.index(label)
        style = {"color": f"C{number}", "linestyle": "-" if number < 10 else "--"}  # There are ten colours.
        marker = "." if len(points) < 50 else ""
        lines[label] = axes.errorbar(*zip(*points, strict=True), label=label, marker=marker, capsize=3, **style)
    axes.set(xlabel=panel.x, ylabel=panel.y, title=panel.title)
    if panel.log_y:
        _log_scale_if_wide(axes.yaxis)
    if panel.log_x:
        _log_scale_if_wide(axes.xaxis)
    if any(labels):
        axes.legend(list(lines.values()), labels, fontsize="small")


def plot_curves(path: Path, panels: Sequence[Panel], size: tuple[float, float] = (6, 4)) -> None:
    """Saves the panels side by side, up to three in a row. `size` is that of each, in inches."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    with figure(path, math.ceil(len(panels) / columns), columns, size) as all_axes:
        for axes, panel in zip(all_axes, panels, strict=False):
            _draw(axes, panel)
        for unused in all_axes[len(panels) :]:
            unused.remove()
