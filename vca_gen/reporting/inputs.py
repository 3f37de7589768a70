"""Reads what `vca-gen report` is given: result files and run folders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vca_gen.data.own_folders import is_run_folder
from vca_gen.evaluation.report import Result
from vca_gen.metrics.features import is_distance
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import read_json_object
from vca_gen.runtime.outputs import is_json_with
from vca_gen.training.tracking import read_metrics
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

_is_result = is_json_with("metrics", "protocol")


@dataclass
class Source:
    """One argument of a report, under its name."""

    name: str
    path: Path
    points: list[Result] = field(default_factory=list)
    """Its results, with a sweep spread out."""
    log: list[dict[str, Any]] = field(default_factory=list)
    """A run's lines of metrics.jsonl."""
    card: dict[str, Any] = field(default_factory=dict)
    """The model card of a run's newest checkpoint."""
    monitors: dict[str, Any] = field(default_factory=dict)
    """What a run's held-out loss and periodic score were measured on."""


def _points(path: Path) -> list[Result]:
    result = read_json_object(path)
    points = result.get("sweep", [result])
    for point in points:
        metrics, protocol = point.get("metrics"), point.get("protocol")
        if not (
            isinstance(metrics, dict)
            and isinstance(protocol, dict)
            and "extractor" in protocol
            and any(map(is_distance, metrics))
        ):
            raise UserError(f"{path} is not a result of vca-gen evaluate.")
    return points


def _usual_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, with as many of its folders as tell it from the others of its kind."""
    parts = [
        (path if path.is_dir() else path.parent if path.stem == "result" else path.with_suffix("")).parts
        for path in paths
    ]
    names = []
    for own in parts:
        rivals = [other for other in parts if other != own]
        depth = next(n for n in range(1, len(own) + 1) if all(other[-n:] != own[-n:] for other in rivals))
        names.append("/".join(own[-depth:]))
    return names


def read_sources(paths: Sequence[Path], names: Sequence[str]) -> list[Source]:
    if names and len(names) != len(paths):
        raise UserError(f"Give one of --names for each of the {len(paths)} results and runs, not {len(names)}.")
    sources, given = [], [path.resolve() for path in paths]
    for path, name in zip(paths, names or _usual_names(given), strict=True):
        source = Source(name, path.resolve())
        if path.is_file():
            source.points = _points(path)
        elif is_run_folder(path):
            inside = [file for file in sorted(path.glob("*.json")) if _is_result(file) and file.resolve() not in given]
            source.points, source.log = [point for file in inside for point in _points(file)], read_metrics(path)
            if checkpoints := run_checkpoints(path):
                header = read_header(checkpoints[-1])
                source.card, source.monitors = header["card"], (header["training"] or {}).get("monitors", {})
        else:
            problem = (
                "is neither a result file nor a run folder. Name those inside it" if path.exists() else "does not exist"
            )
            raise UserError(f"{path} {problem}.")
        sources.append(source)
    return sources
