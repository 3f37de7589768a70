"""The automatic plan of a comparison. It is made once, so that all variants and seeds get the same."""

import logging
from typing import Any

from vca_gen.commands.comparison.entries import CompareConfig, Entry
from vca_gen.evaluation.own_data import SAMPLES_FOR_OWN_DATA
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import duration
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import read_json_object, write_json
from vca_gen.training.config import TrainConfig
from vca_gen.training.planning.fine_tuning import load_start
from vca_gen.training.planning.planner import settings_of_a_new_run
from vca_gen.training.planning.settings import gives_a_length, is_planned
from vca_gen.weights.loading import run_checkpoints

log = logging.getLogger(__name__)
_PLAN_FILE = "plan.json"
# Every run has the same length and is scored at its last step, so none stops early or picks its best weights.
_NOT_TAKEN = {"keep_best", "score_every", "score_samples"}
_SHOWN = ("model", "model_options", "image_size", "vae", "global_batch_size", "max_steps", "optimizer", "features")


def shared_plan(config: CompareConfig, entries: list[Entry]) -> dict[str, Any]:
    """The planned settings. A comparison that is under way keeps those that it began with, on any machine."""
    processes, path = current_processes(), config.out / _PLAN_FILE
    if processes.on_main(lambda: any(map(run_checkpoints, config.out.glob("*/seed-*")))):
        return processes.on_main(lambda: read_json_object(path) if path.exists() else {})
    asked = entries[0].settings.add(Origin.DERIVED, {"auto": config.auto, "results_dir": config.out})
    if any(TrainConfig.resolve(entry.settings).route for entry in entries):
        asked = asked.add(Origin.DERIVED, {"route": True})  # The model must suit every variant.
    baseline = TrainConfig.resolve(asked)
    if not is_planned(asked, baseline):
        return {}
    start = load_start(baseline)
    planned, automatic, _ = settings_of_a_new_run(asked, baseline, start.card if start else None, processes)
    assert automatic is not None
    log.info("Every run has %s.", ", ".join(f"{flag(name)} {getattr(planned, name)}" for name in _SHOWN))
    if not gives_a_length(asked):
        runs = sum(len(entry.seeds) for entry in entries)
        log.info(
            "The %d runs take up to %s each, and their scores come on top.", runs, duration(60 * automatic.minutes)
        )
    taken = {name: value for name, value in automatic.settings.items() if name not in _NOT_TAKEN}
    return taken | {"num_fid_samples": SAMPLES_FOR_OWN_DATA}


def keep_plan(config: CompareConfig, plan: dict[str, Any]) -> None:
    if plan:
        write_json(config.out / _PLAN_FILE, plan)
    elif (config.out / _PLAN_FILE).is_file():
        (config.out / _PLAN_FILE).unlink()  # It is that of a start which saved nothing.
