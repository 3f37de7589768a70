"""Starts or resumes a training run."""

import functools
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vca_gen.data.examples import Examples
from vca_gen.data.opening import open_examples
from vca_gen.diffusion.objective import objective_for
from vca_gen.models.backbone import fresh_model
from vca_gen.models.cost import parameter_count
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output, sole_writer
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.precision import device_name
from vca_gen.runtime.processes import Processes, current_processes
from vca_gen.training import identity as run_identity
from vca_gen.training import planning
from vca_gen.training.checkpoints import Checkpoints, Saved
from vca_gen.training.config import Place, RunConfig, TrainConfig
from vca_gen.training.distributed import distribute
from vca_gen.training.loop import Loop, restore_window
from vca_gen.training.monitors import Monitors
from vca_gen.training.run_folder import (
    AWAITS_AN_IMAGE,
    check_existing_folder,
    numbered_folder,
    owed_at,
    prepare_folder,
    record_start,
    tidy_folder,
)
from vca_gen.training.speed import choose_path
from vca_gen.training.step import TrainStep
from vca_gen.weights.card import ModelCard
from vca_gen.weights.transfer import transfer

log = logging.getLogger(__name__)


def _claim(folder: Path, processes: Processes, stack: ExitStack) -> Saved | None:
    """Takes the folder's lock and then finds its checkpoint, which therefore stays the newest."""
    processes.on_main(lambda: check_existing_folder(folder) if folder.exists() else None)
    processes.on_main(lambda: stack.enter_context(sole_writer(folder)))
    saved = Checkpoints(folder).newest()
    if len(set(processes.gather(saved and saved.card.step))) > 1:
        raise UserError(f"The processes see different checkpoints in {folder}. It must be on a shared file system.")
    return saved


def _check_resume(
    saved: Saved,
    identity: dict[str, Any],
    config: TrainConfig,
    examples: Examples,
    init_from: Any,
    processes: Processes,
) -> None:
    if init_from:
        processes.on_main(lambda: run_identity.check_start(saved, str(init_from), config))
    allowed, seen = set(config.allow_changed), saved.training.get("seen")
    # Where every file that the run has read is as it was, it is the run that the mended data would have given.
    mendable = seen and (saved.path.parents[1] / AWAITS_AN_IMAGE).exists()
    if mendable and seen == run_identity.seen_so_far(examples, config, saved.card.step or 0):
        allowed.add("data")
    run_identity.check_resume(saved, identity, allowed)


def _is_finished(saved: Saved, end: int, monitors: Monitors, processes: Processes) -> bool:
    """Whether nothing is left to do, of the training or of its last step's side jobs."""
    folder, step, before = saved.path.parents[1], saved.card.step or 0, saved.training.get("monitors", {})
    for name in (name for name, now in monitors.inputs.items() if before.get(name, now) != now):
        log.warning("%s has changed, so its figures after step %d do not compare with the earlier ones.", name, step)
    processes.on_main(lambda: tidy_folder(folder, saved))
    return step > end or (step == end and not processes.on_main(lambda: owed_at(folder, step, True, monitors)))


def _all_settings(config: TrainConfig, given: dict[str, Any], card: ModelCard) -> dict[str, Any]:
    settings = config.model_dump(mode="json", include=set(RunConfig.model_fields))
    # Where the cosine's end was derived from this run's length, another run with this config must derive its own.
    settings |= {"decay_steps": None} | given | {"vae": card.vae, "image_size": card.image_size}
    settings["plugin"] = config.load_plugins()
    return settings | ({"channels": card.model.in_channels} if card.model.in_channels in (1, 3) else {})


def train(settings: Mapping[str, Any]) -> Path:
    """Takes the fields of `TrainConfig` that the user chose, trains to the end, and returns the run folder."""
    processes = current_processes()
    PluginConfig.parse({"plugin": settings.get("plugin")}).load_plugins()
    run_dir = Place.parse({"run_dir": settings.get("run_dir")}).run_dir
    # A new folder is made only once the settings and the data have passed, so that a mistake leaves nothing behind.
    exists = processes.on_main(lambda: run_dir is not None and run_dir.exists())
    with ExitStack() as stack:
        saved = _claim(run_dir, processes, stack) if run_dir and exists else None
        config = TrainConfig.parse(
            planning.continue_settings(saved.training["settings"] if saved else {}, dict(settings))
        )
        check_output(run_dir or config.results_dir, "--run-dir" if run_dir else "--results-dir", folder=True)
        config.require_trackers()
        config.warn_of_idle_settings()
        speed = config.on_device(processes.device, processes.count)
        if config.global_batch_size < processes.count:
            raise UserError(
                f"--global-batch-size {config.global_batch_size} is less than the {processes.count} processes."
            )

        start = None if saved else planning.load_start(config)
        config = planning.inherit(config, start.card) if start else config
        parent = saved.card if saved else start.card if start else None
        shape = planning.plan_shape(config, parent)
        examples = open_examples(config)
        end, given = config.total_steps(len(examples)), planning.given_settings(config)
        if config.lr_schedule == "cosine" and config.decay_steps is None:
            config = config.replace(decay_steps=saved.training["identity"]["decay_steps"] if saved else end)
        card = planning.plan_card(config, shape, examples)
        identity = run_identity.identity(config, card, examples)
        step = (saved.card.step or 0) if saved else 0
        if saved:
            _check_resume(saved, identity, config, examples, settings.get("init_from"), processes)
        monitors = Monitors(config, card, examples, planning.open_held_out(config, examples), processes)
        record: dict[str, Any] = {"identity": identity, "settings": given, "monitors": monitors.inputs}
        record["start"] = saved.training.get("start") if saved else start and run_identity.describe_start(start)
        if saved:
            if _is_finished(saved, end, monitors, processes):
                log.info("%s has reached step %d. Give a larger --max-steps to go on.", run_dir, step)
                return saved.path.parents[1]
            log.info("Resuming from %s", saved.path)

        verdict = choose_path(config, card.model, config.global_batch_size, end if step < end else 0, processes)
        speed = speed.on_path(verdict.path)
        model = fresh_model(card.model, config.global_seed)
        if start:
            log.info(transfer(start, model, card.class_names, card.named_classes))
            del start
        objective = objective_for(card.model.family, card.flow, processes.device)
        wrap = functools.partial(distribute, processes=processes) if processes.count > 1 else None
        trainer = TrainStep(model.to(processes.device), objective, config, speed, wrap, verdict.path.tiles)
        if saved:
            saved.restore(trainer.state())
            restore_window(trainer, saved.training["windows"], processes)

        folder = run_dir or processes.on_main(lambda: numbered_folder(config.results_dir, card.model.name))
        if not exists and _claim(folder, processes, stack):
            raise UserError(f"Another job wrote to {folder} just now. Run the command again to resume from there.")
        processes.on_main(lambda: prepare_folder(folder, _all_settings(config, given, card), saved))
        log.info(
            "%s with %s attention, %s parameters, on %s examples in %d class(es). Writing to %s",
            card.model.name, card.model.attention, f"{parameter_count(model):,}",
            f"{len(examples):,}", len(card.class_names), folder,
        )  # fmt: skip
        log.info(
            "%d x %s, %s, %s, %s. Backend: %s",
            processes.count, device_name(processes.device), speed.precision,
            "compiled" if speed.compile else "not compiled", "graphed" if speed.cuda_graph else "not graphed",
            trainer.backend,
        )  # fmt: skip
        allowances = {"allow_changed": config.allow_changed} if config.allow_changed else {}
        hardware = {"processes": processes.count, "device": device_name(processes.device), "precision": speed.precision}
        processes.on_main(lambda: record_start(folder, {"step": step} | hardware | verdict.record() | allowances))
        Loop(config, card, examples, trainer, monitors, processes, folder, record, step).run(end)
        log.info("Done. Draw from it with: vca-gen sample --ckpt %s", folder)
        return folder
