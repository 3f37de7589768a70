"""Trains variants in pairs: for each seed they share the data order, the noise and every weight that they both have."""

import functools
import gc
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, PositiveFloat

from vca_gen.attention.registry import list_attentions, options_by_mixer
from vca_gen.bench.contenders import our_training_step
from vca_gen.bench.timing import measure
from vca_gen.comparison.race import distance_over_time
from vca_gen.comparison.report import REPORT_FILES, write_report
from vca_gen.comparison.variants import RATE_MARK
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.latent_cache import is_cache
from vca_gen.data.npz import holds_our_samples, writing_images
from vca_gen.data.source import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import evaluate
from vca_gen.evaluation.reference import load_reference
from vca_gen.metrics.features import FeatureConfig, load_extractor
from vca_gen.models.backbone import empty_model
from vca_gen.models.config import shape_of
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.config_files import lay_over, merge, settings_from_file, shipped_configs
from vca_gen.runtime.errors import Diverged, UserError, suggestion
from vca_gen.runtime.files import read_json_object, sealed, sha256_of, write_json
from vca_gen.runtime.limits import BatchSize, SampleCount, SamplingSteps, Seed
from vca_gen.runtime.outputs import is_json_with, keep_out_of, require_own
from vca_gen.runtime.precision import device_name
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.runtime.settings import UserPath, as_items, as_list, differences
from vca_gen.selfcheck.paths import FastPath
from vca_gen.training import planning
from vca_gen.training.config import RunConfig
from vca_gen.training.identity import PLUGINS, describe_start
from vca_gen.training.preparation import objective_plan
from vca_gen.training.run_folder import STARTS
from vca_gen.training.tracking import read_metrics
from vca_gen.training.train import train
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

log = logging.getLogger(__name__)
# A variant's file may be a whole recipe, but a comparison means nothing unless these are the same for all.
_ALWAYS_SHARED = ("data_path", "labels", "val_path", "val_labels", "val_share", "val_samples", "max_steps", "epochs")
_HELD_OUT_IMAGES = "held-out.npz"


class CompareConfig(SamplerConfig, RunConfig):
    variants: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)] = ["softmax", "vca"]
    """Mixers' names, shipped configs such as vca-no-local or fast, or config files. The first is the baseline."""
    seeds: Annotated[list[Seed], BeforeValidator(as_items), Field(min_length=1)] = [0, 1, 2]
    """Each variant trains once with each."""
    lrs: Annotated[list[PositiveFloat], BeforeValidator(as_items)] = []
    """Train each variant at each of these learning rates, and mark its best."""
    single_seed_variants: Annotated[list[str], BeforeValidator(as_list)] = []
    """More variants, which train with the first seed only."""
    val_path: UserPath | None = None
    """Held-out images or their cache, for the loss and by default for the distance."""
    ref: str | None = None
    """The distance's reference, as evaluate's --ref. By default --val-path."""
    num_fid_samples: SampleCount = 5000
    """Unguided samples in each distance."""
    num_sampling_steps: SamplingSteps = 25
    """Their sampling steps."""
    batch_size: BatchSize = 250
    """Samples at a time."""
    report: bool = True
    """Time the variants and write the report. Turn it off in jobs that share out the runs, then run once more."""
    out: UserPath = Path("results/compare")
    """The folder for the runs and the report. The same command again continues it."""

    @property
    def reference(self) -> str:
        return self.ref or str(self.val_path or self.out / _HELD_OUT_IMAGES)


def _variant(name: str) -> tuple[str, dict[str, Any]]:
    """A folder name, and the training settings that make the variant."""
    shipped = {key.removeprefix("attention/"): path for key, path in shipped_configs().items() if "attention/" in key}
    if all(part in list_attentions() for part in name.split(",")):
        return name, {"attention": name}
    if name in shipped_configs() and not Path(name).is_file():
        return name.rpartition("/")[2], settings_from_file(name, RunConfig)
    if name.removeprefix("attention/") in shipped or Path(name).is_file():
        path = shipped.get(name.removeprefix("attention/"), Path(name))
        return path.stem, settings_from_file(str(path), RunConfig)
    raise UserError(
        f"The variant '{name}' is no mixer, shipped ablation or file.{suggestion(name, [*list_attentions(), *shipped])}"
    )


def _variant_settings(config: CompareConfig) -> dict[str, dict[str, Any]]:
    """All are checked before the first one trains."""
    shared = config.model_dump(
        exclude_unset=True, include=RunConfig.model_fields.keys() - {"attention", "attention_options"}
    )
    variants, used = {}, set()
    for name, own in map(_variant, [*config.variants, *config.single_seed_variants]):
        if name in variants:
            raise UserError(f"Two variants are named '{name}'. Give each its own name.")
        mixers = as_items(own.get("attention", "vca"))
        known = options_by_mixer(mixers, {})
        # A shared option goes to the variants that have it, under the mixer's name, so that a variant's own wins.
        options = {
            mixer: {key: value for key, value in config.attention_options.items() if key in known[mixer]}
            for mixer in known
        }
        options = merge(options, {mixer: config.attention_options.get(mixer, {}) for mixer in known})
        used |= {*known, *(key for each in known.values() for key in each)}
        own = {key: value for key, value in own.items() if key not in _ALWAYS_SHARED}
        variants[name] = lay_over(shared | {"attention": "vca", "attention_options": options}, own)
        options_by_mixer(mixers, RunConfig.parse(variants[name]).attention_options)
    if unused := config.attention_options.keys() - used - set(list_attentions()):
        raise UserError(f"No variant has the option '{min(unused)}'.")
    if "score_every" in config.model_fields_set and not config.score_ref:
        variants = {name: own | {"score_ref": config.reference} for name, own in variants.items()}
    return variants


@dataclass
class _Entry:
    """One variant at one learning rate."""

    name: str
    recipe: str
    settings: dict[str, Any]
    seeds: list[int]
    runs: list[dict[str, Any]] = field(default_factory=list)
    diverged_with: int | None = None

    def described(self) -> dict[str, Any]:
        swept = {"recipe": self.recipe, "lr": self.settings["lr"]} if self.name != self.recipe else {}
        return {"name": self.name} | swept


def _entries(config: CompareConfig) -> list[_Entry]:
    entries, seeds = [], list(dict.fromkeys(config.seeds))
    for number, (recipe, own) in enumerate(_variant_settings(config).items()):
        rates = {f"{recipe}{RATE_MARK}{lr:g}": lay_over(own, {"lr": lr}) for lr in config.lrs} or {recipe: own}
        its_seeds = seeds if number < len(config.variants) else seeds[:1]
        entries += [_Entry(name, recipe, settings, its_seeds) for name, settings in rates.items()]
    return entries


def _score(run: Path, config: CompareConfig) -> dict[str, Any]:
    settings = config.part(SamplerConfig) | config.part(FeatureConfig) | config.part(ReadConfig)
    settings |= {name: getattr(config, name) for name in ("num_fid_samples", "batch_size", "precision", "backend")}
    settings |= {"ckpt": str(run_checkpoints(run)[-1]), "ref": config.reference, "labels": "balanced"}
    scoring = EvaluateConfig.parse(settings | {"out": run / "result.json"})
    asked = scoring.model_dump(mode="json", exclude={"out", "batch_size", "backend", "compile", "cuda_graph"})
    on_main = current_processes().on_main
    asked |= on_main(lambda: {"weights_sha256": sha256_of(Path(scoring.ckpt[0]))})
    result = on_main(lambda: _earlier_score(scoring.out))
    if result.get("settings") != asked:
        result = sealed(evaluate(scoring) | {"settings": asked})
        on_main(lambda: write_json(scoring.out, result))
    return result


def _earlier_score(path: Path) -> dict[str, Any]:
    """Nothing where the file is missing or fails its checksum. One that cannot be read at all is moved aside."""
    if not path.exists():
        return {}
    if not is_json_with("metrics", "protocol")(path):
        log.warning("Keeping the damaged file as %s", path.rename(path.with_name(f"{path.name}.damaged")))
        return {}
    result = read_json_object(path)
    return result if sealed(result) == result else {}


def _train_and_score(folder: Path, settings: dict[str, Any], seed: int, config: CompareConfig) -> dict[str, Any]:
    if current_processes().device.type == "cuda":
        torch.compiler.reset()  # Dynamo allows each function only a few variants.
    run = train(settings | {"global_seed": seed, "run_dir": folder / f"seed-{seed}"})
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
        "distance_curve": distance_over_time(run, RunConfig.parse(settings).global_batch_size),
        "metrics": result["metrics"],
        "protocol": result["protocol"],
    }


def _costs(run: Path, settings: RunConfig) -> dict[str, Any]:
    """Speed is taken afresh for all variants together, since their runs may have met different loads."""
    card = ModelCard.parse(read_header(run_checkpoints(run)[-1])["card"])
    model, processes = card.model, current_processes()
    size, device = settings.global_batch_size // processes.count, processes.device
    taken = json.loads((run / STARTS).read_text().splitlines()[-1]) if (run / STARTS).exists() else {}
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


def _report(entries: list[_Entry], config: CompareConfig) -> str:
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


def _write_held_out(held_out: Dataset, path: Path) -> None:
    """A held-out share has no folder of its own, so its images are written out to serve as the reference."""
    size, labels = held_out.image_size, torch.zeros(len(held_out), dtype=torch.long)
    if held_out.autoencoder is None:
        raise UserError("The held-out data is a cache, so the distance needs --ref.")
    with writing_images(path, labels, size, size) as append:
        for index in Progress(range(len(held_out)), desc="writing the held-out images", delay=2, leave=False):
            append(held_out.read_batch([index], [False])[0])


def _hold_to_conditions(config: CompareConfig) -> None:
    """Tries now what scoring will need, and refuses to set new runs beside ones that were measured otherwise."""
    if config.attention != "vca" or config.global_seed:
        raise UserError("compare takes its mixers from --variants and its seeds from --seeds.")
    if not (config.val_path or config.val_share):
        raise UserError("compare needs held-out data. Give --val-path or --val-share.")
    if config.ref is None and is_cache(config.val_path or config.data_path):
        raise UserError(
            "The held-out data is a cache, so the distance needs --ref: the held-out images or their statistics."
        )
    start = planning.load_start(config)
    config = planning.inherit(config, start.card) if start else config
    config.resolved(start.card.model.family if start else shape_of(config.model)["family"], in_pixels=False)
    (examples, held_out), ref = planning.open_data(config), config.reference
    assert held_out is not None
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
    }
    path = config.out / "conditions.json"
    keep_out_of(config.out, "--out", [config.data_path, config.val_path, ref])
    if not path.exists() and (taken := [name for name in REPORT_FILES if (config.out / name).exists()]):
        raise UserError(
            f"{config.out} is not a comparison, and one would overwrite its {taken[0]}. Choose another --out."
        )
    require_own(path, "The comparison's", "list of conditions", is_json_with("data_path", "val_path", "max_steps"))
    recorded = read_json_object(path) if path.exists() and path.stat().st_size else {}
    before = now | recorded
    if "checksum" in recorded and sealed(recorded) != recorded:
        raise UserError(f"{path} is damaged. Delete it if the data, reference and plugins are as they were.")
    # A longer comparison trains every run on, and measures it again.
    if changed := differences(before | {"max_steps": max(before["max_steps"], now["max_steps"])}, now):
        raise UserError(f"Cannot continue {config.out}: {'; '.join(changed)}. Choose another --out.")
    write_json(path, sealed(before | now))


def compare(config: CompareConfig) -> str:
    config.load_plugins()
    entries, processes = _entries(config), current_processes()
    processes.on_main(lambda: _hold_to_conditions(config))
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
                    raise
                log.warning("%s is left out. %s", entry.name, error)
    return processes.on_main(lambda: _report(entries, config)) if config.report else "The runs are done."
