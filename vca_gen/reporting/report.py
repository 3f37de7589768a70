"""Writes a report: one table, and the curves as a PDF."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from vca_gen.evaluation.report import distance_key, draw_sweep
from vca_gen.reporting.formats import FORMATS, as_markdown, is_our_table
from vca_gen.reporting.inputs import Source, read_sources
from vca_gen.reporting.table import build_table, is_periodic_score
from vca_gen.runtime.files import write_text
from vca_gen.runtime.outputs import Outputs
from vca_gen.runtime.plots import PDF_CREATOR, figure, log_scale_if_wide
from vca_gen.runtime.settings import Settings, UserPath, as_items, as_list

log = logging.getLogger(__name__)
Panel = Callable[[Any], None]


class ReportConfig(Settings):
    """The settings of `vca-gen report`."""

    results: Annotated[list[UserPath], BeforeValidator(as_list), Field(min_length=1)]
    """Result files of evaluate, and run folders. A run folder gives its curves, and any result files that it holds."""
    names: Annotated[list[str], BeforeValidator(as_list)] = []
    """A name for each of those, in order. By default the names of the files and folders."""
    metrics: Annotated[list[str], BeforeValidator(as_items)] = []
    """The table's metrics, by their keys in a result, such as fid kid. By default all."""
    out: UserPath = Path("table.md")
    """The table, as .md, .csv or .tex. The curves go beside it, in NAME-curves.pdf."""

    @field_validator("out")
    @classmethod
    def _in_a_known_format(cls, path: Path) -> Path:
        if path.suffix.lower() not in FORMATS:
            raise ValueError(f"it must end in {', '.join(FORMATS)}")
        return path

    @property
    def curves(self) -> Path:
        return self.out.with_name(f"{self.out.stem}-curves.pdf")


def _draw_logs(sources: Sequence[Source], key: str, axes: Any) -> None:
    lines, names = [], []
    for number, source in enumerate(each for each in sources if each.log):
        if curve := [(line["step"], line[key]) for line in source.log if line.get(key) is not None]:
            lines += axes.plot(*zip(*curve, strict=True), color=f"C{number}", marker="." * (len(curve) < 30))
            names.append(source.name)
    axes.set(xlabel="step", ylabel={"loss": "training loss", "val_loss": "held-out loss"}.get(key, key))
    log_scale_if_wide(axes, "y", axes.dataLim.intervaly)
    axes.legend(lines, names, fontsize="small")


def _panels(sources: Sequence[Source]) -> list[Panel]:
    """One panel for each loss and score in the runs' logs, and one for each distance that a sweep has."""
    logged = dict.fromkeys(key for each in sources for line in each.log for key in line if line[key] is not None)
    keys = [key for key in logged if key in ("loss", "val_loss") or is_periodic_score(key)]
    panels: list[Panel] = [partial(_draw_logs, sources, key) for key in keys]
    sweeps: dict[str, list[tuple[Any, str]]] = {}
    for source in (each for each in sources if len(each.points) > 1):
        for point in (point for point in source.points if "sampler" in point["protocol"]):
            title = f"{distance_key(point['metrics'])} {point['protocol']['num_samples']}"
            sweeps.setdefault(title, []).append((point, source.name))
    for pairs in sweeps.values():
        points, names = map(list, zip(*pairs, strict=True))
        panels.append(partial(draw_sweep, points=points, names=names))
    return panels


def report(config: ReportConfig) -> str:
    """Writes the table and any curves, and returns the table as Markdown with the names of what was written."""
    sources = read_sources(config.results, config.names)
    table, panels = build_table(sources, config.metrics), _panels(sources)
    with Outputs(path for path in config.results if path.is_file()) as outputs:
        outputs.file(config.out, "--out", "table", is_our_table)
        outputs.file(config.curves, "The curves' file", "plot", lambda path: PDF_CREATOR.encode() in path.read_bytes())
        write_text(config.out, FORMATS[config.out.suffix.lower()](table))
        if panels:
            columns = min(len(panels), 2 if len(panels) == 4 else 3)
            with figure(config.curves, -(-len(panels) // columns), columns, panel=(4.2, 3.2)) as all_axes:
                for number, axes in enumerate(all_axes):
                    panels[number](axes) if number < len(panels) else axes.remove()
        else:
            config.curves.unlink(missing_ok=True)  # It would show an earlier table's runs.
    curves = f" and {config.curves}" if panels else ". There are no curves without a run folder or a sweep."
    return f"{as_markdown(table)}\n\nWrote {config.out}{curves}"
