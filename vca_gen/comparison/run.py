"""Trains variants in pairs: for each seed they share the data order, the noise and every weight that they both have."""

import functools
import gc
import logging
from pathlib import Path
from typing import Any

import torch

from vca_gen.bench.contenders import our_training_step
from vca_gen.bench.timing import measure
from vca_gen.comparison.conditions import hold_to_conditions
from vca_gen.comparison.config import CompareConfig
from vca_gen.comparison.divergence import train_unless_diverged
from vca_gen.comparison.entries import Entry, entries_of
from vca_gen.comparison.race import distance_over_time
from vca_gen.comparison.report import write_report
from vca_gen.data.caches.latent_cache import is_cache
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import evaluate
from vca_gen.metrics.features import FeatureConfig
from vca_gen.models.backbone import empty_model
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.errors import Diverged, UserError
from vca_gen.runtime.files import read_json_object, sha256_of, with_checksum, write_json
from vca_gen.runtime.outputs import is_json_with
from vca_gen.runtime.precision import device_name
from vca_gen.runtime.processes import current_processes
from vca_gen.selfcheck.paths import FastPath
from vca_gen.training.config import RunConfig
from vca_gen.training.plan import objective_plan
from vca_gen.training.run_folder import read_starts
from vca_gen.training.tracking import read_metrics
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

log = logging.getLogger(__name__)


def _score(run: Path, config: CompareConfig) -> dict[str, Any]:
    settings = config.part(SamplerConfig) | config.part(FeatureConfig) | config.part(ReadConfig)
    if read_header(run_checkpoints(run)[-1])["card"].get("sampling"):  # Its own sampler and steps are the default.
        unsaid = {"sampler", "num_sampling_steps"} - config.model_fields_set
        settings = {name: value for name, value in settings.items() if name not in unsaid}
    settings |= {name: getattr(config, name) for name in ("num_fid_samples", "batch_size", "precision", "backend")}
    settings |= {"ckpt": str(run_checkpoints(run)[-1]), "ref": config.reference, "labels": "balanced"}
    if read_header(run_checkpoints(run)[-1])["card"]["model"].get("conditions") and is_cache(config.val_path or run):
        settings |= {"condition_cache": config.val_path, "labels": "random"}
    scoring = EvaluateConfig.parse(settings | {"out": run / "result.json"})
    asked = scoring.model_dump(mode="json", exclude={"out", "batch_size", "backend", "compile", "cuda_graph"})
    on_main = current_processes().on_main
    asked |= on_main(lambda: {"weights_sha256": sha256_of(Path(scoring.ckpt[0]))})
    result = on_main(lambda: _earlier_score(scoring.out))
    if result.get("settings") != asked:
        result = with_checksum(evaluate(scoring) | {"settings": asked})
        on_main(lambda: write_json(scoring.out, result))
    return result


def _earlier_score(path: Path) -> dict[str, Any]:
    """The saved score, or {} if the file is missing or fails its checksum. An unreadable file is moved aside."""
    if not path.exists():
        return {}
    if not is_json_with("metrics", "protocol")(path):
        log.warning("Keeping the damaged file as %s", path.rename(path.with_name(f"{path.name}.damaged")))
        return {}
    result = read_json_object(path)
    return result if with_checksum(result) == result else {}


def _train_and_score(folder: Path, settings: dict[str, Any], seed: int, config: CompareConfig) -> dict[str, Any]:
    torch.compiler.reset()  # Dynamo allows each function only a few variants.
    run = folder / f"seed-{seed}"
    train_unless_diverged(settings | {"global_seed": seed}, run)
    gc.collect()  # The trainer is in reference cycles, and would hold its GPU memory.
    result = _score(run, config)
    curve = [(line["step"], line["val_loss"]) for line in read_metrics(run) if "val_loss" in line]
    if not curve:
        raise UserError(f"{run} logged no held-out loss. See the warnings above about --val-path.")
    return {
        "seed": seed,
        "run": str(run),
        "val_loss": curve[-1][1],
        "val_curve": curve,
        "distance_curve": distance_over_time(run),
        "metrics": result["metrics"],
        "protocol": result["protocol"],
    }


def _costs(run: Path, settings: RunConfig) -> dict[str, Any]:
    """A variant's parameters, multiply-adds, training speed and peak memory. The speed is measured afresh, for all
    variants together, since their runs may have met different loads."""
    card = ModelCard.parse(read_header(run_checkpoints(run)[-1])["card"])
    model, processes = card.model, current_processes()
    size, device = settings.global_batch_size // processes.count, processes.device
    starts = read_starts(run)
    taken = starts[-1] if starts else {}
    same_device = taken.get("device") == device_name(device)
    path = FastPath.parse({name: taken[name] for name in FastPath.model_fields if same_device})
    recipe = settings.replace(global_batch_size=size)
    objective = objective_plan(settings, card)
    step = functools.partial(
        our_training_step, model, size, settings.on_path(path), device, path.tiles, objective, recipe
    )
    milliseconds, peak = measure(step, device, 0.5)
    counts = {
        "model": model.name,
        "parameters": parameter_count(empty_model(model)),
        "multiply_adds": multiply_adds(model),
    }
    return counts | {"images_per_second": 1000 * size / milliseconds, "peak_gib": peak / 2**30}


def _report(entries: list[Entry], config: CompareConfig) -> str:
    rows, diverged = [], []
    for entry in entries:
        if entry.diverged_with is not None:
            diverged.append(entry.described() | {"seed": entry.diverged_with})
            continue
        log.info("Timing %s", entry.name)
        costs = _costs(Path(entry.runs[0]["run"]), RunConfig.parse(entry.settings))
        rows.append(entry.described() | costs | {"runs": entry.runs})
    summary = {"device": device_name(current_processes().device), "batch": config.global_batch_size, "variants": rows}
    summary |= {"diverged": diverged}
    return write_report(
        summary, config.out, config.cfg_scale if config.label_dropout else 1, config.part(SamplerConfig)
    )


def compare(config: CompareConfig) -> str:
    config.load_plugins()
    entries, processes = entries_of(config), current_processes()
    processes.on_main(lambda: hold_to_conditions(config, entries))
    # Seed by seed, so that an unfinished comparison already holds whole pairs.
    for seed in dict.fromkeys(config.seeds):
        for entry in (each for each in entries if seed in each.seeds and each.diverged_with is None):
            log.info("== %s, seed %d", entry.name, seed)
            try:
                entry.runs.append(_train_and_score(config.out / entry.name, entry.settings, seed, config))
            except Diverged as error:
                # A sweep that is wide enough has a rate that is too high. It must not cost the other rates' results.
                entry.diverged_with = seed
                if not any(each.recipe == entry.recipe and each.diverged_with is None for each in entries):
                    raise Diverged(f"{entry.name} diverged with seed {seed}. {error}") from error
                log.warning("%s is left out. %s", entry.name, error)
    return processes.on_main(lambda: _report(entries, config)) if config.report else "The runs are done."
