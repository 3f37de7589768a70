"""What a comparison checks before it trains: that every variant can be trained and scored, and that the runs already
in its folder still compare."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from vca_gen.commands.comparison.entries import RATE_MARK, CompareConfig, Entry
from vca_gen.commands.comparison.outputs import REPORT_FILES
from vca_gen.commands.comparison.scores import saved_score
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.likeness.pictures import Shapes
from vca_gen.data.opening import is_cache
from vca_gen.data.sources.npz import writing_images
from vca_gen.evaluation.metrics.features import load_extractor
from vca_gen.evaluation.reference import load_reference
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.storage.fingerprints import check_unchanged
from vca_gen.runtime.storage.outputs import keep_out_of, require_own
from vca_gen.runtime.storage.tensor_files import DamagedFile
from vca_gen.sampling.request import resolve_sampling
from vca_gen.training.config import RunConfig
from vca_gen.training.planning.plan import Plan
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.planning.resuming import PLUGINS
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header


def _periodic_score(run: RunConfig) -> dict[str, Any]:
    """The settings of the periodic score, which must agree between runs, since their curves are compared."""
    if not run.score_ref:
        return {}
    way = {name: getattr(run, name) for name in ("features", "score_samples", "preview_steps")}
    way["reference"] = Path(run.score_ref).name
    return {f"the periodic score's {name}": value for name, value in way.items()}


def _training_fingerprint(variant: str, record: dict[str, Any], held_out: str | None) -> dict[str, Any]:
    """What a run is trained on, from its plan's or its checkpoint's `record` and the digest of its held-out data.

    What a variant may have of its own goes under its name, so that it is compared only with that variant's.
    """
    identity, settings = record["identity"], RunConfig.model_construct(**record["settings"])
    shared = {"val_share": settings.val_share, "val_samples": settings.val_samples} | _periodic_score(settings)
    own = {name: identity.get(name) for name in (PLUGINS, "image_size", "model")}
    if record["start"]:
        own["the weights of init_from"] = record["start"]["weights"]
    data = {
        "data_path": identity["data_path"],
        "the content of data_path": identity.get(CONTENT),
        "the content of val_path": held_out,
    }
    if identity.get("buckets") or identity.get("conditions"):  # They are part of the data's digests.
        own |= data
    else:
        shared |= data
    return shared | {f"for {variant}, {key}": value for key, value in own.items()}


def _scoring_fingerprint(reference: dict[str, Any], extractor: dict[str, Any]) -> dict[str, Any]:
    return {
        "the content of the reference": reference["sha256"] or reference.get("content"),
        "the feature extractor": extractor["name"],
        f"the weights of {extractor['name']}": extractor["weights"],
    }


def _check_continues(config: CompareConfig, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Raises where the two differ. What an earlier run did not record is taken as unchanged."""
    recorded = {key: value for key, value in before.items() if value is not None}
    check_unchanged(now | recorded, now, f"Cannot continue {config.out}", "Choose another --out.")


def _check_settings(config: CompareConfig, entries: list[Entry]) -> None:
    if config.data_path is None:
        raise UserError("--data-path is required.")
    if config.attention != "vca" or config.global_seed:
        raise UserError("compare takes its mixers from --variants and its seeds from --seeds.")
    if not (config.val_path or config.val_share):
        raise UserError("compare needs held-out data. Give --val-path or --val-share.")
    if config.ref is None and is_cache(config.val_path or config.data_path):
        raise UserError(
            "The held-out data is a cache, so the distance needs --ref: the held-out images or their statistics."
        )
    ways = [way for entry in entries if (way := _periodic_score(RunConfig.resolve(entry.settings)))]
    for way in ways:
        check_unchanged(
            ways[0], way, "The variants must all be scored alike, but from one to another", "Give them the same."
        )
    keep_out_of(config.out, "--out", [config.data_path, config.val_path])


def _planned(config: CompareConfig, entry: Entry) -> Plan:
    """The plan of the entry's run. Raises if its model could not then be sampled for a score."""
    plan = plan_run(entry.run_settings(config.out / entry.name, entry.seeds[0]), None, current_processes())
    scales = [plan.card.fixed_guidance or 1, config.grid_scale(plan.card)]
    resolve_sampling(config.sampling(plan.card), plan.card, scales, quick=False)
    if plan.examples.inputs and not config.condition_cache:
        if not plan.card.trained_without_conditions:
            raise UserError("With --condition-dropout 0, scoring needs conditions. Give a cache of them as --val-path.")
        if not config.drop_conditions:
            raise UserError("Scoring needs conditions. Give a cache of them as --val-path, or pass --drop-conditions.")
    return plan


def _check_training(config: CompareConfig, entries: list[Entry], runs: list[Path]) -> list[Dataset]:
    """Plans each variant's run, and holds the earlier `runs` against the plans. Returns each one's held-out data."""
    now: dict[str, Any] = {}
    last_steps, held_out = {}, []
    for variant, entry in {entry.variant: entry for entry in entries}.items():
        plan = _planned(config, entry)
        if plan.held_out is None:
            raise UserError("compare needs held-out data, and no class has a picture to spare. Give --val-path.")
        now |= _training_fingerprint(variant, plan.record, plan.held_out.fingerprint[CONTENT])
        last_steps[variant] = plan.schedule.most
        held_out.append(plan.held_out)
    for run in runs:
        with suppress(DamagedFile):  # Training checks the checkpoint that it falls back to.
            variant = run.parent.name.partition(RATE_MARK)[0]
            header = read_header(run_checkpoints(run)[-1])
            record = header["training"]
            before = _training_fingerprint(variant, record, record["monitors"].get("--val-path", [None])[0])
            # More steps are allowed, since every run then trains further and is measured again.
            now["max_steps"] = last_steps.get(variant, max(last_steps.values()))
            before["max_steps"] = max(header["card"]["step"], now["max_steps"])
            _check_continues(config, before, now)
    return held_out


def _write_held_out(held_out: Dataset, path: Path) -> None:
    """A held-out share has no folder of its own, so its images are written out to serve as the reference."""
    if len(held_out.by_shape) > 1:
        raise UserError("The held-out images have several shapes, so the distance needs --ref.")
    if held_out.autoencoder is None:
        raise UserError("The held-out data is a cache, so the distance needs --ref.")
    require_own(path, "The comparison's", "samples")
    labels = torch.zeros(len(held_out), dtype=torch.long)
    with writing_images(path, labels, *sides_of(held_out.image_size)) as append:
        for index in progress(range(len(held_out)), desc="writing the held-out images"):
            append(held_out.by_shape[0].read_batch([index], [False])[0])


def check_comparison(config: CompareConfig, entries: list[Entry]) -> None:
    """Raises if a variant cannot be trained or scored, or if the runs in the folder had other inputs or more steps."""
    _check_settings(config, entries)
    runs = list(filter(run_checkpoints, sorted(config.out.glob("*/seed-*"))))
    if not runs and (taken := [name for name in REPORT_FILES if (config.out / name).exists()]):
        raise UserError(
            f"{config.out} is not a comparison, and one would overwrite its {taken[0]}. Choose another --out."
        )
    # Where variants differ in their shapes, the largest single one serves them all.
    held_out = min(
        _check_training(config, entries, runs),
        key=lambda each: (len(each.by_shape), -math.prod(sides_of(each.image_size))),
    )
    if config.val_share and not config.ref and not (runs and Path(config.reference).exists()):
        _write_held_out(held_out, Path(config.reference))
    extractor = load_extractor(config, current_processes().device)
    reference = load_reference(
        config.reference,
        extractor,
        config.reading(),
        Shapes((held_out.image_size,), is_grey=held_out.picture_channels == 1),
    )
    keep_out_of(config.out, "--out", [config.ref])
    now = _scoring_fingerprint(reference.origin, extractor.fingerprint)
    for result in filter(None, map(saved_score, runs)):
        protocol = result["protocol"]
        _check_continues(config, _scoring_fingerprint(protocol["reference"], protocol["extractor"]), now)
