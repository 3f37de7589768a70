"""From a command's settings to a plan of the run, with every check that needs no model. It writes nothing."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from vca_gen.data.dataset import Dataset
from vca_gen.data.labels.decision import is_label_file
from vca_gen.diffusion.families import OBJECTIVES, PLAIN_NAMES
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_map import require_repeatable
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.building import empty_model
from vca_gen.models.config import TRANSFORMER, ConditionInput, ModelConfig
from vca_gen.models.cost import parameter_count
from vca_gen.runtime.config_files import not_overruled
from vca_gen.runtime.devices import resolve_precision
from vca_gen.runtime.errors import UserError, first_few
from vca_gen.runtime.files import user_path
from vca_gen.runtime.outputs import check_output
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.registry import plugin_names, require_plugins
from vca_gen.runtime.settings import PRESETS
from vca_gen.training.auto import choose_settings
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.datasets import open_data, open_held_out
from vca_gen.training.fine_tuning import (
    follow_scaling,
    grown,
    grown_time_shift,
    inherit,
    inherited_flip,
    inherited_scaling,
    load_start,
    require_same_inputs,
    warn_of_other_meaning,
)
from vca_gen.training.loss import LEAST_ALIGNED_WIDTH, Loss, RecipeConfig
from vca_gen.training.optimizers import OPTIMIZERS, freeze_all_but
from vca_gen.training.own_samples import SourceSamples
from vca_gen.training.resuming import check_resume, check_start, describe_start, recorded_start, run_fingerprint
from vca_gen.training.shape import plan_shape
from vca_gen.training.teacher import Distillation, as_its_teacher, built_teacher
from vca_gen.weights.card import HYPERPARAMETERS, LoadedWeights, ModelCard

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
    if "vae" in given:
        paths["vae"] = vae_source(config.vae)
    return given | paths


def continue_settings(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Merges a resumed run's saved settings with the new command's. It keeps each one that the command leaves out."""
    # What the run was started with counts as a preset, even where the command repeats it.
    repeated = {name for name in earlier if name not in now or str(now[name]) == str(earlier[name])}
    merged = not_overruled(earlier, now) | now | {PRESETS: repeated.union(now.get(PRESETS, ()))}
    if earlier.get("model_options") and "model_options" in now:
        merged["model_options"] = earlier["model_options"] | now["model_options"]
    if earlier and now.get("init_from"):
        merged["init_from"] = earlier.get("init_from")
    return merged


def _recipe_in_effect(config: RunConfig, model: ModelConfig) -> dict[str, Any]:
    names = {*RecipeConfig.model_fields, "optimizer"} & set(config.changed(RunConfig))
    recipe = config.model_dump(mode="json", include=names)
    if teacher := config.teacher_of(model):
        return recipe | {"align_teacher": str(user_path(teacher).resolve()) if user_path(teacher).exists() else teacher}
    return {name: value for name, value in recipe.items() if not name.startswith("align_")}


def _model_for(shape: dict[str, Any], examples: Dataset) -> ModelConfig:
    """The model for this data. A condition that it already has keeps the statistics that it was trained under."""
    conditions = dict(examples.inputs)
    for name, stored in shape.get("conditions", {}).items():
        if name in conditions:
            known = ConditionInput.parse(stored).in_order(conditions[name].names)
            if known.meaning() == conditions[name].meaning():
                conditions[name] = known
    from_data = {
        "input_size": examples.shape[1:],
        "in_channels": examples.shape[0],
        "num_classes": len(examples.class_names),
        "buckets": [each.shape[1:] for each in examples.by_shape] if examples.budget else [],
        "conditions": conditions,
    }
    return ModelConfig.parse(shape | from_data)


def _class_counts(examples: Dataset) -> dict[str, list[int]]:
    labels = {str(each.image_size): each.all_labels() for each in examples.by_shape}
    classes = len(examples.class_names)
    return {
        size: np.bincount(own, minlength=classes)[:classes].tolist() for size, own in labels.items() if own is not None
    }


def _card_for(
    config: TrainConfig, given: Mapping[str, Any], model: ModelConfig, examples: Dataset, loss: Loss
) -> ModelCard:
    objective, sampling = config.objective or PLAIN_NAMES[model.family], loss.objective.sampling()
    try:  # Checked here, so that a mistake does not wait until training has ended.
        sampler = SamplerConfig.parse({name: value for name, value in sampling.items() if name != "cfg_scale"})
        sampler_parts = sampler.resolved(model.family, False).parts()
    except UserError as error:
        raise UserError(f"The sampling() of the objective {objective} is wrong: {error}") from None
    parts = [*model.parts(), f"objective {objective}", f"optimizer {config.optimizer}", f"autoencoder {examples.vae}"]
    parts += [*(f"condition {name}" for name in model.conditions), *sampler_parts]
    return ModelCard(
        model=model,
        flow=config.loss_plan().flow,
        vae=examples.vae,
        vae_encoder=examples.encoder,
        scaling=examples.scaling,
        image_size=examples.image_size,
        bucket_budget=examples.budget,
        class_names=examples.class_names,
        named_classes=examples.named_classes,
        class_counts=_class_counts(examples),
        trained_unconditional=config.label_dropout > 0,
        trained_without_conditions=config.condition_dropout > 0,
        objective=objective,
        objective_options=OBJECTIVES[objective].with_defaults(config.objective_options),
        objective_has_parameters=bool(list(loss.objective.parameters())),
        recipe=_recipe_in_effect(config, model),
        hyperparameters={name: given[name] for name in HYPERPARAMETERS if given.get(name) is not None},
        sampling=sampling,
        plugins=plugin_names(parts),
    )


@dataclass(kw_only=True)
class Plan:
    """A checked run that is ready to start. Nothing below it infers, inherits or rewrites a setting."""

    config: TrainConfig
    card: ModelCard
    examples: Dataset
    held_out: Dataset | None
    loss: Loss
    start: LoadedWeights | None
    """The weights that a new run fine-tunes."""
    first_step: int
    end: int
    record: dict[str, Any]
    """What each checkpoint says about the run, besides its progress."""
    notes: list[str]
    """What an automatic plan has to say of the data."""

    def all_settings(self) -> dict[str, Any]:
        """Every setting of the run, as written to its config.yaml."""
        config, card = self.config, self.card
        settings = config.model_dump(mode="json", include=set(RunConfig.model_fields)) | self.record["settings"]
        # A step count derived from this run's length is left empty, so that a run of another length derives its own.
        # One derived from an earlier length is written out, or the file would not reproduce this run.
        for name, step in _steps_by_length(config, self.end).items():
            if getattr(config, name) == step:
                settings[name] = self.record["settings"].get(name)
            else:
                settings[name] = getattr(config, name)
        settings |= {"vae": card.vae, "image_size": card.bucket_budget or card.image_size}
        settings |= {"buckets": bool(card.bucket_budget), "plugin": config.load_plugins()}
        if config.lr_by_width:
            settings["lr"] = None
        if card.model.in_channels in (1, 3):
            settings["channels"] = card.model.in_channels
        return settings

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
        epochs = self.end * size / len(self.examples)
        lines = [
            self.headline(),
            f"Classes: {first_few(card.class_names, 8)}",
            f"The model sees {' x '.join(map(str, self.examples.shape))}, from {card.image_size} px images.",
            f"Steps {self.first_step:,} to {self.end:,} at batch {size:,}: {epochs:,.1f} epochs.",
            f"The learning rate is {self.config.lr:.3g}.",
            "This was a dry run: no run folder was made or changed.",
        ]
        return yaml.safe_dump(self.all_settings(), allow_unicode=True) + "\n" + "\n".join(lines)


def _parsed(settings: Mapping[str, Any], saved: Checkpoint | None, processes: Processes) -> TrainConfig:
    if saved:
        require_plugins(saved.card.plugins, "objective", "optimizer", "autoencoder")
    config = TrainConfig.parse(continue_settings(saved.training["settings"] if saved else {}, dict(settings)))
    check_output(config.run_dir or config.results_dir, "--run-dir" if config.run_dir else "--results-dir", folder=True)
    config.require_sources()
    config.require_trackers()
    config.asked_path(processes.device)
    resolve_precision(config.precision, processes.device)
    OPTIMIZERS.require(config.optimizer)
    if config.global_batch_size < processes.count:
        raise UserError(f"--global-batch-size {config.global_batch_size} is less than the {processes.count} processes.")
    return config


def _steps_by_length(config: RunConfig, end: int) -> dict[str, int]:
    """The default `decay_steps` and `route_until` of a run of that length, where it uses them."""
    steps = {}
    if config.lr_schedule == "cosine":
        steps["decay_steps"] = end
    if config.route:
        steps["route_until"] = max(1, end * 4 // 5)
    return steps


def _derived_settings(config: TrainConfig, model: ModelConfig, saved: Checkpoint | None, end: int) -> dict[str, Any]:
    """The settings that follow from the model's width and the run's length. The length is the one that the run was
    first given, so that extending it does not change the schedule of steps already taken."""
    steps = _steps_by_length(config, end)
    first = saved.training["identity"] if saved else steps
    derived = {name: first.get(name) for name in steps if getattr(config, name) is None}
    if config.lr_by_width:
        derived["lr"] = config.lr_by_width / model.width
    return derived


def _open_sets(
    config: TrainConfig, source: LoadedWeights | None, saved: Checkpoint | None, scaling: ScalingChoice, cell: int
) -> tuple[Dataset, Dataset | None]:
    """The training set and the held-out one. With no data, the first is the source's own samples."""
    if config.data_path or source is None or config.source_samples is None:
        return open_data(config, scaling, cell)
    if vae_source(config.vae) != source.card.vae:
        decoder = load_autoencoder(config.vae, source.card.model.in_channels, scaling=scaling)
        source = source.with_card(**dict(source.card_under(decoder, chosen=True)) | {"vae": decoder.source})
    if config.val_share or config.image_size != source.card.image_size:
        raise UserError("--val-share and a new --image-size need real pictures. Give --data-path.")
    # A sample costs about three steps' work on it, so a short run draws only as many as it will see several times.
    count = config.source_samples
    if config.max_steps:
        count = min(count, max(2, config.max_steps * config.global_batch_size // 8))
    if saved:
        count = sum(saved.card.examples_by_class())
    examples = SourceSamples(source, count)
    return examples, open_held_out(config, examples, cell)


def _check_flow_map(plan: Plan, learned: float) -> None:
    config, start = plan.config, plan.start
    require_repeatable(empty_model(plan.card.model))
    if learned != 1 and not (config.label_dropout > 0 and (start is None or start.card.trained_unconditional)):
        raise UserError("Folding guidance into a flow map needs a model that is trained with --label-dropout above 0.")
    if config.cfg_scale != learned:
        config.refuse_idle(["cfg_scale"], "on a flow map, which learns the cfg_scale of --objective-options")


def _require_room_for_the_noise(model: ModelConfig, flow: FlowConfig) -> None:
    """Raises where a token is narrower than its patch. It could not carry the patch's noise, so that would stay."""
    values, room = model.patch_size**2 * model.in_channels, min(model.width, model.bottleneck or model.width)
    if model.backbone == TRANSFORMER and values > room and flow.prediction != "data":
        raise UserError(
            f"A patch of {model.name} holds {values} values and a token only {room}, so this model would draw static. "
            "Use a smaller patch or a wider model in --model, or a SiT with --prediction data."
        )


def _check(plan: Plan) -> None:
    """The checks and warnings that need the whole plan."""
    config, card = plan.config, plan.card
    empty_model(card.model)  # A mixer that cannot take an option says so here.
    freeze_all_but(empty_model(card.model), config.trainable)
    if not plan.first_step:
        _require_room_for_the_noise(card.model, card.flow)
    if not plan.examples.can_flip and config.flip:
        config.refuse_idle(["flip"], "on a cache that holds no mirrored latents")
    if not plan.examples.can_flip and "flip" in config.augment:
        raise UserError("--augment flip needs mirrored latents, and this cache holds none. Use shift and zoom.")
    if not plan.examples.decodes_files(with_images=False):
        config.refuse_idle(["encode"], "on a latent cache")
    if card.fixed_guidance:
        _check_flow_map(plan, card.fixed_guidance)
    if plan.start:
        require_same_inputs(plan.start, config, plan.examples)
        warn_of_other_meaning(plan.start, card)
    if not card.model.conditions:
        config.refuse_idle(["condition_dropout"], "without conditions")
    if config.route and plan.first_step < plan.end <= (config.route_until or 0):
        log.warning(
            "This run ends at step %d and is routed until step %d, so it takes no dense step, and sampling is dense. "
            "Train past that step, or fine-tune with --init-from and --no-route.", plan.end, config.route_until,
        )  # fmt: skip
    if plan.loss.wants_images(plan.first_step):
        plan.examples.find_images(config.align_images)


def plan_run(settings: Mapping[str, Any], saved: Checkpoint | None, processes: Processes) -> Plan:
    """Resolves the settings that the user chose, over those of the run's newest checkpoint, `saved`, if it has one."""
    typed = _parsed(settings, saved, processes)
    start = None if saved else load_start(typed)
    inherited = inherit(typed, start.card) if start else typed
    notes: list[str] = []
    if inherited.auto and not saved:
        choose = functools.partial(choose_settings, inherited, processes, start.card if start else None)
        inherited, notes = processes.on_main(choose)
    inherited.refuse_idle_settings()
    parent = saved or start
    shape = plan_shape(inherited, parent.card if parent else None)

    scaling = saved.card.scaling if saved else inherited_scaling(inherited, start)
    cell = 2 * shape["patch_size"] if inherited.route else shape["patch_size"]  # A route's cells are 2 x 2 patches.
    source = start
    if saved and (inherited.distil or not inherited.data_path):
        source = recorded_start(saved, str(settings.get("init_from") or inherited.init_from), inherited)
    examples, held_out = _open_sets(inherited, source, saved, scaling, cell)
    if parent and not inherited.normalise_latents:
        follow_scaling(parent.card, [examples, held_out])
    model = _model_for(shape, examples)
    chosen = inherited
    if chosen.flip is None:
        chosen = chosen.with_presets(flip=inherited_flip(start.card if start else None, examples.class_names))
    if start:
        model = grown(model, start.card.model, inherited)
        if "time_shift" not in typed.model_fields_set:
            chosen = chosen.with_presets(**grown_time_shift(model, start.card, inherited))

    end = chosen.total_steps(len(examples))
    config = chosen.replace(**_derived_settings(chosen, model, saved, end))
    loss = config.loss_plan().build(model, config.global_seed)
    given = given_settings(chosen)
    card = _card_for(config, given, model, examples, loss)
    if parent:
        licence = parent.card.base_license or parent.card.license
        card = card.replace(base_model=parent.card.base_model, base_license=licence)
    if source and config.distil == 1:
        card = as_its_teacher(card, source.card)
    for term in loss.terms:
        if isinstance(term, Distillation) and source:
            term.take_teacher(built_teacher(source, card, config.global_seed))
    record = {
        "identity": run_fingerprint(config, card, examples, loss),
        "settings": given,
        "start": describe_start(start) if start else None,
    }
    if saved:
        record["start"] = saved.training["start"]
    plan = Plan(
        config=config,
        card=card,
        examples=examples,
        held_out=held_out,
        loss=loss,
        start=start,
        first_step=saved.step if saved else 0,
        end=end,
        record=record,
        notes=notes,
    )
    _check(plan)
    if saved:
        if init_from := settings.get("init_from"):
            processes.on_main(lambda: check_start(saved, str(init_from), config))
        check_resume(saved, plan.record["identity"], config, examples)
    return plan
