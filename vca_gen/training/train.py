"""Starts or resumes a training run."""

import gc
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from vca_gen.models.building import fresh_model
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import device_name, usual_torch_state
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.runtime.selfcheck.decide import Selection
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.storage.files import sole_writer
from vca_gen.training.auto.summary import outlook
from vca_gen.training.callbacks.best import has_converged
from vca_gen.training.callbacks.conversion import CONVERSION, report_conversion
from vca_gen.training.callbacks.selection import GRID, VERDICT, finish
from vca_gen.training.checkpoints import Checkpoint, Checkpoints
from vca_gen.training.config import RunConfig, StartConfig
from vca_gen.training.loop import Loop, unfinished_side_jobs
from vca_gen.training.monitors import Monitors
from vca_gen.training.planning.plan import Plan
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.preparation.fitting import fit_mixers
from vca_gen.training.preparation.own_cache import OWN_CACHE, from_own_cache
from vca_gen.training.preparation.source_samples import SourceSamples
from vca_gen.training.run_folder import (
    check_existing_folder,
    numbered_folder,
    prepare_folder,
    record_start,
    require_room_for,
    tidy_folder,
)
from vca_gen.training.step import TrainStep
from vca_gen.training.trials import speedups_of_run
from vca_gen.weights.transfer import transfer

log = logging.getLogger(__name__)


def _claim(folder: Path, processes: Processes, stack: ExitStack | None) -> Checkpoint | None:
    """Locks the run folder, then returns its newest checkpoint, which the lock keeps the newest. A dry run passes no
    `stack`, and takes no lock."""
    processes.on_main(lambda: check_existing_folder(folder) if folder.exists() else None)
    if stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(folder)))
    saved = Checkpoints(folder).newest()
    if len(set(processes.gather(saved and saved.card.step))) > 1:
        raise UserError(f"The processes see different checkpoints in {folder}. It must be on a shared file system.")
    return saved


def _is_finished(plan: Plan, saved: Checkpoint, monitors: Monitors, processes: Processes) -> bool:
    """Whether nothing is left to do, of the training or of its last step's side jobs."""
    for name, now in monitors.fingerprint.items():
        if saved.training["monitors"].get(name, now) != now:
            log.warning(
                "%s has changed, so its figures after step %d do not compare with the earlier ones.", name, saved.step
            )
    processes.on_main(lambda: tidy_folder(saved.run_folder, saved))
    if plan.config.distil and not processes.on_main((saved.run_folder / CONVERSION).exists):
        return False
    if plan.config.keep_best:
        folder = saved.run_folder
        if not processes.on_main((folder / VERDICT).exists):
            return False
        if processes.on_main(lambda: has_converged(folder, plan.config)):
            return True
    if saved.step == plan.end:
        return not processes.on_main(lambda: unfinished_side_jobs(saved.run_folder, plan))
    return saved.step > plan.end


def _first_model(plan: Plan) -> Backbone:
    model = fresh_model(plan.card.model, plan.config.global_seed)
    if plan.start:
        log.info(transfer(plan.start, model, plan.card.class_names, plan.card.named_classes))
    return model


def _trainer(
    plan: Plan, model: Backbone, saved: Checkpoint | None, speedups: Speedups, processes: Processes
) -> TrainStep:
    config = plan.config
    if plan.start:
        fit_mixers(model.to(processes.device), plan.start, plan, processes)
        plan.start = None  # Frees the loaded weights, which are as large as the model.
    ranks = processes if processes.is_joined else None
    trainer = TrainStep(model.to(processes.device), plan.loss, config, config, speedups, ranks)
    if saved:
        saved.restore(trainer.state())
        # Each rank's running sums of the losses. If the number of processes has changed, every rank takes their mean.
        totals = torch.tensor(saved.training["windows"], dtype=torch.float64)
        own = totals[processes.rank] if len(totals) == processes.count else totals.mean(0)
        trainer.loss_totals[: len(own)].copy_(own)
    return trainer


def _announce(plan: Plan, trainer: TrainStep, selection: Selection, folder: Path, processes: Processes) -> None:
    """Says how the run starts, and records that in its folder."""
    speedups, device = selection.speedups, device_name(processes.device)
    facts = {"step": plan.first_step, "processes": processes.count, "device": device, "precision": trainer.precision}
    facts |= speedups.model_dump() | {"left_out": selection.left_out}
    if plan.config.allow_changed:
        facts["allow_changed"] = plan.config.allow_changed
    record_start(folder, facts)
    log.info("%s Writing to %s", plan.headline(), folder)
    log.info(
        "%d x %s, %s, %s, %s. Backend: %s",
        processes.count, device, trainer.precision, "compiled" if speedups.compile else "not compiled",
        "graphed" if speedups.cuda_graph else "not graphed", trainer.backend,
    )  # fmt: skip


def _move_to_own_cache(plan: Plan, monitors: Monitors, folder: Path) -> None:
    monitors.autoencoder  # noqa: B018 (it takes the images' own, which is loaded already)
    plan.examples, held_out = from_own_cache(plan.config, plan.card, folder)
    plan.held_out = held_out or plan.held_out
    monitors.examples, monitors.held_out = plan.examples, plan.held_out
    if plan.loss.wants_images(plan.first_step):
        plan.examples.find_images(None)


def _prepare_data(plan: Plan, monitors: Monitors, folder: Path, processes: Processes) -> None:
    """Encodes or draws the examples that the run keeps in its own folder."""
    if plan.config.encode and plan.examples.decodes_files(with_images=False):
        _move_to_own_cache(plan, monitors, folder)
    if isinstance(plan.examples, SourceSamples):
        plan.examples.draw(folder, plan.config.precision, processes)


def _train_and_report(
    plan: Plan, trainer: TrainStep, monitors: Monitors, processes: Processes, folder: Path, began: float
) -> None:
    """Runs the loop, and then writes the reports whose presence marks a run as finished."""
    config = plan.config
    if config.distil:
        processes.on_main(lambda: (folder / CONVERSION).unlink(missing_ok=True))
    if config.keep_best:
        processes.on_main(lambda: (folder / VERDICT).unlink(missing_ok=True))
        processes.on_main(lambda: bool(monitors.judge))  # Its time must not come after the last step.
    Loop(plan, trainer, monitors, processes, folder, began).run()
    if config.distil:
        with side_job("report of the conversion"):
            report_conversion(plan, trainer, monitors, processes, folder)
    if config.keep_best:
        with side_job("verdict"):
            finish(plan, trainer, monitors, processes, folder)
    log.info("Done. Draw from it with: vca-gen sample --ckpt %s", folder)


def _names_it_adds(config: RunConfig) -> list[str]:
    """What these settings put into the run's folder, beyond what every run writes."""
    names = [VERDICT, GRID] if config.keep_best else []
    if config.encode:
        names.append(OWN_CACHE)
    return names


def _train(settings: Mapping[str, Any], locks: ExitStack) -> Path:
    began, processes = time.monotonic(), current_processes()
    PluginConfig.parse({"plugin": settings.get("plugin")}).load_plugins()
    place = StartConfig.parse({name: settings[name] for name in StartConfig.model_fields if name in settings})
    run_dir = place.run_dir
    existing = processes.on_main(lambda: run_dir if run_dir and run_dir.exists() else None)
    saved = None
    if existing:
        saved = _claim(existing, processes, None if place.dry_run else locks)

    plan = plan_run(settings, saved, processes)
    config, model_config = plan.config, plan.card.model
    is_planned_here = config.auto and not saved
    if place.dry_run:
        processes.on_main(lambda: print(outlook(plan, processes) if is_planned_here else plan.describe()))
        return run_dir or config.results_dir
    if existing:
        processes.on_main(lambda: require_room_for(existing, _names_it_adds(config)))
    if is_planned_here:
        processes.on_main(lambda: log.info(outlook(plan, processes)))
    monitors = Monitors(config, plan.card, plan.examples, plan.held_out, processes)
    if saved:
        if _is_finished(plan, saved, monitors, processes):
            more = "--patience 0" if saved.step < plan.end else "a larger --max-steps"
            log.info("%s has reached step %d. Give %s to go on.", run_dir, saved.step, more)
            return saved.run_folder
        log.info("Resuming from %s", saved.path)

    steps = plan.end if plan.first_step < plan.end else 0
    selection = speedups_of_run(config, model_config, steps, processes, saved.training["path"] if saved else None)
    model = _first_model(plan)

    # A new folder is made only once the settings and the data have passed, so that a mistake leaves nothing behind.
    folder = run_dir or processes.on_main(lambda: numbered_folder(config.results_dir, model_config.name))
    if not existing and _claim(folder, processes, locks):
        raise UserError(f"Another job wrote to {folder} just now. Run the command again to resume from there.")
    processes.on_main(lambda: prepare_folder(folder, plan.all_settings(), saved))
    _prepare_data(plan, monitors, folder, processes)

    trainer = _trainer(plan, model, saved, selection.speedups, processes)
    processes.on_main(lambda: _announce(plan, trainer, selection, folder, processes))
    _train_and_report(plan, trainer, monitors, processes, folder, began)
    return folder


@usual_torch_state()
def run_training(settings: Mapping[str, Any]) -> Path:
    """Takes the fields of `TrainConfig` that the user chose, trains to the end, and returns the run folder."""
    try:
        with ExitStack() as locks:
            return _train(settings, locks)
    finally:
        gc.collect()  # torch's optimisers and graphs lie in reference cycles, which would hold the GPU's memory.
