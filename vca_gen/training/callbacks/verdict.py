"""The end of a run under --keep-best: it picks the guidance, draws a grid, and says how good the model is."""

import logging
import math
import re
from collections.abc import Iterator, Sequence

from vca_gen.evaluation.scorer.findings import figures_of, findings, looks_real
from vca_gen.evaluation.scorer.scorer import Report, Score
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.storage.files import write_text
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.request import quick_sampling
from vca_gen.training.auto.rules import FEWEST_TO_LEARN_FROM
from vca_gen.training.callbacks.base import ClosingReport, Run
from vca_gen.training.callbacks.best import logged_scores, reason_to_stop, samples_behind
from vca_gen.training.callbacks.drawing import Way
from vca_gen.training.callbacks.page import write_page
from vca_gen.training.planning.plan import Plan
from vca_gen.training.run_folder import VERDICT
from vca_gen.training.tracking import IS_COPYING, read_metrics
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.native import BEST_FILE, read_group, read_header, read_native, write_weights

log = logging.getLogger(__name__)

_GRID = "grid.png"
# Tried in this order, for as long as each is nearer to the real pictures than the one before.
_SCALES, _INTERNAL_FACTORS = (1.0, 1.5, 2.0, 3.0, 4.0), (1.25, 1.5, 1.8)
_GRID_PICTURES = 40
_COPIED_EARLIER = "copied_earlier_pictures"
_EARLIER_COPIES = (
    "It did copy before its pictures changed, and may still draw any that were removed. Those are not searched."
)
# Writing the best weights, the grid and the page.
_SECONDS_TO_WRITE = 2


def _ways_to_try(card: ModelCard) -> list[Way]:
    """From no guidance to the strongest. A model with no classes to be guided by is guided by its early head."""
    if card.fixed_guidance:
        return [Way(card.fixed_guidance)]
    if card.has_null_class and len(card.trained_classes()) > 1:
        return [Way(scale) for scale in _SCALES]
    return [Way(), *(Way(internal_guidance=factor) for factor in _INTERNAL_FACTORS if card.model.early_head)]


def _seconds_to_conclude(run: Run, way: Way) -> float:
    count = run.config.score_samples
    final_score = run.scorer.seconds(way._replace(as_shipped=True), count + run.scorer.expected_extras(count))
    return final_score + run.drawer.seconds(_GRID_PICTURES, way.scale, as_shipped=True) + _SECONDS_TO_WRITE


def nearest_way(tried: Iterator[tuple[Way, Score]]) -> Way | None:
    """The last of the ways to beat the one that was kept before it by a standard error, without copying. Several small
    gains may add up to that, so the search goes on while the distance falls. None if none was tried."""
    kept, to_beat, least = None, math.inf, math.inf
    for way, score in tried:
        if kept and (score.is_copying or score.distance >= least):
            break
        least = score.distance
        if score.distance + score.error < to_beat:
            kept, to_beat = way, score.distance
    return kept


def _best_guidance(run: Run, denoiser: Denoiser) -> Way:
    """The guidance whose samples are nearest to the real pictures. Any that the time limit leaves no room for is not
    tried."""
    scorer, (unguided, *others) = run.scorer, _ways_to_try(run.plan.card)

    def tried() -> Iterator[tuple[Way, Score]]:
        for way in others:
            ways = [unguided, way] if way is others[0] else [way]
            seconds = sum(map(scorer.seconds, ways)) + _seconds_to_conclude(run, way)
            if run.processes.any(seconds > run.schedule.seconds_left()) == [True]:
                return
            for each in ways:
                yield each, scorer.judged(scorer.samples(denoiser, each))

    return nearest_way(tried()) or unguided


def advice(plan: Plan, report: Report, scores: Sequence[tuple[int, Score]]) -> str:
    """What would help the model most."""
    if report.copies.whole.is_copying:
        return "more pictures, since even its best weights copy"
    if report.copies.is_copying_anywhere:
        return "more pictures of the kinds that it copies"
    if any(score.is_copying for _, score in scores[-2:]):
        mend = "more pictures" if plan.config.augment else "more pictures, or a new run with --augment flip shift zoom"
        return f"{mend}, since training any longer makes it copy"
    if plan.size_of_the_set < FEWEST_TO_LEARN_FROM:
        return "more pictures. This set is too small to learn from without copying"
    if looks_real(report):
        return "more pictures, since this measure leaves little to gain from training"
    if not reason_to_stop(scores, plan.config.patience):
        more = "the same command again" if scores and scores[-1][0] < plan.schedule.most else "a larger --max-steps"
        return f"more training, with {more}"
    return "a larger model, which a new run with a larger --max-minutes would choose"


def _in_words(run: Run, card: ModelCard, report: Report) -> list[str]:
    plan, scores = run.plan, logged_scores(run)
    reason = reason_to_stop(scores, plan.config.patience) or "its time or its steps ran out"
    most_helpful = advice(plan, report, scores)
    guidance = f"a guidance of {card.sampling['cfg_scale']:g}"
    if factor := card.sampling.get("internal_guidance"):
        guidance = f"an internal guidance of {factor:g}"
    lines = [
        f"Training ended because {reason}. The best model is that of step {card.step:,}, at {guidance}.",
        *findings(report, card.class_names),
        *([_EARLIER_COPIES] if card.scores.get(_COPIED_EARLIER) else []),
        f"What would help most is {most_helpful}.",
    ]
    if most_helpful.startswith("more pictures"):
        lines.append(f"After adding pictures, go on with: vca-gen train --run-dir {run.folder} --allow-changed data")
    return lines


def _copied_earlier_pictures(run: Run, best: ModelCard) -> bool:
    """Whether the run was found to copy, by the step of these weights, before its pictures changed. Those that it
    copied may be gone, so no search can clear it."""
    changed_at, step = run.plan.data.since_step, best.step or 0
    if best.scores.get(IS_COPYING) and step <= changed_at:
        return True
    return any(line.get(IS_COPYING) and line["step"] <= min(changed_at, step) for line in read_metrics(run.folder))


def _record(run: Run, best: LoadedWeights, way: Way, report: Report) -> ModelCard:
    """Writes the sampling and its figures into the best weights' file, and returns their card."""
    sampling = quick_sampling(best.card) | run.plan.card.sampling | {"cfg_scale": way.scale}
    if way.internal_guidance:
        sampling["internal_guidance"] = way.internal_guidance
    scores = figures_of(report)
    if _copied_earlier_pictures(run, best.card):
        scores |= {IS_COPYING: True, _COPIED_EARLIER: True}
    card = best.card.replace(sampling=sampling, scores=scores)
    features = re.sub(r"(?<=:).*[/\\]", "", run.config.features)  # An extractor may be named by its folder.
    card = card.replace(scoring={"drawing": card.fingerprint_of_drawing(best.tensors), "features": features})
    header = read_header(best.path)
    # They are copied, since Windows cannot replace a file while its tensors are still mapped.
    groups = {
        group: {name: each.clone() for name, each in read_group(best.path, header, group).items()}
        for group in header["crc32"]
    }
    best.tensors.clear()
    write_weights(best.path, card, groups, origin=run.plan.origin)
    return card


class Verdict(ClosingReport):
    """Picks the best weights' guidance, scores them as their users will draw from them, and writes the grid and the
    verdict. Every rank takes part. The trainer's EMA is overwritten, so this comes last."""

    title, files = "verdict", (VERDICT, _GRID)

    def expected_seconds(self) -> float:
        ways = _ways_to_try(self.run.plan.card)[:4]  # The search seldom gets further.
        search = sum(map(self.run.scorer.seconds, ways)) if len(ways) > 1 else 0
        return search + _seconds_to_conclude(self.run, ways[-1])

    def __call__(self) -> None:
        run, scorer = self.run, self.run.scorer
        best, model = read_native(run.folder / BEST_FILE, None), run.trainer.ema.current()
        model.load_state_dict(best.tensors)
        if not self.processes.is_main:
            best.tensors.clear()
        denoiser = run.denoiser(model)
        way = _best_guidance(run, denoiser)._replace(as_shipped=True)
        drawn = scorer.samples(denoiser, way, max(self.config.score_samples, samples_behind(best.card)))
        drawn = scorer.with_every_class(drawn, denoiser, way)

        def conclude() -> None:
            report = scorer.report(drawn)
            lines = _in_words(run, _record(run, best, way, report), report)
            grid = draw_grid(*run.drawer.pictures(denoiser, way, _GRID_PICTURES), 8)
            save_picture(grid, run.folder / _GRID)
            write_page(run, lines, grid)
            words = "\n".join([*lines, f"See {run.folder / _GRID}"])
            write_text(run.folder / VERDICT, words + "\n")
            log.info(words)

        self.processes.on_main(conclude)
