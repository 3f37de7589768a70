"""From a command's settings to a plan of the run, with every check that needs no model. It writes nothing."""

import logging
from typing import Any, cast

from vca_gen.data.dataset import Dataset
from vca_gen.data.description import DataDescription
from vca_gen.data.opening import DataConfig
from vca_gen.data.survey.sizes import Survey, at_own_size, survey
from vca_gen.evaluation.metrics.features import features_for_own_pictures
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.config import ModelConfig
from vca_gen.models.estimates import affordable_steps
from vca_gen.runtime.devices import resolve_precision
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.settings.resolver import Layers, Origin
from vca_gen.runtime.storage.outputs import check_output
from vca_gen.training.auto.rules import WITHOUT_TRAINED_FEATURES, AutomaticPlan, plan_automatically
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import TrainConfig
from vca_gen.training.loss import Loss
from vca_gen.training.optimizers import OPTIMIZERS
from vca_gen.training.planning.checks import check_plan
from vca_gen.training.planning.datasets import RunData, open_data, open_held_out
from vca_gen.training.planning.fine_tuning import (
    follow_scaling,
    grown,
    held_out_by_the_source,
    inherit,
    inherited_flip,
    inherited_scaling,
    load_start,
    refuse_enlarging,
    with_a_short_warm_up,
    with_grown_time_shift,
)
from vca_gen.training.planning.plan import Plan
from vca_gen.training.planning.resuming import (
    check_resume,
    check_start,
    describe_start,
    has_other_data,
    needs_its_source,
    recorded_start,
    run_fingerprint,
)
from vca_gen.training.planning.run_card import card_for, model_for
from vca_gen.training.planning.settings import LENGTHS, gives_a_length, is_planned, over_the_checkpoint, stored_settings
from vca_gen.training.planning.shape import plan_shape
from vca_gen.training.preparation.source_samples import SourceSamples
from vca_gen.training.recipes.distillation import Distillation, card_of_student, frozen_source
from vca_gen.training.schedule import Schedule, ScheduleRecord
from vca_gen.weights.card import LoadedWeights, ModelCard

log = logging.getLogger(__name__)


def _checked(asked: Layers, saved: Checkpoint | None, processes: Processes) -> TrainConfig:
    config = over_the_checkpoint(asked, saved)
    check_output(config.run_dir or config.results_dir, "--run-dir" if config.run_dir else "--results-dir", folder=True)
    config.require_sources()
    config.require_trackers()
    config.asked_speedups(processes.device)
    resolve_precision(config.precision, processes.device)
    OPTIMIZERS.require(config.optimizer)
    if config.global_batch_size < processes.count:
        raise UserError(f"--global-batch-size {config.global_batch_size} is less than the {processes.count} processes.")
    return config


def _expected_steps(config: TrainConfig, source: ModelCard, found: Survey | None, processes: Processes) -> int | None:
    """About how many steps a run from that source takes, by counts. None where it has no data and no limit."""
    limits = [config.max_steps] if config.max_steps else []
    if found and not limits:
        limits.append(config.total_steps(found.size))
    if config.max_minutes:
        images = config.global_batch_size // processes.count
        limits.append(affordable_steps(source.model, images, 60 * config.max_minutes, processes.device))
    return min(limits, default=None)


def settings_of_a_new_run(
    asked: Layers, config: TrainConfig, source: ModelCard | None, processes: Processes
) -> tuple[TrainConfig, AutomaticPlan | None, Survey | None]:
    """The user's settings, over those of the model that the run starts from, over those that its data suggests."""
    automatic = None
    if source:
        config = inherit(config, source)
    plan_shape(config, source)  # A wrong option is refused before the data is read.
    found = survey(config) if config.data_path else None
    if source and found:
        refuse_enlarging(config, found)
    if is_planned(asked, config):
        automatic = processes.on_main(lambda: plan_automatically(config, found, processes, source))
        config = config.with_layer(Origin.AUTOMATIC, automatic.settings)
    elif found:
        config = at_own_size(config, found, plan_shape(config, source)["patch_size"] * config.patches_a_cell)
    if not automatic and (config.keep_best or config.distil) and not config.score_ref and config.is_open("features"):
        config = config.with_layer(Origin.AUTOMATIC, {"features": processes.on_main(features_for_own_pictures)})
        if config.features == "filters":
            log.info(WITHOUT_TRAINED_FEATURES)
    inherits_a_warm_up = source and "warmup_steps" in source.hyperparameters
    if source and inherits_a_warm_up and (steps := _expected_steps(config, source, found, processes)):
        config = with_a_short_warm_up(config, source, steps)
    return config, automatic, found


def _source_samples(
    config: TrainConfig, source: LoadedWeights, saved: Checkpoint | None, scaling: ScalingChoice, processes: Processes
) -> SourceSamples:
    """The training set of a run that is given no data."""
    if vae_source(config.vae) != source.card.vae:
        decoder = load_autoencoder(config.vae, source.card.model.in_channels, scaling=scaling)
        source.require_decoder(decoder, chosen=True)
        source = source.with_card(**dict(source.card_under(decoder, chosen=True)) | {"vae": decoder.source})
    if config.val_share or config.image_size != source.card.image_size:
        raise UserError("--val-share and a new --image-size need real pictures. Give --data-path.")
    if saved:
        return SourceSamples(source, sum(saved.card.examples_by_class()))
    count = cast(int, config.source_samples)
    if steps := _expected_steps(config, source.card, None, processes):
        # A sample costs about three steps' work on it, so a short run draws only as many as it will see several times.
        count = min(count, max(2, steps * config.global_batch_size // 8))
    return SourceSamples(source, count)


def _open_sets(
    config: TrainConfig,
    patch_size: int,
    source: LoadedWeights | None,
    saved: Checkpoint | None,
    found: Survey | None,
    processes: Processes,
) -> RunData:
    """The run's data, in the latents that any earlier weights were trained on."""
    scaling = saved.card.scaling if saved else inherited_scaling(config, source)
    cell = patch_size * config.patches_a_cell
    reading = {name: value for name, value in stored_settings(config).items() if name in DataConfig.model_fields}
    earlier = DataDescription.parse(saved.training["data"]) if saved else None
    if source and not config.data_path:
        examples = _source_samples(config, source, saved, scaling, processes)
        data = RunData(
            examples, open_held_out(config, examples, cell, is_new=not saved), DataDescription(reading=reading)
        )
    else:
        of_the_source = None if saved else held_out_by_the_source(config)
        data = open_data(config, reading, earlier, of_the_source, scaling, cell, found.source if found else None)
    parent = saved or source
    if parent and not config.normalise_latents:
        follow_scaling(parent.card, [data.examples, data.held_out])
    return data._replace(description=data.description.replace(since_step=earlier.since_step if earlier else 0))


def _extended_for_new_data(asked: Layers, config: TrainConfig, saved: Checkpoint, examples: Dataset) -> TrainConfig:
    """The settings with as many further steps as the run was first given, where it is over or was planned, and the
    command gives no other length."""
    earlier, stored = ScheduleRecord.parse(saved.training["schedule"]), saved.training["settings"]
    most = config.total_steps(len(examples))
    is_over = saved.step >= (
        earlier.limits[0] if earlier.limits else config.total_steps(sum(saved.card.examples_by_class()))
    )
    is_new_length = any(asked.values.get(name) and getattr(config, name) != stored.get(name) for name in LENGTHS)
    if (is_new_length and most > saved.step) or not (is_over or earlier.planned_minutes):
        return config
    return config.replace(max_steps=max(most, saved.step + (earlier.length or saved.step)))


def _schedule(
    asked: Layers, config: TrainConfig, model: ModelConfig, most: int, saved: Checkpoint | None, minutes: float | None
) -> Schedule:
    """`minutes` is the time that an automatic plan allows a new run."""
    earlier = ScheduleRecord.parse(saved.training["schedule"]) if saved else ScheduleRecord(planned_minutes=minutes)
    if gives_a_length(asked) or config.max_minutes:
        earlier = earlier.replace(planned_minutes=None)
    if saved:
        return Schedule(config, model, most, saved.step, earlier, saved.training["identity"])
    is_timed = bool(config.max_minutes or earlier.planned_minutes)
    return Schedule(config, model, most, 0, earlier.replace(is_timed=is_timed, length=None if is_timed else most), None)


def _distil_from(source: LoadedWeights, card: ModelCard, loss: Loss, config: TrainConfig) -> ModelCard:
    """Hands the source's weights to the loss's distilling term, and returns the student's card."""
    if config.distil == 1:
        card = card_of_student(card, source.card)
    for term in loss.terms:
        if isinstance(term, Distillation):
            term.set_source(frozen_source(source, card, config.global_seed))
    return card


def plan_run(asked: Layers, saved: Checkpoint | None, processes: Processes) -> Plan:
    """Resolves the user's flags and configs, over the run's newest checkpoint, `saved`, if it has one."""
    config, automatic, found = _checked(asked, saved, processes), None, None
    source = start = None if saved else load_start(config)
    start_card = start.card if start else None
    parent = saved.card if saved else start_card
    if not saved:
        config, automatic, found = settings_of_a_new_run(asked, config, start_card, processes)
    config.refuse_idle_settings()
    shape = plan_shape(config, parent)

    init_from = asked.values.get("init_from")
    if saved and needs_its_source(config):
        source = recorded_start(saved, str(init_from or config.init_from), config)
    examples, held_out, description = _open_sets(config, shape["patch_size"], source, saved, found, processes)
    model = model_for(shape, examples)
    if start_card:
        model = grown(model, start_card.model, config)
        config = with_grown_time_shift(config, model, start_card)
    if config.flip is None:
        config = config.replace(flip=inherited_flip(start_card, examples.class_names))
    takes_new_data = bool(saved and "data" in config.allow_changed and has_other_data(saved, examples))
    if saved and takes_new_data:
        config = _extended_for_new_data(asked, config, saved, examples)
        description = description.replace(since_step=saved.step)

    stored = stored_settings(config)
    if config.lr_by_width:
        config = config.replace(lr=config.lr_by_width / model.width, lr_by_width=config.lr_by_width)
    most = config.total_steps(len(examples))
    schedule = _schedule(asked, config, model, most, saved, automatic.minutes if automatic else None)
    config = config.replace(**schedule.milestones)
    loss = config.loss_plan().build(model, config.global_seed)
    card = card_for(config, stored, model, examples, loss)
    if parent:
        card = card.replace(base_model=parent.base_model, base_license=parent.base_license or parent.license)
    if saved and saved.card.vae == card.vae and saved.card.vae_decoder:
        card = card.replace(vae_decoder=saved.card.vae_decoder)  # So that sampling still notices one that has changed.
    if source:
        card = _distil_from(source, card, loss, config)

    record: dict[str, Any] = {
        "identity": run_fingerprint(config, card, examples, loss),
        "settings": {name: value for name, value in stored.items() if name not in description.reading},
        "start": describe_start(start) if start else None,
    }
    if saved:
        record["start"] = saved.training["start"]
    plan = Plan(
        config=config,
        card=card,
        schedule=schedule,
        data=description,
        examples=examples,
        held_out=held_out,
        loss=loss,
        start=start,
        record=record,
        is_automatic=automatic is not None,
        notes=automatic.notes if automatic else [],
        takes_new_data=takes_new_data,
    )
    check_plan(plan)
    if saved:
        if init_from:
            processes.on_main(lambda: check_start(saved, str(init_from), config))
        check_resume(saved, plan.record["identity"], config, examples)
    return plan
