"""Makes a run's folder, and never takes over one that holds someone else's files."""

import itertools
import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from vca_gen.data.likeness.store import REFERENCE_FOLDER
from vca_gen.data.opening import is_cache
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import remove_partial_files, write_text
from vca_gen.runtime.storage.outputs import RUN_CONFIG, RUN_HEADING, is_run_folder
from vca_gen.training.checkpoints import Checkpoint, Checkpoints
from vca_gen.training.tracking import EARLIER_METRICS, METRICS, PLOT, read_json_lines
from vca_gen.weights.native import BEST_FILE, CARD_FILE, EXPORT_FILE, checkpoints_in, step_of
from vca_gen.weights.posthoc import SNAPSHOTS

log = logging.getLogger(__name__)
STARTS, VERDICT = "starts.jsonl", "verdict.txt"
# Marks a run that stopped at a broken image, and so may resume with other content in files that it has not yet read.
BROKEN_IMAGE_MARKER = ".stopped-at-a-broken-image"


def numbered_folder(results: Path, model: str) -> Path:
    results.mkdir(parents=True, exist_ok=True)
    while True:
        numbers = [int(match[1]) for path in results.iterdir() if (match := re.match(r"(\d+)-", path.name))]
        folder = results / f"{max(numbers, default=-1) + 1:03d}-{model.replace('/', '-')}"
        with suppress(FileExistsError):  # Another job took it a moment ago.
            folder.mkdir()
            return folder


def require_room_for(folder: Path, names: Iterable[str]) -> None:
    """Raises if a folder that is not yet a run has something under one of the names that a run writes."""
    if is_run_folder(folder) or checkpoints_in(folder / "checkpoints"):
        return
    for name in names:
        if (folder / name).is_file() or any((folder / name).glob("[!.]*")):
            raise UserError(f"{folder} is not a run, and a run would overwrite its {name}. Choose another --run-dir.")


def check_existing_folder(folder: Path) -> None:
    if not folder.is_dir() or checkpoints_in(folder):
        raise UserError(f"--run-dir takes a run's own folder, and {folder} is a file or a folder of checkpoints.")
    if is_cache(folder):
        raise UserError(f"{folder} is a latent cache. Choose another --run-dir.")
    if not is_run_folder(folder) and any((folder / name).is_file() for name in (EXPORT_FILE, CARD_FILE)):
        raise UserError(f"{folder} is an export. To train it further, give it as --init-from, with another --run-dir.")
    require_room_for(
        folder, (RUN_CONFIG, METRICS, STARTS, PLOT, "samples", "checkpoints", SNAPSHOTS, BEST_FILE, REFERENCE_FOLDER)
    )


def tidy_folder(folder: Path, saved: Checkpoint | None) -> None:
    for place in (folder, folder / "samples", folder / SNAPSHOTS, *folder.glob(f"{REFERENCE_FOLDER}/*/")):
        remove_partial_files(place)
    Checkpoints(folder).tidy(saved)
    for snapshot in checkpoints_in(folder / SNAPSHOTS):
        if step_of(snapshot) > (saved.step if saved else 0):  # Its steps will be taken again.
            snapshot.unlink()


def prepare_folder(folder: Path, settings: dict[str, Any], saved: Checkpoint | None) -> None:
    tidy_folder(folder, saved)
    write_text(folder / RUN_CONFIG, RUN_HEADING + yaml.safe_dump(settings, allow_unicode=True))
    (folder / "samples").mkdir(exist_ok=True)
    if (folder / BEST_FILE).exists() and not (saved and settings["keep_best"]):
        # It would be opened in place of what is trained from here on.
        names = (folder / f"earlier-{number}-{BEST_FILE}" for number in itertools.count(1))
        kept = (folder / BEST_FILE).rename(next(name for name in names if not name.exists()))
        (folder / VERDICT).unlink(missing_ok=True)  # It speaks of those weights.
        log.info("Keeping the earlier best weights as %s", kept)
    if not saved and (folder / METRICS).exists() and (folder / METRICS).stat().st_size:
        kept = folder / EARLIER_METRICS
        log.warning("%s has no checkpoint, so it starts again from step 0. Its old log moves to %s", folder, kept)


def record_start(folder: Path, facts: dict[str, Any]) -> None:
    """Appends a line to starts.jsonl. Each start has its own, since a run may resume on another GPU and speed-ups."""
    earlier = (folder / STARTS).read_text(encoding="utf-8", errors="replace") if (folder / STARTS).exists() else ""
    write_text(folder / STARTS, earlier + json.dumps(facts) + "\n")


def read_starts(folder: Path) -> list[dict[str, Any]]:
    return read_json_lines(folder / STARTS)
