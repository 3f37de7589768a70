"""--keep-best: the run's best weights so far, and the rule by which it stops."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vca_gen.runtime.storage.tensor_files import DamagedFile
from vca_gen.training.callbacks.base import Run
from vca_gen.training.callbacks.judge import Score
from vca_gen.training.tracking import read_metrics
from vca_gen.weights.native import BEST_FILE, read_native, write_weights

COPIES, IS_COPYING = "copies", "is_copying"
# The run also goes on until it is this many times as long as at its best, since progress slows down.
_LONGER_THAN_THE_BEST = 1.4
_COPYING_SCORES_IN_A_ROW = 3
# A distance within this factor of the least is a tie, which goes to the later weights.
_TIE = 1.03


def logged_scores(run: Run) -> list[tuple[int, Score]]:
    """Each step so far at which the samples were judged against the run's present data, with their score."""
    key, since = run.config.score_key, run.plan.data.since_step
    return [
        (line["step"], Score(line[key], line[COPIES], bool(line[IS_COPYING])))
        for line in read_metrics(run.folder)
        if key in line and COPIES in line and since < line["step"] <= run.schedule.step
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


def _kept_score(path: Path, key: str) -> Score | None:
    """The score of the weights in the file, if it is whole and they were scored in the same way."""
    with suppress(DamagedFile, FileNotFoundError):
        card = read_native(path, None).card
        if key in card.scores:
            return Score(card.scores[key], card.scores[COPIES], bool(card.scores[IS_COPYING]))
    return None


def keep_if_best(run: Run, score: Score) -> None:
    key, path = run.config.score_key, run.folder / BEST_FILE
    kept = _kept_score(path, key)
    earlier = [each.distance for _, each in logged_scores(run) if not each.is_copying]
    is_a_tie = not score.is_copying and score.distance <= _TIE * min(earlier, default=0)
    if kept is None or score.rank() < kept.rank() or is_a_tie:
        scores = {key: score.distance, COPIES: score.copies, IS_COPYING: score.is_copying}
        groups = {group: tensors for group, tensors in run.trainer.state().items() if group in ("raw", "ema")}
        write_weights(path, run.plan.card_now().replace(scores=scores), groups, origin=run.plan.origin)
