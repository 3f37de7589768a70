"""An automatic run's plan in plain words, with the time, memory and disk that it expects."""

import math

from vca_gen.evaluation.scorer.yardsticks import MOST_REFERENCE
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.runtime.devices import device_name
from vca_gen.runtime.processes import Processes
from vca_gen.training.planning.budget import Budget
from vca_gen.training.planning.plan import Plan
from vca_gen.training.preparation.own_cache import cache_bytes_each

# Two rolling checkpoints, the last and the best, each of weights, their average and the optimiser's state.
_COPIES_OF_THE_WEIGHTS = 13
_BYTES_A_THUMBNAIL, _BYTES_OF_FEATURES = 3072, 4096


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _costs(plan: Plan, budget: Budget, processes: Processes) -> str:
    config = plan.config
    disk = 4 * plan.parameters * (_COPIES_OF_THE_WEIGHTS + 4 * (budget.end // config.ckpt_every))
    if config.encode:
        disk += plan.size_of_the_set * cache_bytes_each(plan.examples.shape, plan.card.vae)
    if config.keep_best:
        disk += (
            plan.size_of_the_set * _BYTES_A_THUMBNAIL + min(plan.size_of_the_set, MOST_REFERENCE) * _BYTES_OF_FEATURES
        )
    where = f"{processes.count} x {device_name(processes.device)}"
    line = (
        f"Expect up to {budget.in_words()}, {_size(plan.costs.memory)} of memory and {_size(disk)} of disk, on {where}."
    )
    if processes.device.type == "cuda":
        line += " That is without the speed-ups that the run then tries, which should allow more steps."
    return line


def plan_in_words(plan: Plan, steps: int) -> list[str]:
    """A line each on the data, the pictures, the model, the recipe, the length and the scores of a run of that many
    steps."""
    config, card, model, count = plan.config, plan.card, plan.card.model, len(plan.examples)
    held_out = "None is held out"
    if plan.held_out is not None:
        held_out = f"{len(plan.held_out):,} " + (
            "are taken from --val-path" if config.val_path else "more are held out"
        )
    if card.vae == PIXELS:
        form = "grey pixels" if model.in_channels == 1 else "colour pixels"
    else:
        form = f"latents of {card.vae}"
    ways = [f"{config.optimizer} at a rate of {config.lr:.2g}", f"batch {config.global_batch_size}"]
    if config.augment:
        ways.append(f"augmented by {', '.join(config.augment)}")
    if config.balance_classes:
        ways.append("every class equally often")
    if config.micro_batch_size:
        ways.append(f"{config.micro_batch_size} pictures at a time")
    lines = [
        f"Data: {count:,} pictures in {len(card.class_names):,} class(es). {held_out}.",
        f"Pictures: {card.image_size} px, as {form}{', encoded once into the run' if config.encode else ''}.",
        f"Model: {model.description}, {plan.parameters:,} parameters, {math.prod(model.grid)} tokens.",
        f"Recipe: {', '.join(ways)}.",
        f"Length: about {steps:,} steps, or {steps * config.global_batch_size / count:,.1f} passes over the pictures.",
    ]
    if config.keep_best and config.score_every < steps:
        lines.append(
            f"Every {config.score_every:,} steps it scores {config.score_samples} samples by {config.features} and "
            "looks for copies. It keeps the best that do not copy, and stops once they no longer improve."
        )
    elif config.keep_best:
        lines.append(f"At its end it scores {config.score_samples} samples by {config.features} and looks for copies.")
    return lines


def summary(plan: Plan, budget: Budget, processes: Processes) -> str:
    return "\n".join([*plan_in_words(plan, budget.end), _costs(plan, budget, processes), *plan.notes])
