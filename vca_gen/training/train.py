"""Starts or resumes a training run: it plans, checks the time, prepares, and hands over to the loop."""

import gc
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch

from vca_gen.models.building import fresh_model
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import device_name, usual_torch_state
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.runtime.progress import deadline
from vca_gen.runtime.selfcheck.decide import Selection
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.settings.resolver import Layers
from vca_gen.runtime.storage.files import sole_writer
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.training.auto.summary import summary
from vca_gen.training.batches import Batches
from vca_gen.training.callbacks.base import Callback, Run
from vca_gen.training.callbacks.choice import callbacks_of, take_up_undone
from vca_gen.training.callbacks.page import PAGE
from vca_gen.training.checkpoints import Checkpoint, Checkpoints
from vca_gen.training.config import StartConfig
from vca_gen.training.loop import run_loop
from vca_gen.training.planning.budget import Budget, budget_of, deadline_of, deadline_of_training
from vca_gen.training.planning.plan import Plan
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.planning.resuming import KEPT_SOURCE, keep_source, needs_its_source
from vca_gen.training.planning.settings import over_the_checkpoint
from vca_gen.training.preparation.fitting import fit_mixers
from vca_gen.training.preparation.own_cache import OWN_CACHE, has_own_cache, move_to_own_cache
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


def _in_words(run: Run, budget: Budget) -> str:
    if run.plan.is_automatic:
        return summary(run.plan, budget, run.processes)
    return f"Expect to reach step {budget.end:,} in {budget.in_words()}."


def _dry_run_text(run: Run, budget: Budget | None) -> str:
    """All of the settings are shown where the user has chosen the model, and else the plan's summary alone."""
    parts = [] if run.plan.is_automatic and run.config.is_open("model") else [run.plan.describe()]
    return "\n".join([*parts, _in_words(run, budget)] if budget else parts)


def _has_work_left(run: Run, callbacks: Sequence[Callback], saved: Checkpoint) -> bool:
    """Whether a resumed run has steps to take, or work of its last step that a kill cut off."""
    for name, now in run.fingerprint.items():
        if saved.training["monitors"].get(name, now) != now and not run.plan.takes_new_data:
            log.warning(
                "%s has changed, so its figures after step %d do not compare with the earlier ones.", name, saved.step
            )
    run.processes.on_main(lambda: tidy_folder(run.folder, saved))
    if not run.plan.takes_new_data and take_up_undone(run, callbacks):
        return True
    return not run.schedule.is_over


def _first_model(plan: Plan) -> Backbone:
    model = fresh_model(plan.card.model, plan.config.global_seed)
    if plan.start:
        log.info(transfer(plan.start, model, plan.card.class_names, plan.card.named_classes))
    return model


def _trainer(run: Run, model: Backbone, saved: Checkpoint | None, speedups: Speedups) -> TrainStep:
    plan, config, processes = run.plan, run.config, run.processes
    if plan.start:
        fit_mixers(model.to(processes.device), plan.start, plan, processes)
        plan.start = None  # Frees the loaded weights, which are as large as the model.
    ranks = processes if processes.is_joined else None
    trainer = TrainStep(model.to(processes.device), plan.loss, config, config, speedups, ranks, run.schedule.lr_at)
    if saved:
        saved.restore(trainer.state())
        # Each rank's running sums of the losses. If the number of processes has changed, every rank takes their mean.
        totals = torch.tensor(saved.training["windows"], dtype=torch.float64)
        own = totals[processes.rank] if len(totals) == processes.count else totals.mean(0)
        trainer.loss_totals[: len(own)].copy_(own.to(trainer.loss_totals.dtype))
    return trainer


def _announce(run: Run, selection: Selection) -> None:
    """Says how the run starts, and records that in its folder."""
    speedups, trainer, count, device = (
        selection.speedups,
        run.trainer,
        run.processes.count,
        device_name(run.processes.device),
    )
    facts = {"step": run.schedule.step, "processes": count, "device": device, "precision": trainer.precision}
    facts |= speedups.model_dump() | {"left_out": selection.left_out}
    if run.config.allow_changed:
        facts["allow_changed"] = run.config.allow_changed
    record_start(run.folder, facts)
    log.info("%s Writing to %s", run.plan.headline(), run.folder)
    log.info(
        "%d x %s, %s, %s, %s. Backend: %s",
        count, device, trainer.precision, "compiled" if speedups.compile else "not compiled",
        "graphed" if speedups.cuda_graph else "not graphed", trainer.backend,
    )  # fmt: skip


def _prepare(run: Run, saved: Checkpoint | None, seconds: float, is_claimed: bool, stack: ExitStack) -> None:
    """All from the self-check to the trainer. `seconds` is the time that is expected to be left for the steps."""
    plan, config, processes, schedule = run.plan, run.config, run.processes, run.schedule
    steps, recorded = 0 if schedule.is_over else schedule.end, saved.training["path"] if saved else None
    selection = speedups_of_run(config, plan.card.model, steps, seconds, processes, recorded)
    model = _first_model(plan)

    # A new folder is made only once the settings and the data have passed, so that a mistake leaves nothing behind.
    run.folder = config.run_dir or processes.on_main(lambda: numbered_folder(config.results_dir, plan.card.model.name))
    if not is_claimed and _claim(run.folder, processes, stack):
        raise UserError(f"Another job wrote to {run.folder} just now. Run the command again to resume from there.")
    if saved and not processes.on_main(saved.is_a_copy):
        plan.origin = saved.origin
    else:
        plan.origin = digest_of([str(run.folder.resolve()), plan.record["identity"], plan.record["start"]])[:16]
    processes.on_main(lambda: prepare_folder(run.folder, plan.all_settings(), saved))
    processes.on_main(lambda: keep_source(plan.start, config, run.folder))
    if has_own_cache(plan):
        move_to_own_cache(plan, run.folder, processes)
    if isinstance(plan.examples, SourceSamples):
        plan.examples.draw(run.folder, config.precision, processes)
    run.trainer = _trainer(run, model, saved, selection.speedups)
    processes.on_main(lambda: _announce(run, selection))


def _train(asked: Layers, began: float, stack: ExitStack) -> Path:
    processes = current_processes()
    PluginConfig.resolve(asked.only(["plugin"])).load_plugins()
    place = StartConfig.resolve(asked.only(StartConfig.model_fields))
    existing = processes.on_main(lambda: place.run_dir if place.run_dir and place.run_dir.exists() else None)
    saved = _claim(existing, processes, None if place.dry_run else stack) if existing else None
    minutes = over_the_checkpoint(asked, saved).max_minutes

    with deadline(deadline_of(began, minutes), f"--max-minutes {minutes:g}") if minutes else nullcontext():
        run = Run(plan_run(asked, saved, processes), processes)
        plan, schedule, callbacks = run.plan, run.schedule, callbacks_of(run)
        schedule.side_seconds = lambda end: sum(each.seconds_until(end) for each in callbacks)
        if not place.dry_run:
            if existing:
                names = [name for each in callbacks for name in each.files] + [OWN_CACHE] * has_own_cache(plan)
                names += [KEPT_SOURCE] * needs_its_source(run.config)
                processes.on_main(lambda: require_room_for(existing, names))
            for callback in callbacks:
                callback.check()
            if saved and not _has_work_left(run, callbacks, saved):
                more = "--patience 0" if saved.step < schedule.most else "a larger --max-steps"
                log.info("%s has reached step %d. Give %s to go on.", run.folder, saved.step, more)
                return run.folder

        budget = None
        if (plan.is_automatic or schedule.minutes) and not schedule.is_over:
            budget = budget_of(run, callbacks, began)
        if place.dry_run:
            processes.on_main(lambda: print(_dry_run_text(run, budget)))
            return run.folder
        if saved:
            log.info("Resuming from %s", saved.path)
        if budget:
            log.info(_in_words(run, budget))
        _prepare(run, saved, budget.seconds_for_steps if budget else math.inf, bool(existing), stack)
        for callback in callbacks:
            callback.start(stack)

    batches = Batches(
        plan.examples, plan.loss, run.config, processes, range(schedule.step, schedule.end), schedule.is_routed
    )
    run.data_wait = batches.wait
    schedule.start(deadline_of_training(run, began, time.monotonic()), run.trainer.speedups.warms_up)
    run_loop(run.trainer, iter(batches), schedule, callbacks, processes)
    if int(run.trainer.scaler.skipped) >= schedule.step > 0 and run.trainer.precision != "fp16":
        raise UserError(f"No step of {run.folder} had a finite loss and gradient, so its model has learned nothing.")
    log.info("Done. See %s, and draw from it with: vca-gen sample --ckpt %s", run.folder / PAGE, run.folder)
    return run.folder


@usual_torch_state()
def run_training(asked: Layers, began: float | None = None) -> Path:
    """Takes the user's flags and configs, trains to the end, and returns the run folder. A time limit counts from
    `began`, by `time.monotonic`, or else from now."""
    try:
        with ExitStack() as stack:
            return _train(asked, began or time.monotonic(), stack)
    finally:
        gc.collect()  # torch's optimisers and graphs lie in reference cycles, which would hold the GPU's memory.
