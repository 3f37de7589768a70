"""Makes a run's folder, and never takes over one that holds someone else's files."""

import itertools
import json
import logging
import re
from pathlib import Path
from typing import Any

import yaml

from vca_gen.data.folder import RUN_CONFIG, RUN_HEADING, is_run_folder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import remove_partial_files, write_text
from vca_gen.training.checkpoints import Checkpoints, Saved
from vca_gen.training.tracking import METRICS
from vca_gen.weights.native import checkpoints_in

log = logging.getLogger(__name__)
STARTS = "starts.jsonl"


def numbered_folder(results: Path, model: str) -> Path:
    results.mkdir(parents=True, exist_ok=True)
    numbers = [int(match[1]) for path in results.iterdir() if (match := re.match(r"(\d+)-", path.name))]
    for number in itertools.count(max(numbers, default=-1) + 1):
        folder = results / f"{number:03d}-{model.replace('/', '-')}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue  # Another job took it just now.
        return folder
    raise AssertionError


def check_existing_folder(folder: Path) -> None:
    if not folder.is_dir() or checkpoints_in(folder):
        raise UserError(f"--run-dir takes a run's own folder, and {folder} is a file or a folder of checkpoints.")
    if is_run_folder(folder) or checkpoints_in(folder / "checkpoints"):
        return
    for name in (RUN_CONFIG, METRICS, STARTS, "loss.png"):
        if (folder / name).exists():
            raise UserError(f"{folder} is not a run, and a run would overwrite its {name}. Choose another --run-dir.")


def prepare_folder(folder: Path, settings: dict[str, Any], saved: Saved | None) -> None:
    remove_partial_files(folder)
    Checkpoints(folder).tidy(saved)
    write_text(folder / RUN_CONFIG, RUN_HEADING + yaml.safe_dump(settings, allow_unicode=True))
    (folder / "samples").mkdir(exist_ok=True)
    if not saved and (folder / METRICS).exists() and (folder / METRICS).stat().st_size:
        kept = (folder / METRICS).replace(folder / f"{METRICS}.earlier")
        log.warning("%s has no checkpoint, so it starts again from step 0. Its old log is %s", folder, kept)


def record_start(folder: Path, facts: dict[str, Any]) -> None:
    """A line for each start, since a run may resume on another card and so on another path."""
    earlier = (folder / STARTS).read_text(errors="replace") if (folder / STARTS).exists() else ""
    write_text(folder / STARTS, earlier + json.dumps(facts) + "\n")
