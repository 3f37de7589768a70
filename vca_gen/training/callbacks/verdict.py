"""The end of a run under --keep-best: it picks the guidance, draws a grid, and says how good the model is."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vca_gen.evaluation.metrics.frechet import distance_of_parts
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.storage.files import write_text
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.request import quick_sampling
from vca_gen.training.auto.rules import FEWEST_TO_LEARN_FROM
from vca_gen.training.callbacks.best import IS_COPYING, logged_scores, reason_to_stop
from vca_gen.training.callbacks.judge import Measured, Score
from vca_gen.training.monitors import Monitors
from vca_gen.training.planning.plan import Plan
from vca_gen.training.step import TrainStep
from vca_gen.training.tracking import read_metrics
from vca_gen.weights.card import ModelCard
from vca_gen.weights.native import BEST_FILE, read_group, read_header, read_native, write_weights

log = logging.getLogger(__name__)

VERDICT, GRID = "verdict.txt", "grid.png"
# Tried in this order, for as long as each is clearly better than the one before.
_SCALES = (1.0, 1.5, 2.0, 3.0)
# The first guidance is taken even at this much more distance, since its samples show their class far more clearly.
_DISTANCE_TOLERATED, _CLEARLY_BETTER = 1.15, 0.9
_GRID_PICTURES = 40
_NEAR_THE_REAL = 1.5
SCORES_AT_THE_END = 5
"""About how many periodic scores this takes as long as."""


def _best_guidance(monitors: Monitors, denoiser: Denoiser, card: ModelCard, chunk: int) -> tuple[float, Measured]:
    """The scale whose samples are nearest to the real pictures without copying, and those samples."""
    first, *others = _SCALES
    if card.fixed_guidance or not card.has_null_class or len(card.trained_classes()) == 1:
        first, others = card.fixed_guidance or 1.0, []
    best = first, monitors.samples(denoiser, chunk, first)
    to_beat = _DISTANCE_TOLERATED * monitors.judged(best[1]).distance
    for scale in others:
        samples = monitors.samples(denoiser, chunk, scale)
        score = monitors.judged(samples)
        if score.is_copying or score.distance > to_beat:
            break
        best, to_beat = (scale, samples), _CLEARLY_BETTER * score.distance
    return best


def _figures(monitors: Monitors, samples: Measured) -> dict[str, float]:
    """The samples' figures beside those of the held-out pictures, whose distances are both of equally many."""
    judge, held_out = monitors.judge, monitors.measured_held_out()
    figures = {"recognised": judge.recognised(samples), "distance": judge.distance(samples.features)}
    figures["copies_when_guided"] = judge.score(samples).copies
    if held_out:
        count = min(len(samples.features), len(held_out.features))
        for name, pictures in (("distance", samples), ("distance_held_out", held_out)):
            figures[name] = distance_of_parts(pictures.features, count, judge.reference)
        figures["recognised_held_out"] = judge.recognised(held_out)
    return {name: value for name, value in figures.items() if value is not None}


def _advice(plan: Plan, card: ModelCard, scores: Sequence[tuple[int, Score]]) -> str:
    figures, has_stopped = card.scores, reason_to_stop(scores, plan.config.patience)
    if len(plan.examples) < FEWEST_TO_LEARN_FROM or figures[IS_COPYING]:
        return "more pictures. This set is too small to learn from without copying"
    if any(score.is_copying for _, score in scores[-2:]):
        mend = "more pictures" if plan.config.augment else "more pictures, or a new run with --augment flip shift zoom"
        return f"{mend}, since training any longer makes it copy"
    if figures["distance"] < _NEAR_THE_REAL * figures.get("distance_held_out", 0):
        return "more pictures. By this measure the samples are already near to real ones"
    if not has_stopped:
        more = "the same command again" if scores and scores[-1][0] < plan.end else "a larger --max-steps"
        return f"more training, with {more}"
    return "a larger model, which a new run with a larger --max-minutes would choose"


def _in_words(plan: Plan, card: ModelCard, folder: Path) -> str:
    figures, scores = card.scores, logged_scores(read_metrics(folder), plan.config.score_key)
    reason = reason_to_stop(scores, plan.config.patience) or "its time or its steps ran out"
    distance = f"The samples' distance to the real pictures is {figures['distance']:.3g}"
    if "distance_held_out" in figures:
        distance += f", where real held-out pictures have {figures['distance_held_out']:.3g}"
    lines = [
        f"Training ended because {reason}. The best model is that of step {card.step:,}, at a guidance of "
        f"{card.sampling['cfg_scale']:g}.",
        f"{distance}. Lower is better.",
    ]
    if "recognised" in figures:
        real = (
            f", and {figures['recognised_held_out']:.0%} of real held-out ones"
            if "recognised_held_out" in figures
            else ""
        )
        lines.append(f"A classifier recognises {figures['recognised']:.0%} of the samples as their class{real}.")
    share = f"{figures['copies_when_guided']:.1%} of the samples are copies of training pictures"
    lines.append(
        f"It copies: {share}." if figures[IS_COPYING] else f"It does not copy more than real pictures do: {share}."
    )
    return "\n".join([*lines, f"What would help most is {_advice(plan, card, scores)}.", f"See {folder / GRID}"])


def finish(plan: Plan, trainer: TrainStep, monitors: Monitors, processes: Processes, folder: Path) -> None:
    """Every rank takes part. The trainer's EMA is overwritten, so no step may follow."""
    path, chunk = folder / BEST_FILE, plan.config.images_at_a_time(processes.count)
    best, model = read_native(path, None), trainer.ema.current()
    model.load_state_dict(best.tensors)
    denoiser = Denoiser(model, trainer.precision, Speedups(backend=trainer.speedups.backend))
    scale, samples = _best_guidance(monitors, denoiser, best.card, chunk)

    def conclude() -> None:
        header = read_header(path)
        sampling = quick_sampling(plan.card) | plan.card.sampling
        card = ModelCard.parse(header["card"])
        card = card.replace(sampling=sampling | {"cfg_scale": scale}, scores=card.scores | _figures(monitors, samples))
        groups = {group: read_group(path, header, group) for group in header["crc32"]}
        write_weights(path, card, groups, origin=header["origin"])
        save_picture(monitors.grid(denoiser, chunk, scale, _GRID_PICTURES), folder / GRID)
        words = _in_words(plan, card, folder)
        write_text(folder / VERDICT, words + "\n")
        log.info(words)

    processes.on_main(conclude)
