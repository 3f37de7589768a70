"""From a command's settings to a plan of the run, with every check that needs no model. It writes nothing."""

from collections.abc import Mapping
from typing import Any, cast

from vca_gen.data.dataset import Dataset
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.config import ModelConfig
from vca_gen.runtime.devices import resolve_precision
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.registry import require_plugins
from vca_gen.runtime.storage.outputs import check_output
from vca_gen.training.auto.rules import choose_settings
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import TrainConfig
from vca_gen.training.loss import Loss
from vca_gen.training.optimizers import OPTIMIZERS
from vca_gen.training.planning.checks import check_plan
from vca_gen.training.planning.datasets import open_data, open_held_out
from vca_gen.training.planning.fine_tuning import (
    follow_scaling,
    grown,
    grown_time_shift,
    inherit,
    inherited_flip,
    inherited_scaling,
    load_start,
)
from vca_gen.training.planning.plan import Plan, steps_by_length
from vca_gen.training.planning.resuming import (
    check_resume,
    check_start,
    describe_start,
    recorded_start,
    run_fingerprint,
)
from vca_gen.training.planning.run_card import card_for, model_for
from vca_gen.training.planning.settings import continue_settings, given_settings
from vca_gen.training.planning.shape import plan_shape
from vca_gen.training.preparation.source_samples import SourceSamples
from vca_gen.training.recipes.distillation import Distillation, card_of_student, frozen_source
from vca_gen.weights.card import LoadedWeights, ModelCard


def _parsed(settings: Mapping[str, Any], saved: Checkpoint | None, processes: Processes) -> TrainConfig:
    if saved:
        require_plugins(saved.card.plugins, "objective", "optimizer", "autoencoder")
    config = TrainConfig.parse(continue_settings(saved.training["settings"] if saved else {}, dict(settings)))
    check_output(config.run_dir or config.results_dir, "--run-dir" if config.run_dir else "--results-dir", folder=True)
    config.require_sources()
    config.require_trackers()
    config.asked_speedups(processes.device)
    resolve_precision(config.precision, processes.device)
    OPTIMIZERS.require(config.optimizer)
    if config.global_batch_size < processes.count:
        raise UserError(f"--global-batch-size {config.global_batch_size} is less than the {processes.count} processes.")
    return config


def _derived_settings(config: TrainConfig, model: ModelConfig, saved: Checkpoint | None, end: int) -> dict[str, Any]:
    """The settings that follow from the model's width and the run's length. The length is the one that the run was
    first given, so that extending it does not change the schedule of steps already taken."""
    steps = steps_by_length(config, end)
    first = saved.training["identity"] if saved else steps
    derived = {name: first.get(name) for name in steps if getattr(config, name) is None}
    if config.lr_by_width:
        derived["lr"] = config.lr_by_width / model.width
    return derived


def _source_samples(
    config: TrainConfig, source: LoadedWeights, saved: Checkpoint | None, scaling: ScalingChoice
) -> SourceSamples:
    """The training set of a run that is given no data."""
    if vae_source(config.vae) != source.card.vae:
        decoder = load_autoencoder(config.vae, source.card.model.in_channels, scaling=scaling)
        source = source.with_card(**dict(source.card_under(decoder, chosen=True)) | {"vae": decoder.source})
    if config.val_share or config.image_size != source.card.image_size:
        raise UserError("--val-share and a new --image-size need real pictures. Give --data-path.")
    if saved:
        return SourceSamples(source, sum(saved.card.examples_by_class()))
    count = cast(int, config.source_samples)
    if config.max_steps:
        # A sample costs about three steps' work on it, so a short run draws only as many as it will see several times.
        count = min(count, max(2, config.max_steps * config.global_batch_size // 8))
    return SourceSamples(source, count)


def _open_sets(
    config: TrainConfig, patch_size: int, source: LoadedWeights | None, saved: Checkpoint | None
) -> tuple[Dataset, Dataset | None]:
    """The training set and the held-out one, in the latents that any earlier weights were trained on."""
    scaling = saved.card.scaling if saved else inherited_scaling(config, source)
    cell = 2 * patch_size if config.route else patch_size  # A route's cells are 2 x 2 patches.
    if source and not config.data_path:
        examples: Dataset = _source_samples(config, source, saved, scaling)
        held_out = open_held_out(config, examples, cell)
    else:
        examples, held_out = open_data(config, scaling, cell)
    parent = saved or source
    if parent and not config.normalise_latents:
        follow_scaling(parent.card, [examples, held_out])
    return examples, held_out


def _with_open_settings_chosen(
    typed: TrainConfig, start: ModelCard | None, processes: Processes
) -> tuple[TrainConfig, list[str]]:
    """A new run's settings: the user's, then those of the model that it starts from, then the automatic plan's."""
    config = inherit(typed, start) if start else typed
    if config.auto:
        return processes.on_main(lambda: choose_settings(config, processes, start))
    return config, []


def _with_what_the_data_decides(
    config: TrainConfig, typed: TrainConfig, model: ModelConfig, start: ModelCard | None, examples: Dataset
) -> TrainConfig:
    """Whether to mirror, and the time shift of a model that grows, unless those were given."""
    presets: dict[str, Any] = {}
    if config.flip is None:
        presets["flip"] = inherited_flip(start, examples.class_names)
    if start and "time_shift" not in typed.model_fields_set:
        presets |= grown_time_shift(model, start, config)
    return config.with_presets(**presets)


def _teach_with(source: LoadedWeights, card: ModelCard, loss: Loss, config: TrainConfig) -> ModelCard:
    """Hands the source's weights to the loss's distilling term, and returns the student's card."""
    if config.distil == 1:
        card = card_of_student(card, source.card)
    for term in loss.terms:
        if isinstance(term, Distillation):
            term.set_source(frozen_source(source, card, config.global_seed))
    return card


def plan_run(settings: Mapping[str, Any], saved: Checkpoint | None, processes: Processes) -> Plan:
    """Resolves the settings that the user chose, over those of the run's newest checkpoint, `saved`, if it has one."""
    typed = _parsed(settings, saved, processes)
    start = None if saved else load_start(typed)
    start_card = start.card if start else None
    parent = saved.card if saved else start_card
    chosen, notes = (typed, []) if saved else _with_open_settings_chosen(typed, start_card, processes)
    chosen.refuse_idle_settings()
    shape = plan_shape(chosen, parent)

    source = start  # A resumed run needs those weights again only if it still learns from them.
    if saved and (chosen.distil or not chosen.data_path):
        source = recorded_start(saved, str(settings.get("init_from") or chosen.init_from), chosen)
    examples, held_out = _open_sets(chosen, shape["patch_size"], source, saved)
    model = model_for(shape, examples)
    if start_card:
        model = grown(model, start_card.model, chosen)
    chosen = _with_what_the_data_decides(chosen, typed, model, start_card, examples)

    end, given = chosen.total_steps(len(examples)), given_settings(chosen)
    config = chosen.replace(**_derived_settings(chosen, model, saved, end))
    loss = config.loss_plan().build(model, config.global_seed)
    card = card_for(config, given, model, examples, loss)
    if parent:
        card = card.replace(base_model=parent.base_model, base_license=parent.base_license or parent.license)
    if source:
        card = _teach_with(source, card, loss, config)

    record: dict[str, Any] = {
        "identity": run_fingerprint(config, card, examples, loss),
        "settings": given,
        "start": None,
    }
    if saved:
        record["start"] = saved.training["start"]
    elif start:
        record["start"] = describe_start(start)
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
    check_plan(plan)
    if saved:
        if init_from := settings.get("init_from"):
            processes.on_main(lambda: check_start(saved, str(init_from), config))
        check_resume(saved, plan.record["identity"], config, examples)
    return plan
