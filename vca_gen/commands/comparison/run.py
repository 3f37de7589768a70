"""`vca-gen compare`: a loop over train and evaluate, which reads their files.

For each seed the variants share the data order, the noise and every weight that they both have.
"""

import gc
import itertools
import logging
from pathlib import Path
from typing import Any

import torch

from vca_gen.commands.comparison.checks import check_comparison, earlier_score
from vca_gen.commands.comparison.divergence import train_unless_diverged
from vca_gen.commands.comparison.entries import CompareConfig, Entry, entries_of
from vca_gen.commands.comparison.race import distance_over_time
from vca_gen.commands.comparison.report import write_report
from vca_gen.data.opening import is_cache
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import run_evaluation
from vca_gen.evaluation.metrics.features import FeatureConfig
from vca_gen.evaluation.results import distance_key
from vca_gen.models.building import empty_model
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.devices import device_name
from vca_gen.runtime.errors import Diverged, UserError
from vca_gen.runtime.files import write_json
from vca_gen.runtime.fingerprints import sha256_of, with_checksum
from vca_gen.runtime.outputs import is_own
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.selfcheck.paths import FastPath
from vca_gen.runtime.timing import measure
from vca_gen.training.config import RunConfig
from vca_gen.training.fast_path import TrainingJob
from vca_gen.training.tracking import logged_curve, read_metrics
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

log = logging.getLogger(__name__)


def _score(run: Path, config: CompareConfig) -> dict[str, Any]:
    """The run's evaluation, unless its result.json is already that."""
    checkpoint, out, on_main = run_checkpoints(run)[-1], run / "result.json", current_processes().on_main
    card = ModelCard.parse(read_header(checkpoint)["card"])
    settings = config.part(SamplerConfig) | config.part(FeatureConfig) | config.part(ReadConfig)
    if card.sampling:  # Its own sampler and steps are the default.
        for name in {"sampler", "num_sampling_steps"} - config.model_fields_set:
            del settings[name]
    settings |= {"num_fid_samples": config.num_fid_samples, "precision": config.precision}
    settings |= {"ckpt": str(checkpoint), "ref": config.reference, "labels": "balanced"}
    if card.model.conditions and config.val_path and is_cache(config.val_path):
        settings |= {"condition_cache": config.val_path, "labels": "random"}
    scoring = EvaluateConfig.parse(settings | {"batch_size": config.batch_size, "backend": config.backend, "out": out})
    asked = scoring.model_dump(mode="json", include=set(settings)) | {
        "weights_sha256": on_main(lambda: sha256_of(checkpoint))
    }
    result = on_main(lambda: earlier_score(out))
    if result.get("settings") != asked:
        on_main(lambda: out.rename(f"{out}.damaged") if out.exists() and not is_own(out, "result") else None)
        result = with_checksum(run_evaluation(scoring) | {"settings": asked})
        on_main(lambda: write_json(out, result))
    return result


def _train_and_score(entry: Entry, seed: int, config: CompareConfig) -> dict[str, Any]:
    torch.compiler.reset()  # Dynamo allows each function only a few variants.
    run = config.out / entry.name / f"seed-{seed}"
    train_unless_diverged(entry.settings | {"global_seed": seed}, run)
    gc.collect()  # The trainer is in reference cycles, and would hold its GPU memory.
    result, curve = _score(run, config), logged_curve(read_metrics(run), "val_loss")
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
    }


def _costs(run: Path) -> dict[str, Any]:
    """A variant's parameters, multiply-adds, training speed and peak memory. The speed is measured afresh, for all
    variants together, since their runs may have met different loads."""
    header, processes = read_header(run_checkpoints(run)[-1]), current_processes()
    card, taken = ModelCard.parse(header["card"]), header["training"]["path"]
    settings = RunConfig.parse(header["training"]["settings"])  # They include what the run inherited.
    model, size, device = card.model, settings.global_batch_size // processes.count, processes.device
    path = FastPath.parse(taken["path"] if taken["device"] == device.type else {})
    job = TrainingJob.of_run(settings, model, size, device)
    milliseconds, peak = measure(lambda: job.step_to_time(path, size, device), device, 0.5)
    return {
        "model": model.name,
        "parameters": parameter_count(empty_model(model)),
        "multiply_adds": multiply_adds(model),
        "images_per_second": 1000 * size / milliseconds,
        "peak_gib": peak / 2**30,
    }


def compare(config: CompareConfig) -> str | None:
    config.load_plugins()
    entries, processes = entries_of(config), current_processes()
    processes.on_main(lambda: check_comparison(config, entries))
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

    def time_and_report() -> str:
        for entry in entries:
            if entry.diverged_with is None:
                log.info("Timing %s", entry.name)
                entry.costs = _costs(Path(entry.first_run["run"]))
        return write_report(entries, config, device_name(processes.device))

    text = processes.on_main(time_and_report) if config.report else "The runs are done."
    return text if processes.is_main else None
