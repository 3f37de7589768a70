"""The frame that every plot shares."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from vca_gen.runtime.files import atomic_write
from vca_gen.runtime.pictures import save_picture

PDF_CREATOR = "vca-gen plot"


@contextmanager
def figure(
    path: Path, rows: int = 1, columns: int = 1, panel: tuple[float, float] = (6, 4), sort: str = "plot"
) -> Iterator[list[Any]]:
    """Yields the axes, row by row, and then saves them as a picture of that sort, or as a PDF if the path ends so."""
    import matplotlib
    from matplotlib.figure import Figure

    # A dollar sign in a user's name for something is not mathematics.
    style: Any = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "axes.axisbelow": True}
    with matplotlib.rc_context(style):
        drawing = Figure(figsize=(panel[0] * columns, panel[1] * rows), layout="constrained")
        yield list(drawing.subplots(rows, columns, squeeze=False).flat)
        if path.suffix.lower() == ".pdf":
            # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
            with matplotlib.rc_context({"pdf.fonttype": 42}), atomic_write(path) as scratch:
                drawing.savefig(scratch, format="pdf", metadata={"Creator": PDF_CREATOR, "CreationDate": None})
            return
        drawn = io.BytesIO()
        drawing.savefig(drawn, format="png", dpi=110)
    save_picture(Image.open(drawn).convert("RGB"), path, sort)


def log_scale(axes: Any, axis: str) -> None:
    """A logarithmic axis with plain numbers, since the default labels are written as mathematics."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    getattr(axes, f"set_{axis}scale")("log")
    ticks = getattr(axes, f"{axis}axis")
    ticks.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    ticks.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ticks.set_minor_formatter(NullFormatter())


def log_scale_if_wide(axes: Any, axis: str, values: Sequence[float]) -> None:
    """Makes the axis logarithmic if the values are all positive and span more than a factor of 5. Over a narrower range
    it would have too few labels to read."""
    if max(values) > 5 * min(values) > 0:
        log_scale(axes, axis)
