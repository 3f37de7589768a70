"""`vca-gen report`: results and run folders as one table, and their curves as a PDF."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from vca_gen.commands.reporting.rows import LOG_TITLES, Source, build_table, row_of_result
from vca_gen.data.dataset import CONTENT
from vca_gen.evaluation.metrics.features import is_distance
from vca_gen.evaluation.results import Result, distance_key, model_of, sweep_panel
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plots import Curve, Panel, plot_curves
from vca_gen.runtime.settings.base import Settings, UserPath, as_items, as_list
from vca_gen.runtime.storage.files import read_json_object
from vca_gen.runtime.storage.outputs import Outputs, is_own, is_run_folder
from vca_gen.runtime.tables import TABLE_FORMATS
from vca_gen.training.tracking import logged_curve, read_metrics
from vca_gen.weights.card import described_card
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header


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
        if path.suffix.lower() not in TABLE_FORMATS:
            raise ValueError(f"it must end in {', '.join(TABLE_FORMATS)}")
        return path

    @property
    def curves(self) -> Path:
        return self.out.with_name(f"{self.out.stem}-curves.pdf")


def _points(path: Path) -> list[Result]:
    """A result file's points. It raises for one that is damaged, or is no result."""
    result = read_json_object(path)
    try:
        points = result.get("sweep", [result])
        for point in points:
            row_of_result(path.name, point)
            if not any(map(is_distance, point["metrics"])) or not all(map(math.isfinite, point["metrics"].values())):
                raise ValueError("it has no distance")
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(f"{path} is not a whole result of vca-gen evaluate.") from None
    return points


def _naming_path(path: Path) -> Path:
    """The path that a source is named after. A result.json takes the name of its folder."""
    if path.is_dir():
        return path
    return path.parent if path.stem == "result" else path.with_suffix("")


def _usual_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, with as many of its folders as tell it from the others of its kind."""
    parts = [_naming_path(path).parts for path in paths]
    names = []
    for own in parts:
        rivals = [other for other in parts if other != own]
        depth = next(n for n in range(1, len(own) + 1) if all(other[-n:] != own[-n:] for other in rivals))
        names.append("/".join(own[-depth:]))
    return names


def _read_run(name: str, folder: Path, given: Sequence[Path]) -> Source:
    """A run folder, with the results inside it that are not `given` as arguments of their own."""
    source = Source(name, folder.resolve(), log=read_metrics(folder))
    for file in sorted(folder.glob("*.json")):
        if file.name.startswith(".") or file.resolve() in given:
            continue
        # A damaged result must not be passed over, so it is known by its name or by how it begins.
        if file.name.startswith("result") or b'"metrics"' in file.read_bytes()[:32] or is_own(file, "result"):
            source.points += _points(file)
    if checkpoints := run_checkpoints(folder):
        header = read_header(checkpoints[-1])
        source.card = described_card(header["card"])
        if header["training"]:
            identity = header["training"]["identity"]
            source.monitors = header["training"]["monitors"] | {"--data-path": [identity.get(CONTENT)]}
    return source


def _read_sources(paths: Sequence[Path], names: Sequence[str]) -> list[Source]:
    if names and len(names) != len(paths):
        raise UserError(f"Give one of --names for each of the {len(paths)} results and runs, not {len(names)}.")
    given = [path.resolve() for path in paths]
    sources = []
    for path, name in zip(paths, names or _usual_names(given), strict=True):
        if path.is_file():
            sources.append(Source(name, path.resolve(), _points(path)))
        elif is_run_folder(path):
            sources.append(_read_run(name, path, given))
        elif path.exists():
            raise UserError(f"{path} is neither a result file nor a run folder. Name those inside it.")
        else:
            raise UserError(f"{path} does not exist.")
    return sources


def curve_panels(sources: Sequence[Source]) -> list[Panel]:
    """One panel for each loss and score in the runs' logs, and one for each distance that a sweep has."""
    panels = []
    for key in dict.fromkeys(key for source in sources for key in source.last_logged()):
        curves = [Curve(source.name, logged_curve(source.log, key)) for source in sources]
        panels.append(Panel("step", LOG_TITLES.get(key, key), curves))
    points, names = defaultdict(list), defaultdict(list)
    for source in sources:
        drawn = [point for point in source.points if "sampler" in point["protocol"]]
        if len(drawn) < 2:
            continue
        has_several_models = len(set(map(model_of, drawn))) > 1
        for point in drawn:
            distance = distance_key(point["metrics"]), point["protocol"]["num_samples"]
            points[distance].append(point)
            names[distance].append(f"{source.name}: {model_of(point)}" if has_several_models else source.name)
    return panels + [sweep_panel(points[distance], names[distance]) for distance in points]


def report(config: ReportConfig) -> str:
    """Writes the table and any curves, and returns the table with the names of what was written."""
    sources = _read_sources(config.results, config.names)
    table, panels = build_table(sources, config.metrics), curve_panels(sources)
    with Outputs(path for path in config.results if path.is_file()) as outputs:
        outputs.file(config.out, "--out", "table")
        outputs.file(config.curves, "The curves' file", "plot")
        table.write(config.out)
        if panels:
            plot_curves(config.curves, panels, size=(4.2, 3.2))
        elif not any(config.out.with_suffix(ending).exists() for ending in TABLE_FORMATS.keys() - {config.out.suffix}):
            config.curves.unlink(missing_ok=True)  # It would show an earlier table's runs, and is no other table's.
    curves = f" and {config.curves}" if panels else ". There are no curves without a run folder or a sweep."
    return f"{table.as_text()}\n\nWrote {config.out}{curves}"
