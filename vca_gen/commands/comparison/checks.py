"""What a comparison checks before it trains: that scoring will work, and that its earlier runs still compare."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from vca_gen.commands.comparison.entries import CompareConfig, Entry
from vca_gen.commands.comparison.report import REPORT_FILES
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.opening import is_cache
from vca_gen.data.sources.npz import writing_images
from vca_gen.evaluation.metrics.features import load_extractor
from vca_gen.evaluation.reference import load_reference
from vca_gen.models.config import shape_of
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import read_json_object
from vca_gen.runtime.fingerprints import check_unchanged, with_checksum
from vca_gen.runtime.image_size import sides_of
from vca_gen.runtime.outputs import is_run_folder, keep_out_of, require_own
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.tensor_files import DamagedFile
from vca_gen.training.config import RunConfig
from vca_gen.training.datasets import open_data
from vca_gen.training.fine_tuning import inherit, load_start
from vca_gen.training.resuming import PLUGINS, describe_start
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

_DATA = {"data_path": "data_path", "the content of data_path": CONTENT}


def _write_held_out(held_out: Dataset, path: Path) -> None:
    """A held-out share has no folder of its own, so its images are written out to serve as the reference."""
    size, labels = held_out.image_size, torch.zeros(len(held_out), dtype=torch.long)
    if len(held_out.by_shape) > 1:
        raise UserError("The held-out images have several shapes, so the distance needs --ref.")
    if held_out.autoencoder is None:
        raise UserError("The held-out data is a cache, so the distance needs --ref.")
    with writing_images(path, labels, *sides_of(size)) as append:
        for index in progress(range(len(held_out)), desc="writing the held-out images"):
            append(held_out.by_shape[0].read_batch([index], [False])[0])


def _way_of_scoring(run: RunConfig) -> dict[str, Any]:
    """The settings of the periodic score, which must agree between runs, since their curves are compared."""
    way = {"reference": Path(str(run.score_ref)).name}
    way |= {name: getattr(run, name) for name in ("features", "score_samples", "preview_steps")}
    return {f"the periodic score's {name}": value for name, value in way.items()}


def _check_settings(config: CompareConfig, entries: list[Entry]) -> None:
    if config.attention != "vca" or config.global_seed:
        raise UserError("compare takes its mixers from --variants and its seeds from --seeds.")
    if not (config.val_path or config.val_share):
        raise UserError("compare needs held-out data. Give --val-path or --val-share.")
    if config.ref is None and is_cache(config.val_path or config.data_path):
        raise UserError(
            "The held-out data is a cache, so the distance needs --ref: the held-out images or their statistics."
        )
    runs = [RunConfig.parse(entry.settings) for entry in entries]
    ways = [_way_of_scoring(run) for run in runs if run.score_ref]
    for way in ways:
        check_unchanged(
            ways[0], way, "The variants must all be scored alike, but from one to another", "Give them the same."
        )


def _scoring_fingerprint(reference: dict[str, Any], extractor: dict[str, Any]) -> dict[str, Any]:
    return {
        "the content of the reference": reference["sha256"] or reference.get("content"),
        "the feature extractor": extractor["name"],
        f"the weights of {extractor['name']}": extractor["weights"],
    }


def _fingerprint_of_run(run: Path) -> dict[str, Any]:
    """What an earlier run was trained and measured on, from its own files. It is empty if those are damaged."""
    found = {}
    with suppress(DamagedFile):
        header = read_header(run_checkpoints(run)[-1])
        record, settings = header["training"], RunConfig.model_construct(**header["training"]["settings"])
        found = {
            "max_steps": header["card"]["step"],
            PLUGINS: record["identity"].get(PLUGINS),
            "val_share": settings.val_share,
        }
        found["the weights of init_from"] = record["start"] and record["start"]["weights"]
        if not header["card"].get("bucket_budget"):  # A variant's own shapes give the same data another fingerprint.
            found |= {name: record["identity"][key] for name, key in _DATA.items() if key in record["identity"]}
            if "--val-path" in record["monitors"]:
                found["the content of val_path"], found["val_samples"] = record["monitors"]["--val-path"]
        if settings.score_ref:
            found |= _way_of_scoring(settings)
    if result := earlier_score(run / "result.json"):
        found |= _scoring_fingerprint(result["protocol"]["reference"], result["protocol"]["extractor"])
    return found


def earlier_score(path: Path) -> dict[str, Any]:
    """A run's saved score, or {} if the file is missing or damaged."""
    with suppress(UserError, FileNotFoundError):
        if with_checksum(result := read_json_object(path)) == result:
            return result
    return {}


def check_comparison(config: CompareConfig, entries: list[Entry]) -> None:
    """Raises if scoring would fail, or if the runs in the folder were made or measured under other conditions."""
    _check_settings(config, entries)
    runs = [run for run in sorted(config.out.glob("*/seed-*")) if is_run_folder(run)]
    if not runs and (taken := [name for name in REPORT_FILES if (config.out / name).exists()]):
        raise UserError(
            f"{config.out} is not a comparison, and one would overwrite its {taken[0]}. Choose another --out."
        )
    start = load_start(config)
    shared = inherit(config, start.card) if start else config
    config.resolved(start.card.model.family if start else shape_of(config.model)["family"], in_pixels=False)
    examples, held_out = open_data(shared)
    assert held_out is not None
    if examples.inputs and not config.condition_dropout and not (config.val_path and is_cache(config.val_path)):
        raise UserError("With --condition-dropout 0, scoring needs conditions. Give a cache of them as --val-path.")
    keep_out_of(config.out, "--out", [config.data_path, config.val_path])
    if config.val_share and not config.ref and not (runs and Path(config.reference).exists()):
        require_own(Path(config.reference), "The comparison's", "samples")
        _write_held_out(held_out, Path(config.reference))
    extractor = load_extractor(config, current_processes().device)
    now = {name: examples.fingerprint[key] for name, key in _DATA.items()}
    now |= _scoring_fingerprint(
        load_reference(config.reference, extractor, config, examples.image_size).origin, extractor.fingerprint
    )
    now |= {
        "max_steps": config.total_steps(len(examples)),
        "val_share": config.val_share,
        "val_samples": config.val_samples,
        "the content of val_path": held_out.fingerprint[CONTENT],
        "the weights of init_from": start and describe_start(start)["weights"],
        PLUGINS: config.plugin_digests(),
    }
    if (first := RunConfig.parse(entries[0].settings)).score_ref:
        now |= _way_of_scoring(first)
    keep_out_of(config.out, "--out", [config.ref])
    for run in filter(run_checkpoints, runs):
        before = now | _fingerprint_of_run(run)
        # More steps are allowed, since every run then trains further and is measured again.
        before["max_steps"] = max(before["max_steps"], now["max_steps"])
        check_unchanged(before, now, f"Cannot continue {config.out}", "Choose another --out.")
