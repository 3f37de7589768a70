"""metrics.jsonl, the loss plot, and TensorBoard and W&B through Accelerate's trackers."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from vca_gen.evaluation.metrics.features import is_distance
from vca_gen.runtime.errors import UserError, first_line, import_extra, side_job
from vca_gen.runtime.plots import Curve, Panel, plot_curves
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.storage.files import write_text
from vca_gen.runtime.storage.fingerprints import digest_of

METRICS, PLOT = "metrics.jsonl", "loss.png"
EARLIER_METRICS = f"{METRICS}.earlier"
# The keys that go with a score under --keep-best.
ERROR, OF_REAL, OF_NOISE, COPIES, IS_COPYING = (
    "distance_error",
    "distance_real",
    "distance_noise",
    "copies",
    "is_copying",
)
_WANDB_ID = ".wandb-id"
AS_TRAINED = "val_loss_as_trained"
"""The key of the held-out loss at the times of training, where those are not even."""


class TrackerConfig(Settings):
    """The settings that switch on TensorBoard and Weights & Biases."""

    tensorboard: bool = False
    """Also log to TensorBoard, in the run folder."""
    wandb: bool = False
    """Also log to Weights & Biases. Its own WANDB_ variables apply."""

    def require_trackers(self) -> None:
        """Raises if a requested tracker is not installed, since Accelerate would silently drop it."""
        for name in TrackerConfig.model_fields:
            if getattr(self, name):
                import_extra(name, f"--{name}")


def _lines(path: Path) -> list[tuple[bytes, dict[str, Any] | None]]:
    """Each line of a JSON-lines log as (bytes, parsed). The second is None for a line torn by a kill, a full disk or
    other damage."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        line = None
        with suppress(ValueError):
            line = json.loads(text)
        lines.append((text, line if isinstance(line, dict) and isinstance(line.get("step"), int) else None))
    return lines


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [line for _, line in _lines(path) if line]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_json_lines(folder / METRICS)


def logged_curve(lines: Iterable[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def is_periodic_score(key: str) -> bool:
    """Whether a key of a run's log is a distance, which ends in its number of samples."""
    name, _, count = key.rpartition("_")
    return (is_distance(name) or name.partition("_")[0] == "kid") and count.isdecimal()


def judged_lines(lines: Sequence[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The key of the distance by which --keep-best last judged the run, and the lines that have it."""
    judged = [line for line in lines if COPIES in line]
    keys = [key for key in judged[-1] if is_periodic_score(key)] if judged else []
    key = max(keys, key=lambda each: each.startswith("kid"), default="")
    return key, [line for line in judged if key in line]


def _distance_panels(lines: Sequence[dict[str, Any]], title: str) -> Iterator[Panel]:
    """One for the run's own score, between its yardsticks, and one for the distance to --score-ref."""
    own, judged = judged_lines(lines)
    if judged:
        samples = Curve("samples", [(line["step"], line[own], line.get(ERROR, 0)) for line in judged])
        copying = Curve("samples that copy", [(line["step"], line[own]) for line in judged if line[IS_COPYING]])
        beside = [
            Curve(name, logged_curve(judged, key)) for name, key in (("real pictures", OF_REAL), ("noise", OF_NOISE))
        ]
        yield Panel("step", f"distance ({own})", [samples, *beside, copying], title, log_y=False)
    others = [key for line in lines for key in line if is_periodic_score(key) and not key.startswith("kid")]
    if others and others[-1] != own:
        yield Panel("step", others[-1], [Curve("", logged_curve(lines, others[-1]))], title)


def _write_metrics(folder: Path, lines: list[dict[str, Any]]) -> None:
    write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in lines))


def _without_terms(line: dict[str, Any], weights: Mapping[str, float]) -> float:
    """A line's loss, less the terms that were added to it at those weights."""
    return line["loss"] - sum(weight * (line.get(f"loss_{name}") or 0) for name, weight in weights.items())


class RunLog:
    """Writes a run's metrics.jsonl and loss plot, and passes its metrics and previews to the trackers."""

    def __init__(self, folder: Path, config: TrackerConfig, start: int, last_kept: int) -> None:
        """Moves aside the lines after step `last_kept`, which will be taken again, so that each is logged once."""
        from accelerate.tracking import TensorBoardTracker, WandBTracker

        self._folder = folder
        kept, dropped = [], []
        for text, line in _lines(folder / METRICS):
            if line and line["step"] <= last_kept:
                kept.append(line)
            else:
                dropped.append(text + b"\n")
        if dropped:
            with (folder / EARLIER_METRICS).open("ab") as file:
                file.writelines(dropped)
        _write_metrics(folder, kept)
        self._trackers = []
        if config.tensorboard:
            self._trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=start + 1))
        if config.wandb:
            if not (folder / _WANDB_ID).exists():  # It is kept, so that a renamed run stays the same run there.
                write_text(
                    folder / _WANDB_ID, digest_of([str(folder.resolve()), (folder / ".lock").stat().st_ino])[:16]
                )
            run_id = (folder / _WANDB_ID).read_text(encoding="utf-8")
            project = os.environ.get("WANDB_PROJECT", "vca-gen")
            settings = config.model_dump(mode="json")
            self._trackers.append(
                WandBTracker(project, name=folder.name, dir=folder, id=run_id, resume="allow", config=settings)
            )
        for tracker in self._trackers:
            try:
                tracker.start()
            except Exception as error:  # Each tracker has errors of its own.
                raise UserError(f"--{tracker.name} could not start: {first_line(error)}") from error

    def write(self, line: dict[str, Any]) -> None:
        try:
            with (self._folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise UserError(f"Could not write {self._folder / METRICS}: {error}.") from error
        self._track({key: value for key, value in line.items() if key != "step" and value is not None}, line["step"])

    def amend(self, step: int, more: dict[str, float]) -> None:
        """Adds metrics to the step's line, which was written before they were measured."""
        lines = [line | more if line["step"] == step else line for line in read_metrics(self._folder)]
        _write_metrics(self._folder, lines)
        self._track(more, step)

    def show(self, step: int, preview: Image) -> None:
        for tracker in self._trackers:
            with side_job(f"{tracker.name} preview at step {step}"):
                if tracker.name == "tensorboard":
                    tracker.log_images({"preview": np.asarray(preview)[None]}, step, dataformats="NHWC")
                else:
                    tracker.log_images({"preview": [preview]}, step)

    def _track(self, values: dict[str, Any], step: int) -> None:
        for tracker in self._trackers:
            with side_job(f"{tracker.name} entry at step {step}"):
                tracker.log(values, step)

    def plot(self, weights: Mapping[str, float] | None) -> None:
        """Draws loss.png: the plain loss in training and on held-out data, a panel for the total loss and its parts
        where that differs, and the distances.

        Args:
            weights: The weight of each term that is added to the plain loss. None for a plugin's objective, whose loss
                does not compare with the held-out one at all.
        """
        lines = [line for line in read_metrics(self._folder) if line.get("loss") is not None]
        if not lines:
            return
        plain = []
        if weights is not None:
            plain.append(Curve("training", [(line["step"], _without_terms(line, weights)) for line in lines]))
        plain.append(Curve("held out, EMA", logged_curve(lines, AS_TRAINED) or logged_curve(lines, "val_loss")))
        keys = [key for key in lines[-1] if key.startswith("loss_")]
        parts = [Curve(key.removeprefix("loss_"), logged_curve(lines, key)) for key in keys]
        panels = []
        if any(curve.points for curve in plain):
            panels.append(Panel("step", "plain loss", plain, self._folder.name))
        if parts or weights is None:
            total = Curve("total", logged_curve(lines, "loss"))
            panels.append(Panel("step", "trained loss and its parts", [total, *parts], self._folder.name))
        plot_curves(self._folder / PLOT, [*panels, *_distance_panels(lines, self._folder.name)])

    def close(self) -> None:
        for tracker in self._trackers:
            with side_job(f"clean end of {tracker.name}"):
                tracker.finish()
