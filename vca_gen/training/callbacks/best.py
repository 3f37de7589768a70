"""--keep-best: the run's best weights so far, and the rule by which it stops."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from vca_gen.evaluation.scorer.scorer import Score
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.tensor_files import DamagedFile
from vca_gen.training.callbacks.base import Run
from vca_gen.training.callbacks.drawing import Way
from vca_gen.training.tracking import COPIES, ERROR, IS_COPYING, judged_lines, read_metrics
from vca_gen.weights.card import ModelCard
from vca_gen.weights.native import BEST_FILE, read_native, write_weights

log = logging.getLogger(__name__)
# The run also goes on until it is this many times as long as at its best, since progress slows down.
_LONGER_THAN_THE_BEST = 1.4
_COPYING_SCORES_IN_A_ROW = 3


def logged_scores(run: Run) -> list[tuple[int, Score]]:
    """Each step so far at which the samples were judged against the run's present data, with their score. Those that
    were scored in another way than the last are left out."""
    lines = [line for line in read_metrics(run.folder) if run.plan.data.since_step < line["step"] <= run.schedule.step]
    key, lines = judged_lines(lines)
    return [
        (line["step"], Score(line[key], line.get(ERROR, 0), line[COPIES], bool(line[IS_COPYING]))) for line in lines
    ]


def reason_to_stop(scores: Sequence[tuple[int, Score]], patience: int) -> str | None:
    """Why a run with those scores is over, if it is. The held-out loss plays no part: it rises long before the samples
    stop improving."""
    if not scores or not patience:
        return None
    latest = [score.is_copying for _, score in scores[-_COPYING_SCORES_IN_A_ROW:]]
    if len(latest) == _COPYING_SCORES_IN_A_ROW and all(latest):
        return "its samples began to copy the training pictures"
    best = min(range(len(scores)), key=lambda index: scores[index][1].rank())
    if len(scores) - 1 - best >= patience and scores[-1][0] >= _LONGER_THAN_THE_BEST * scores[best][0]:
        return "its samples stopped improving"
    return None


def samples_behind(card: ModelCard) -> int:
    """The number of samples by which those weights were last judged."""
    return int(card.scores.get("samples", 0))


class _Kept(NamedTuple):
    """The best weights' score under the present settings, and the number of samples that it is of."""

    score: Score
    samples: int


class BestWeights:
    """The run's best.safetensors. Other weights replace it only by a better score that was taken in the very same way,
    and on no fewer samples than it has had, among which a copier could pass. Every rank takes part."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._kept: _Kept | None = None

    def _way(self, samples: int) -> dict[str, str]:
        """All that a score depends on besides the weights."""
        run = self._run
        pictures = run.plan.data.model_dump(mode="json", include={"content", "listing", "held_out"})
        return {"way": digest_of([run.scorer.extractor.fingerprint, run.config.preview_steps, samples, pictures])[:16]}

    def _card_on_disk(self) -> ModelCard | None:
        path = self._run.folder / BEST_FILE
        try:
            return read_native(path, None).card if path.exists() else None
        except DamagedFile:
            log.warning("Keeping the damaged file as %s", path.replace(f"{path}.damaged"))
            return None

    def _read_kept(self) -> _Kept | None:
        run = self._run
        card = run.processes.on_main(self._card_on_disk)
        if card is None:
            return None
        samples, own = max(run.config.score_samples, samples_behind(card)), card.scores
        if card.scoring == self._way(samples):
            return _Kept(Score(own["distance"], own["distance_error"], own[COPIES], bool(own[IS_COPYING])), samples)
        denoiser = run.denoiser_of(read_native(run.folder / BEST_FILE, None).tensors)
        return _Kept(run.scorer.judged(run.scorer.samples(denoiser, Way(), samples)), samples)

    def _write(self, score: Score, samples: int) -> None:
        run = self._run
        figures = {"distance": score.distance, "distance_error": score.error, "samples": samples}
        figures |= {COPIES: score.copies, IS_COPYING: score.is_copying}
        card = run.plan.card_now().replace(scores=figures, scoring=self._way(samples))
        groups = {group: tensors for group, tensors in run.trainer.state().items() if group in ("raw", "ema")}
        write_weights(run.folder / BEST_FILE, card, groups, origin=run.plan.origin)

    def score_and_keep(self) -> tuple[Score, bool]:
        """The score of the present weights, and whether they are now the best."""
        run, scorer = self._run, self._run.scorer
        kept = self._kept = self._kept or self._read_kept()
        denoiser = run.denoiser()
        score = decisive = scorer.judged(scorer.samples(denoiser, Way()))
        samples = kept.samples if kept else run.config.score_samples
        if kept and samples > run.config.score_samples:
            decisive = scorer.judged(scorer.samples(denoiser, Way(), samples))
        if kept and decisive.rank() >= kept.score.rank():
            return score, False
        run.processes.on_main(lambda: self._write(decisive, samples))
        self._kept = _Kept(decisive, samples)
        return score, True
