"""What must stay the same for all of a comparison's runs, whenever they were made."""

from pathlib import Path
from typing import Any

import torch

from vca_gen.comparison.config import CompareConfig
from vca_gen.comparison.entries import Entry
from vca_gen.comparison.report import REPORT_FILES
from vca_gen.data.caches.latent_cache import is_cache
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.sources.npz import holds_our_samples, writing_images
from vca_gen.evaluation.reference import load_reference
from vca_gen.metrics.features import load_extractor
from vca_gen.models.config import shape_of
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import read_json_object, with_checksum, write_json
from vca_gen.runtime.image_size import sides_of
from vca_gen.runtime.outputs import is_json_with, keep_out_of, require_own
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.runtime.settings import differences
from vca_gen.training.config import RunConfig
from vca_gen.training.datasets import open_data
from vca_gen.training.fine_tuning import inherit, load_start
from vca_gen.training.identity import PLUGINS, describe_start


def _write_held_out(held_out: Dataset, path: Path) -> None:
    """A held-out share has no folder of its own, so its images are written out to serve as the reference."""
    size, labels = held_out.image_size, torch.zeros(len(held_out), dtype=torch.long)
    if len(held_out.buckets) > 1:
        raise UserError("The held-out images have several shapes, so the distance needs --ref.")
    if held_out.autoencoder is None:
        raise UserError("The held-out data is a cache, so the distance needs --ref.")
    with writing_images(path, labels, *sides_of(size)) as append:
        for index in Progress(range(len(held_out)), desc="writing the held-out images", delay=2, leave=False):
            append(held_out.buckets[0].read_batch([index], [False])[0])


def _way_of_scoring(run: RunConfig) -> dict[str, Any]:
    way = {"reference": Path(str(run.score_ref)).name}
    way |= {name: getattr(run, name) for name in ("features", "score_samples", "preview_steps")}
    return {f"the periodic score's {name}": value for name, value in way.items()}


def _periodic_score(entries: list[Entry]) -> dict[str, Any]:
    """The settings of the periodic score. Raises if variants differ in them, since their curves are compared."""
    runs = [RunConfig.parse(entry.settings) for entry in entries]
    ways = [_way_of_scoring(run) for run in runs if run.score_ref]
    if changed := [phrase for way in ways for phrase in differences(ways[0], way)]:
        raise UserError(f"The variants must all be scored alike, but from one to another {changed[0]}.")
    return ways[0] if ways else {}


def hold_to_conditions(config: CompareConfig, entries: list[Entry]) -> None:
    """Checks that scoring will work before any training, and records the conditions in conditions.json. Raises if
    earlier runs in the folder were measured under other conditions."""
    if config.attention != "vca" or config.global_seed:
        raise UserError("compare takes its mixers from --variants and its seeds from --seeds.")
    if not (config.val_path or config.val_share):
        raise UserError("compare needs held-out data. Give --val-path or --val-share.")
    if config.ref is None and is_cache(config.val_path or config.data_path):
        raise UserError(
            "The held-out data is a cache, so the distance needs --ref: the held-out images or their statistics."
        )
    start = load_start(config)
    config = inherit(config, start.card) if start else config
    config.resolved(start.card.model.family if start else shape_of(config.model)["family"], in_pixels=False)
    (examples, held_out), ref = open_data(config), config.reference
    assert held_out is not None
    if examples.conditions and not config.condition_dropout and not (config.val_path and is_cache(config.val_path)):
        raise UserError("With --condition-dropout 0, scoring needs conditions. Give a cache of them as --val-path.")
    if config.val_share and not config.ref and not (config.out / "conditions.json").exists():
        require_own(Path(ref), "The comparison's", "set of images", holds_our_samples)
        _write_held_out(held_out, Path(ref))
    extractor = load_extractor(config, current_processes().device)
    origin = load_reference(ref, extractor, config, examples.image_size).origin
    now = {
        "data_path": examples.identity["data_path"],
        "val_path": held_out.identity["data_path"],
        "val_samples": config.val_samples,
        "val_share": config.val_share,
        "the content of data_path": examples.identity[CONTENT],
        "the content of val_path": held_out.identity[CONTENT],
        f"the content of {ref}": origin["sha256"] or origin["listing"],
        f"the images of {ref}": origin.get("content"),
        f"the weights of {config.features}": extractor.identity["weights"],
        "the weights of init_from": start and describe_start(start)["weights"],
        PLUGINS: config.plugin_digests(),
        "max_steps": config.total_steps(len(examples)),
    } | _periodic_score(entries)
    path = config.out / "conditions.json"
    keep_out_of(config.out, "--out", [config.data_path, config.val_path, ref])
    if not path.exists() and (taken := [name for name in REPORT_FILES if (config.out / name).exists()]):
        raise UserError(
            f"{config.out} is not a comparison, and one would overwrite its {taken[0]}. Choose another --out."
        )
    require_own(path, "The comparison's", "list of conditions", is_json_with("data_path", "val_path", "max_steps"))
    recorded = read_json_object(path) if path.exists() and path.stat().st_size else {}
    before = now | recorded
    if "checksum" in recorded and with_checksum(recorded) != recorded:
        raise UserError(f"{path} is damaged. Delete it if the data, reference and plugins are as they were.")
    # A larger max_steps is allowed, since every run then trains further and is measured again.
    if changed := differences(before | {"max_steps": max(before["max_steps"], now["max_steps"])}, now):
        raise UserError(f"Cannot continue {config.out}: {'; '.join(changed)}. Choose another --out.")
    write_json(path, with_checksum(before | now))
