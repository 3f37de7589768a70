"""Starts or resumes a training run."""

import functools
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vca_gen.models.backbone import fresh_model
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import sole_writer
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.precision import device_name, usual_torch_state
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.selfcheck.decide import Verdict
from vca_gen.selfcheck.paths import FastPath
from vca_gen.training.checkpoints import Checkpoint, Checkpoints
from vca_gen.training.config import StartConfig
from vca_gen.training.distributed import distribute
from vca_gen.training.loop import Loop, restore_loss_totals
from vca_gen.training.monitors import Monitors
from vca_gen.training.plan import Plan, job_parts, objective_plan, plan_run
from vca_gen.training.run_folder import (
    check_existing_folder,
    numbered_folder,
    prepare_folder,
    record_start,
    tidy_folder,
    unfinished_side_jobs,
)
from vca_gen.training.speed import choose_path, kept_path, path_record
from vca_gen.training.step import TrainStep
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


def _is_finished(saved: Checkpoint, end: int, monitors: Monitors, processes: Processes) -> bool:
    """Whether nothing is left to do, of the training or of its last step's side jobs."""
    folder, step, before = saved.path.parents[1], saved.card.step or 0, saved.training.get("monitors", {})
    for name in (name for name, now in monitors.inputs.items() if before.get(name, now) != now):
        log.warning("%s has changed, so its figures after step %d do not compare with the earlier ones.", name, step)
    processes.on_main(lambda: tidy_folder(folder, saved))
    return step > end or (
        step == end and not processes.on_main(lambda: unfinished_side_jobs(folder, step, True, monitors))
    )


def _path_of(plan: Plan, saved: Checkpoint | None, processes: Processes) -> Verdict:
    config, card = plan.config, plan.card
    if saved and (kept := kept_path(saved.training.get("path"), config, processes)):
        return kept
    parts, steps = job_parts(config, objective_plan(config, card)), plan.end if plan.step < plan.end else 0
    return choose_path(config, card.model, config.global_batch_size, steps, processes, **parts)


def _trainer(plan: Plan, saved: Checkpoint | None, path: FastPath, processes: Processes) -> TrainStep:
    config, card = plan.config, plan.card
    model = fresh_model(card.model, config.global_seed)
    if plan.start:
        log.info(transfer(plan.start, model, card.class_names, card.named_classes))
        plan.start = None  # Frees the loaded weights, which are as large as the model.
    wrap = functools.partial(distribute, processes=processes) if processes.count > 1 else None
    speed = config.on_device(processes.device).on_path(path)
    trainer = TrainStep(model.to(processes.device), plan.objective, config, speed, wrap, path.tiles)
    if saved:
        saved.restore(trainer.state())
        restore_loss_totals(trainer, saved.training["windows"], processes)
    return trainer


@usual_torch_state()
def train(settings: Mapping[str, Any]) -> Path:
    """Takes the fields of `TrainConfig` that the user chose, trains to the end, and returns the run folder."""
    processes = current_processes()
    PluginConfig.parse({"plugin": settings.get("plugin")}).load_plugins()
    place = StartConfig.parse({name: settings[name] for name in StartConfig.model_fields if name in settings})
    run_dir = place.run_dir
    # A new folder is made only once the settings and the data have passed, so that a mistake leaves nothing behind.
    exists = processes.on_main(lambda: run_dir is not None and run_dir.exists())
    with ExitStack() as stack:
        saved = _claim(run_dir, processes, None if place.dry_run else stack) if run_dir and exists else None
        plan = plan_run(settings, saved, processes)
        config, card, step, end = plan.config, plan.card, plan.step, plan.end
        if place.dry_run:
            processes.on_main(lambda: print(plan.describe()))
            return run_dir or config.results_dir
        monitors = Monitors(config, card, plan.examples, plan.held_out, processes)
        if saved:
            if _is_finished(saved, end, monitors, processes):
                log.info("%s has reached step %d. Give a larger --max-steps to go on.", run_dir, step)
                return saved.path.parents[1]
            log.info("Resuming from %s", saved.path)

        verdict = _path_of(plan, saved, processes)
        trainer = _trainer(plan, saved, verdict.path, processes)
        folder = run_dir or processes.on_main(lambda: numbered_folder(config.results_dir, card.model.name))
        if not exists and _claim(folder, processes, stack):
            raise UserError(f"Another job wrote to {folder} just now. Run the command again to resume from there.")
        speed, device = trainer.speed, device_name(processes.device)
        facts = {"step": step, "processes": processes.count, "device": device, "precision": speed.precision}
        facts |= verdict.record() | ({"allow_changed": config.allow_changed} if config.allow_changed else {})
        processes.on_main(lambda: prepare_folder(folder, plan.all_settings(), saved))
        processes.on_main(lambda: record_start(folder, facts))
        log.info("%s Writing to %s", plan.headline(), folder)
        log.info(
            "%d x %s, %s, %s, %s. Backend: %s",
            processes.count, device, speed.precision, "compiled" if speed.compile else "not compiled",
            "graphed" if speed.cuda_graph else "not graphed", trainer.backend,
        )  # fmt: skip
        record = plan.record | {"monitors": monitors.inputs, "path": path_record(verdict.path, processes.device)}
        Loop(config, card, plan.examples, trainer, monitors, processes, folder, record, step).run(end)
        log.info("Done. Draw from it with: vca-gen sample --ckpt %s", folder)
        return folder
