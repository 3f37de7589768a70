"""`vca-gen compare`: a loop over train and evaluate, which reads their files.

For each seed the variants share the data order, the noise and every weight that they both have.
"""

import itertools
import logging
from pathlib import Path
from typing import Any

import torch

from vca_gen.commands.comparison.checks import check_comparison
from vca_gen.commands.comparison.divergence import train_unless_diverged
from vca_gen.commands.comparison.entries import CompareConfig, Entry, entries_of
from vca_gen.commands.comparison.outputs import Comparison, write_outputs
from vca_gen.commands.comparison.race import distance_over_time
from vca_gen.commands.comparison.scores import score_run
from vca_gen.commands.comparison.shared_plan import keep_plan, shared_plan
from vca_gen.evaluation.results import distance_key, is_copying
from vca_gen.models.building import empty_model
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.devices import device_name
from vca_gen.runtime.errors import Diverged, UserError
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import unlogged
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.timing import measure
from vca_gen.training.config import RunConfig
from vca_gen.training.run_folder import read_starts
from vca_gen.training.schedule import ScheduleRecord
from vca_gen.training.tracking import logged_curve, read_metrics
from vca_gen.training.trials import TrainingJob
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

log = logging.getLogger(__name__)


def _has_had_its_time(run: Path, config: CompareConfig) -> bool:
    """Whether the run has ended under this --max-minutes. Training would give it those minutes once more."""
    if not (config.max_minutes and run_checkpoints(run)):
        return False
    header = read_header(run_checkpoints(run)[-1])
    record = ScheduleRecord.parse(header["training"]["schedule"])
    is_cut_short = (
        record.limits and record.limits[1] == config.max_minutes and record.limits[0] > header["card"]["step"]
    )
    return bool(
        is_cut_short and header["card"]["step"] == record.length and logged_curve(read_metrics(run), "val_loss")
    )


def _train_and_score(entry: Entry, seed: int, config: CompareConfig) -> dict[str, Any]:
    torch.compiler.reset()  # Dynamo allows each function only a few variants.
    run = config.out / entry.name / f"seed-{seed}"
    if not current_processes().on_main(lambda: _has_had_its_time(run, config)):
        train_unless_diverged(entry.run_settings(run, seed), run)
    result = score_run(run, config)
    curve = logged_curve(read_metrics(run), "val_loss")
    if not curve:
        raise UserError(f"{run} logged no held-out loss. See the warnings above about --val-path.")
    return {
        "seed": seed,
        "run": str(run),
        "val_loss": curve[-1][1],
        "val_curve": curve,
        "distance": result["metrics"][distance_key(result["metrics"])],
        "distance_curve": distance_over_time(run),
        "metrics": result["metrics"],
        "protocol": result["protocol"],
        "yardsticks": result.get("yardsticks", {}),
        "is_copying": is_copying(result),
    }


def _costs(run: Path) -> dict[str, Any]:
    """A variant's parameters, multiply-adds, training speed and peak memory. The speed is measured afresh, for all
    variants together, since their runs may have met different loads."""
    header, processes = read_header(run_checkpoints(run)[-1]), current_processes()
    model, device = ModelCard.parse(header["card"]).model, processes.device
    settings = RunConfig.parse(header["training"]["settings"])  # They include what the run inherited.
    size = settings.global_batch_size // processes.count
    speedups, starts = Speedups(), read_starts(run)
    if starts and starts[-1].get("device") == device_name(device):  # Speed-ups hold only where they were checked.
        speedups = Speedups.parse({name: starts[-1][name] for name in Speedups.model_fields})
    job = TrainingJob.of_run(settings, model, size, device)
    milliseconds, peak = measure(lambda: job.step_to_time(speedups, size, device), device, 0.5)
    return {
        "model": model.title,
        "batch": settings.global_batch_size,
        "parameters": parameter_count(empty_model(model)),
        "multiply_adds": multiply_adds(model),
        "images_per_second": 1000 * size / milliseconds,
        "peak_gib": peak / 2**30,
    }


def run_comparison(config: CompareConfig) -> Comparison | None:
    """It gives nothing under --no-report."""
    config.load_plugins()
    processes = current_processes()
    with unlogged():
        unplanned = entries_of(config)
    plan = shared_plan(config, unplanned)
    config = config.with_layer(Origin.AUTOMATIC, plan)
    entries = entries_of(config)
    processes.on_main(lambda: check_comparison(config, entries))
    processes.on_main(lambda: keep_plan(config, plan))
    # Seed by seed, so that an unfinished comparison already holds whole pairs.
    for seed, entry in itertools.product(dict.fromkeys(config.seeds), entries):
        if seed not in entry.seeds or entry.diverged_with is not None:
            continue
        log.info("== %s, seed %d", entry.name, seed)
        try:
            entry.runs[seed] = _train_and_score(entry, seed, config)
        except Diverged as error:
            # A sweep that is wide enough has a rate that is too high. It must not cost the other rates' results.
            entry.diverged_with = seed
            if not any(each.variant == entry.variant and each.diverged_with is None for each in entries):
                raise Diverged(f"{entry.name} diverged with seed {seed}. {error}") from error
            log.warning("%s is left out. %s", entry.name, error)

    def time_and_report() -> Comparison:
        for entry in entries:
            if entry.diverged_with is None:
                log.info("Timing %s", entry.name)
                entry.costs = _costs(Path(entry.first_run["run"]))
        return write_outputs(entries, config, device_name(processes.device))

    return processes.on_main(time_and_report) if config.report else None
