"""The end of a run under --keep-best: it picks the guidance, draws a grid, and says how good the model is."""

import logging
from collections.abc import Sequence

from vca_gen.evaluation.metrics.frechet import distance_of_parts
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.storage.files import write_text
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.request import quick_sampling
from vca_gen.training.auto.rules import FEWEST_TO_LEARN_FROM
from vca_gen.training.callbacks.base import ClosingReport, Run
from vca_gen.training.callbacks.best import IS_COPYING, logged_scores, reason_to_stop
from vca_gen.training.callbacks.judge import Measured, Score
from vca_gen.training.callbacks.scorer import Scorer
from vca_gen.training.planning.plan import Plan
from vca_gen.weights.card import ModelCard
from vca_gen.weights.native import BEST_FILE, read_group, read_header, read_native, write_weights

log = logging.getLogger(__name__)

_VERDICT, _GRID = "verdict.txt", "grid.png"
# Tried in this order, for as long as each is clearly better than the one before.
_SCALES = (1.0, 1.5, 2.0, 3.0)
# The first guidance is taken even at this much more distance, since its samples show their class far more clearly.
_DISTANCE_TOLERATED, _CLEARLY_BETTER = 1.15, 0.9
_GRID_PICTURES = 40
_NEAR_THE_REAL = 1.5
# Loading the classifier's library and fitting it.
_CLASSIFIER_SECONDS = 2


def _scales_to_try(card: ModelCard) -> tuple[float, ...]:
    if card.fixed_guidance or not card.has_null_class or len(card.trained_classes()) == 1:
        return (card.fixed_guidance or 1.0,)
    return _SCALES


def _seconds_to_conclude(run: Run, scale: float) -> float:
    held_out = run.drawer.of_the_drawn_shape(run.plan.held_out)
    return run.drawer.seconds(_GRID_PICTURES, scale) + run.scorer.seconds_to_measure(held_out) + _CLASSIFIER_SECONDS


def _best_guidance(run: Run, denoiser: Denoiser) -> tuple[float, Measured]:
    """The scale whose samples are nearest to the real pictures without copying, and those samples. Scales that the
    time limit leaves no room for are not tried."""
    scorer, (first, *others) = run.scorer, _scales_to_try(run.plan.card)
    best = first, scorer.samples(denoiser, first)
    to_beat = _DISTANCE_TOLERATED * scorer.judged(best[1]).distance
    for scale in others:
        [is_late] = run.processes.any(
            scorer.seconds(scale) + _seconds_to_conclude(run, scale) > run.schedule.seconds_left()
        )
        if is_late and scale != others[0]:
            break
        samples = scorer.samples(denoiser, scale)
        score = scorer.judged(samples)
        if score.is_copying or score.distance > to_beat:
            break
        best, to_beat = (scale, samples), _CLEARLY_BETTER * score.distance
    return best


def _figures(scorer: Scorer, samples: Measured) -> dict[str, float]:
    """The samples' figures beside those of the held-out pictures, whose distances are both of equally many."""
    judge, held_out = scorer.judge, scorer.measured_held_out()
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
        more = "the same command again" if scores and scores[-1][0] < plan.schedule.most else "a larger --max-steps"
        return f"more training, with {more}"
    return "a larger model, which a new run with a larger --max-minutes would choose"


def _in_words(run: Run, card: ModelCard) -> str:
    plan, figures, scores = run.plan, card.scores, logged_scores(run)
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
    advice = _advice(plan, card, scores)
    lines.append(f"What would help most is {advice}.")
    if advice.startswith("more pictures"):
        lines.append(f"After adding pictures, go on with: vca-gen train --run-dir {run.folder} --allow-changed data")
    return "\n".join([*lines, f"See {run.folder / _GRID}"])


class Verdict(ClosingReport):
    """Picks the best weights' guidance, and writes the grid and the verdict. Every rank takes part. The trainer's EMA
    is overwritten, so this comes last."""

    title, files = "verdict", (_VERDICT, _GRID)

    def expected_seconds(self) -> float:
        scales = _scales_to_try(self.run.plan.card)[:3]  # The search seldom gets to the last.
        return sum(map(self.run.scorer.seconds, scales)) + _seconds_to_conclude(self.run, scales[-1])

    def __call__(self) -> None:
        run, path = self.run, self.run.folder / BEST_FILE
        model = run.trainer.ema.current()
        model.load_state_dict(read_native(path, None).tensors)
        denoiser = run.denoiser(model)
        scale, samples = _best_guidance(run, denoiser)

        def conclude() -> None:
            header = read_header(path)
            sampling = quick_sampling(run.plan.card) | run.plan.card.sampling | {"cfg_scale": scale}
            card = ModelCard.parse(header["card"])
            card = card.replace(sampling=sampling, scores=card.scores | _figures(run.scorer, samples))
            # They are copied, since Windows cannot replace a file while its tensors are still mapped.
            groups = {
                group: {name: each.clone() for name, each in read_group(path, header, group).items()}
                for group in header["crc32"]
            }
            write_weights(path, card, groups, origin=run.plan.origin)
            save_picture(draw_grid(*run.drawer.pictures(denoiser, scale, _GRID_PICTURES), 8), run.folder / _GRID)
            words = _in_words(run, card)
            write_text(run.folder / _VERDICT, words + "\n")
            log.info(words)

        self.processes.on_main(conclude)
