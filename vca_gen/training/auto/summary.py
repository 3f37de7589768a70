"""An automatic run's plan in plain words, with the time, memory and disk that it expects."""

import math
import resource
import sys

import torch

from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.building import empty_model
from vca_gen.models.cost import parameter_count
from vca_gen.runtime.devices import device_name
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.timing import milliseconds_by_turns
from vca_gen.training.planning.plan import Plan
from vca_gen.training.preparation.own_cache import cache_bytes_each
from vca_gen.training.trials import TrainingJob

_SECONDS_TIMED = 0.15
# Scores, previews and saves, over the steps' own time, and the work before the first step and after the last.
_OVERHEAD, _FIXED_SECONDS = 1.12, 8
# The libraries that sampling and plots load later.
_LATER_BYTES = 150 * 2**20
# Two rolling checkpoints, the last and the best, each of weights, their average and the optimiser's state.
_COPIES_OF_THE_WEIGHTS = 13


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _timed_step(plan: Plan, processes: Processes) -> tuple[float, int]:
    """The seconds of a step on the plain form, and the bytes that the process needs for it on its device."""
    device, images = processes.device, math.ceil(plan.config.global_batch_size / processes.count)
    job = TrainingJob.of_run(plan.config, plan.card.model, images, device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        (milliseconds,) = milliseconds_by_turns([job.step_to_time(Speedups(), images, device)], 3, _SECONDS_TIMED)
    if device.type == "cuda":
        return milliseconds / 1000, torch.cuda.max_memory_reserved(device)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return milliseconds / 1000, resident + _LATER_BYTES


def _costs(plan: Plan, processes: Processes) -> tuple[int, str]:
    """The steps that there is time for, and a line on what they cost."""
    config, (step_seconds, memory) = plan.config, _timed_step(plan, processes)
    seconds = min(_FIXED_SECONDS + _OVERHEAD * step_seconds * plan.end, 60 * (config.max_minutes or math.inf))
    steps = min(plan.end, max(1, round((seconds - _FIXED_SECONDS) / _OVERHEAD / step_seconds)))
    disk = (
        4 * parameter_count(empty_model(plan.card.model)) * (_COPIES_OF_THE_WEIGHTS + 4 * (steps // config.ckpt_every))
    )
    if config.encode:
        disk += cache_bytes_each(plan.examples.shape) * round(len(plan.examples) / (1 - (config.val_share or 0)))
    where = f"{processes.count} x {device_name(processes.device)}"
    line = f"Expect up to {_duration(seconds)}, {_size(memory)} of memory and {_size(disk)} of disk, on {where}."
    if processes.device.type == "cuda":
        line += " The speed-ups that a run then tries should take a large part off that time."
    return steps, line


def outlook(plan: Plan, processes: Processes) -> str:
    config, card, model, count = plan.config, plan.card, plan.card.model, len(plan.examples)
    steps, costs = _costs(plan, processes)
    held_out = f"{len(plan.held_out):,} more are" if plan.held_out is not None else "None is"
    if card.vae == PIXELS:
        form = "grey pixels" if model.in_channels == 1 else "colour pixels"
    else:
        form = f"latents of {card.vae}"
    ways = [f"{config.optimizer} at a rate of {config.lr:.2g}", f"batch {config.global_batch_size}"]
    ways.append(f"augmented by {', '.join(config.augment)}" if config.augment else "no augmentation")
    parameters = parameter_count(empty_model(model))
    lines = [
        f"Data: {count:,} pictures in {len(card.class_names):,} class(es). {held_out} held out.",
        f"Pictures: {card.image_size} px, as {form}{', encoded once into the run' if config.encode else ''}.",
        f"Model: {model.description}, {parameters:,} parameters, {math.prod(model.grid)} tokens.",
        f"Recipe: {', '.join(ways)}.",
        f"Length: about {steps:,} steps, or {steps * config.global_batch_size / count:,.1f} passes over the pictures.",
    ]
    if config.keep_best:
        lines.append(
            f"Every {config.score_every:,} steps it scores {config.score_samples} samples and looks for copies. It "
            "keeps the best that do not copy, and stops once they no longer improve."
        )
    lines.append(costs)
    return "\n".join([*lines, *plan.notes])
