"""From a command's settings to a plan of the run, with every check that needs no model. It writes nothing."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vca_gen.attention.registry import options_by_mixer
from vca_gen.autoencoders.names import vae_source
from vca_gen.conditions.base import ConditionInput
from vca_gen.data.buckets import Buckets
from vca_gen.data.caches.latent_cache import is_cache
from vca_gen.data.dataset import Dataset, as_first_recorded
from vca_gen.data.labels.decision import TOP_FOLDERS, is_label_file
from vca_gen.data.order import bucket_turn
from vca_gen.diffusion.base import Objective
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_map import require_repeatable
from vca_gen.diffusion.objective import PLAIN_NAMES, model_fields_of, objective_options
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.backbone import empty_model
from vca_gen.models.config import ModelConfig, model_changes, shape_of
from vca_gen.models.cost import parameter_count, require_every_bucket
from vca_gen.recipes.alignment import Alignment
from vca_gen.recipes.base import base_of
from vca_gen.recipes.config import LEAST_ALIGNED_WIDTH, ObjectivePlan, RecipeConfig
from vca_gen.runtime.config_files import not_overruled
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output, user_path
from vca_gen.runtime.image_size import sides_of
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.registry import plugin_names, require_plugins
from vca_gen.runtime.settings import as_items
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.datasets import encoder_of, open_data
from vca_gen.training.fine_tuning import (
    at_new_size,
    inherit,
    inherited_scaling,
    load_start,
    warn_of_other_meaning,
)
from vca_gen.training.identity import TEACHER, check_resume, check_start, describe_start, identity, seen_so_far
from vca_gen.training.optimizers import OPTIMIZERS
from vca_gen.training.run_folder import AWAITS_AN_IMAGE
from vca_gen.weights.card import LoadedWeights, ModelCard

log = logging.getLogger(__name__)


_PATHS_OR_NAMES = ("init_from", "score_ref", "dinov2_model", "align_teacher", "labels", "val_labels")


def given_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that the user gave, with paths made absolute, for a checkpoint to store. Plugins are left out, since
    opening a checkpoint must never import code."""
    given = config.model_dump(mode="json", exclude_unset=True, include=RunConfig.model_fields.keys() - {"plugin"})
    paths = {name: str(value.resolve()) for name in given if isinstance(value := getattr(config, name), Path)}
    words = [name for name in ("labels", "val_labels") if not is_label_file(given.get(name))]
    maybe_paths = {name: user_path(given[name]) for name in _PATHS_OR_NAMES if given.get(name) and name not in words}
    paths |= {name: str(path.resolve()) for name, path in maybe_paths.items() if path.exists()}
    return given | paths | ({"vae": vae_source(config.vae)} if "vae" in given else {})


def continue_settings(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Merges a resumed run's saved settings with the new command's. It keeps each one that the command leaves out."""
    merged = not_overruled(earlier, now) | now
    if earlier and now.get("init_from"):
        merged["init_from"] = earlier.get("init_from")
    return merged


def plan_shape(config: TrainConfig, parent: ModelCard | None) -> dict[str, Any]:
    """The `ModelConfig` fields that do not depend on the data. `parent` is the model being resumed or fine-tuned."""
    from_data = {"input_size", "in_channels", "num_classes", "null_class", "buckets"}
    shape = parent.model.model_dump(exclude=from_data) if parent else {}
    shape |= {} if parent and config.model == parent.model.name else shape_of(config.model)
    shape |= model_changes(config.model_options)
    options = options_by_mixer(as_items(config.attention), config.attention_options)
    own = shape.get("backbone_options", {}) if shape.get("backbone") == config.backbone else {}
    shape |= {"backbone": config.backbone, "backbone_options": own | config.backbone_options}
    shape |= model_fields_of(config.objective)
    shape["early_head"] = config.early_head or (None if shape["flow_map"] else shape.get("early_head"))
    return shape | {"attention": config.attention, "attention_options": options}


def _recipe_in_effect(config: RunConfig, model: ModelConfig) -> dict[str, Any]:
    names = {*config.changed(RecipeConfig), *({"optimizer"} & set(config.changed(RunConfig)))}
    recipe = config.model_dump(mode="json", include=names)
    if teacher := config.teacher_of(model):
        return recipe | {"align_teacher": teacher}
    return {name: value for name, value in recipe.items() if not name.startswith("align_")}


def _model_for(shape: dict[str, Any], examples: Dataset) -> ModelConfig:
    """The model for this data. A condition that it already has keeps the statistics that it was trained under."""
    known = {name: ConditionInput.parse(form) for name, form in shape.get("conditions", {}).items()}
    conditions = {
        name: known[name] if name in known and known[name].meaning() == form.meaning() else form
        for name, form in examples.conditions.items()
    }
    from_data: dict[str, Any] = {"input_size": examples.shape[1:], "in_channels": examples.shape[0]}
    from_data["buckets"] = [each.shape[1:] for each in examples.buckets] if isinstance(examples, Buckets) else []
    return ModelConfig.parse(shape | from_data | {"num_classes": len(examples.class_names), "conditions": conditions})


def plan_card(config: TrainConfig, shape: dict[str, Any], examples: Dataset) -> ModelCard:
    model = _model_for(shape, examples)
    described = {
        name: getattr(examples, name) for name in ("vae", "image_size", "class_names", "named_classes", "scaling")
    }
    flow = FlowConfig.parse(config.part(FlowConfig))
    described["vae_encoder"] = encoder_of(examples)
    objective = config.objective or PLAIN_NAMES[model.family]
    described |= {"objective": objective, "objective_options": objective_options(objective, config.objective_options)}
    described["recipe"] = _recipe_in_effect(config, model)
    parts = [*model.parts(), f"objective {objective}", f"optimizer {config.optimizer}", f"autoencoder {examples.vae}"]
    described["plugins"] = plugin_names([*parts, *(f"condition {name}" for name in model.conditions)])
    described["bucket_budget"] = examples.budget if isinstance(examples, Buckets) else None
    described["trained_without_conditions"] = config.condition_dropout > 0
    return ModelCard(model=model, flow=flow, trained_unconditional=config.label_dropout > 0, **described)


@dataclass
class Plan:
    """A checked run that is ready to start: its settings, model card, data, objective and range of steps."""

    config: TrainConfig
    card: ModelCard
    examples: Dataset
    held_out: Dataset | None
    objective: Objective
    start: LoadedWeights | None
    """The weights that a new run fine-tunes."""
    step: int
    end: int
    record: dict[str, Any]
    """What each checkpoint says about the run, besides its progress."""

    def all_settings(self) -> dict[str, Any]:
        """Every setting of the run, as written to its config.yaml."""
        card, settings = self.card, self.config.model_dump(mode="json", include=set(RunConfig.model_fields))
        # A step count derived from this run's length is left empty, so that a run of another length derives its own.
        # One derived from an earlier length is written out, or the file would not reproduce this run.
        derived = _derived_steps(self.config, self.end)
        settings |= dict.fromkeys(derived) | self.record["settings"] | {"vae": card.vae}
        settings |= {"image_size": card.bucket_budget or card.image_size, "buckets": bool(card.bucket_budget)}
        settings |= {
            name: getattr(self.config, name) for name, step in derived.items() if getattr(self.config, name) != step
        }
        settings |= {"lr": None} if self.config.lr_by_width else {}
        settings["plugin"] = self.config.load_plugins()
        return settings | ({"channels": card.model.in_channels} if card.model.in_channels in (1, 3) else {})

    def headline(self) -> str:
        model = self.card.model
        line = (
            f"{model.description}, {parameter_count(empty_model(model)):,} parameters, "
            f"on {len(self.examples):,} examples in {len(self.card.class_names):,} class(es)."
        )
        if model.conditions:
            given = [each for name, form in model.conditions.items() for each in form.names or [name]]
            line += f" It is also conditioned on: {', '.join(given)}."
        if teacher := self.config.teacher_of(model):
            return f"{line} It is aligned to {teacher}."
        if self.config.align_teacher:
            return f"{line} It is under {LEAST_ALIGNED_WIDTH} wide, so it is not aligned."
        return line

    def describe(self) -> str:
        card, size = self.card, self.config.global_batch_size
        names = ", ".join(card.class_names[:8]) + ", ..." * (len(card.class_names) > 8)
        epochs = self.end * size / len(self.examples)
        lines = [
            self.headline(),
            f"Classes: {names}",
            f"The model sees {' x '.join(map(str, self.examples.shape))}, from {card.image_size} px images.",
            f"Steps {self.step:,} to {self.end:,} at batch {size:,}: {epochs:,.1f} epochs.",
            f"The learning rate is {self.config.lr:.3g}.",
            "This was a dry run: no run folder was made or changed.",
        ]
        return yaml.safe_dump(self.all_settings(), allow_unicode=True) + "\n" + "\n".join(lines)


def objective_plan(config: RunConfig, card: ModelCard) -> ObjectivePlan:
    recipes = RecipeConfig.parse(config.part(RecipeConfig))
    return ObjectivePlan(name=card.objective, options=card.objective_options, flow=card.flow, recipes=recipes)


def job_parts(config: RunConfig, objective: ObjectivePlan) -> dict[str, Any]:
    """The fields of the self-check's `Job` that come from a run's objective and optimiser. doctor uses them too."""
    return {
        "objective": objective,
        "optimizer": config.optimizer,
        "posthoc_ema": config.posthoc_ema,
        "clips_gradients": bool(config.max_grad_norm),
        "decays_weights": bool(config.weight_decay),
    }


def _derived_steps(config: RunConfig, end: int) -> dict[str, int]:
    derived = {"decay_steps": end} if config.lr_schedule == "cosine" else {}
    return derived | ({"route_until": max(1, end * 4 // 5)} if config.route else {})


def _with_derived_steps(config: TrainConfig, saved: Checkpoint | None, end: int) -> TrainConfig:
    """Fills in `decay_steps` and `route_until` where unset. They follow the length that the run was first given, so
    that extending it does not change the schedule of steps already taken."""
    derived = _derived_steps(config, end)
    first = saved.training["identity"] if saved else derived
    return config.replace(**{name: first.get(name) for name in derived if getattr(config, name) is None})


def _check_resume(saved: Checkpoint, now: dict[str, Any], config: TrainConfig, examples: Dataset) -> None:
    allowed, seen = set(config.allow_changed), saved.training.get("seen")
    # After a stop at a broken image, allow changed data if every file read so far is unchanged: the run is then the
    # same as if it had started on the repaired data.
    mendable = seen and (saved.path.parents[1] / AWAITS_AN_IMAGE).exists()
    if mendable and seen == seen_so_far(examples, config, saved.card.step or 0):
        allowed.add("data")
    check_resume(saved, now, allowed)


def _parsed(settings: Mapping[str, Any], saved: Checkpoint | None, processes: Processes) -> TrainConfig:
    config = TrainConfig.parse(continue_settings(saved.training["settings"] if saved else {}, dict(settings)))
    check_output(config.run_dir or config.results_dir, "--run-dir" if config.run_dir else "--results-dir", folder=True)
    config.require_trackers()
    config.warn_of_idle_settings()
    config.on_device(processes.device)
    OPTIMIZERS[config.optimizer]
    if config.global_batch_size < processes.count:
        raise UserError(f"--global-batch-size {config.global_batch_size} is less than the {processes.count} processes.")
    return config


def _open_data(
    config: TrainConfig, saved: Checkpoint | None, start: LoadedWeights | None, patch_size: int
) -> tuple[TrainConfig, Dataset, Dataset | None]:
    """Returns the settings, the training set and the held-out set. Resuming a run of an earlier release may add
    `labels` or `val_labels` to the settings, so that the data has the classes that the run recorded."""
    patch_size *= 2 if config.route else 1  # A route takes one token of each 2 x 2 cell.
    if saved is None:
        return config, *open_data(config, inherited_scaling(config, start), patch_size)

    def attempt(by_top_folders: bool) -> tuple[TrainConfig, Dataset, Dataset | None]:
        sets = {"labels": config.data_path, "val_labels": config.val_path} if by_top_folders else {}
        unsaid = [name for name, path in sets.items() if path and not is_cache(path) and not getattr(config, name)]
        tried = config.replace(**dict.fromkeys(unsaid, TOP_FOLDERS))
        return tried, *open_data(tried, saved.card.scaling, patch_size)

    if "path" in saved.training:  # Only releases that look through a data set's wrapper folders save this key.
        return attempt(False)
    recorded = saved.training["identity"].get("data_path"), len(saved.card.class_names)
    return as_first_recorded(
        attempt, lambda found: (found[1].identity.get("data_path"), len(found[1].class_names)) == recorded
    )


def _check_learned_guidance(config: TrainConfig, learned: float, start: LoadedWeights | None) -> None:
    if learned != 1 and not (config.label_dropout > 0 and (start is None or start.card.trained_unconditional)):
        raise UserError("Folding guidance into a flow map needs a model that is trained with --label-dropout above 0.")
    if "cfg_scale" in config.changed(RunConfig) and config.cfg_scale != learned:
        log.warning(
            "--cfg-scale has no effect on a flow map, which learns a guidance of %g. To change that, pass "
            "--objective-options cfg_scale=%g.", learned, config.cfg_scale,
        )  # fmt: skip


def _checked_sampling(sampling: Mapping[str, Any], card: ModelCard) -> SamplerConfig:
    """What an objective's `sampling()` gave, checked now so that a mistake does not wait until training has ended."""
    try:
        own = SamplerConfig.parse({name: value for name, value in sampling.items() if name != "cfg_scale"})
        return own.resolved(card.model.family, False) if sampling else own
    except UserError as error:
        raise UserError(f"The sampling() of the objective {card.objective_name} is wrong: {error}") from None


def _objective_for(config: TrainConfig, card: ModelCard, examples: Dataset) -> Objective:
    model, counts = card.model, [len(each) for each in examples.buckets]

    def grid_at(step: int) -> tuple[int, int]:
        return model.grid_of(model.buckets[bucket_turn(counts, config.global_seed, step)[0]])

    objective = objective_plan(config, card).build(model, config.global_seed, grid_at if model.buckets else None)
    if model.buckets and isinstance(objective, Alignment):
        objective.teacher.token_side = sides_of(card.image_size)[0] // model.grid[0]
    if not model.conditions:
        config.warn_of_idle(["condition_dropout"], "without conditions")
    return objective


def plan_run(settings: Mapping[str, Any], saved: Checkpoint | None, processes: Processes) -> Plan:
    require_plugins(saved.card.plugins if saved else {}, "objective", "optimizer", "autoencoder")
    config = _parsed(settings, saved, processes)
    start = None if saved else load_start(config)
    shifts_time = "time_shift" not in config.model_fields_set
    config = inherit(config, start.card) if start else config
    shape = plan_shape(config, saved.card if saved else start.card if start else None)
    config, examples, held_out = _open_data(config, saved, start, shape["patch_size"])
    if start:
        config, shape = at_new_size(config, shape, start.card, examples.shape[1:], shifts_time)
    end, given = config.total_steps(len(examples)), given_settings(config)
    config = _with_derived_steps(config, saved, end)
    card = plan_card(config, shape, examples)
    card.flow.warn_of_idle_margins("train_eps", "sample_eps")
    if config.route and (config.route_until or 0) >= end > ((saved and saved.card.step) or 0):
        log.warning(
            "This run ends at step %d and is routed until step %d, so it takes no dense step, and sampling is dense. "
            "Train past that step, or fine-tune with --init-from and --no-route.", end, config.route_until,
        )  # fmt: skip
    if start:
        warn_of_other_meaning(start, card)
    config = config.replace(lr=config.lr_by_width / card.model.width) if config.lr_by_width else config
    model = empty_model(card.model)  # A mixer that cannot take an option says so here.
    if card.model.flow_map:
        require_repeatable(model)
    require_every_bucket(card.model)
    objective = _objective_for(config, card, examples)
    own = [name for name, _ in objective.named_parameters() if "projector." not in name]
    sampling = base_of(objective).sampling()
    if card.model.flow_map:
        _check_learned_guidance(config, sampling.get("cfg_scale", 1), start)
    plugins = card.plugins | plugin_names(_checked_sampling(sampling, card).parts())
    card = card.replace(objective_has_parameters=bool(own), sampling=sampling, plugins=plugins)
    if objective.wants_images((saved and saved.card.step) or 0):
        examples.find_images(config.align_images)
    teacher = {TEACHER: objective.teacher.fingerprint if isinstance(objective, Alignment) else None}
    record: dict[str, Any] = {"identity": identity(config, card, examples) | teacher, "settings": given}
    record["start"] = saved.training.get("start") if saved else start and describe_start(start)
    if saved:
        if init_from := settings.get("init_from"):
            processes.on_main(lambda: check_start(saved, str(init_from), config))
        _check_resume(saved, record["identity"], config, examples)
    return Plan(config, card, examples, held_out, objective, start, (saved and saved.card.step) or 0, end, record)
