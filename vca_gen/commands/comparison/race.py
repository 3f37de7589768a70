"""How soon a run reaches a given distance."""

import itertools
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY
from vca_gen.training.run_folder import read_starts
from vca_gen.training.tracking import is_periodic_score, read_metrics
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

# (seconds of training, distance) at each periodic score.
TimedScores = Sequence[tuple[float, float]]


def seconds_at_each(lines: Sequence[dict[str, Any]], batch_size: int, warm_ups: Collection[int]) -> list[float]:
    """The cumulative seconds of training at each line of a log.

    Only the first run to need some code pays for compiling it. So an interval that holds the steps just after one of
    `warm_ups` is counted at the next interval's rate, if that is higher.
    """
    stretches = list(itertools.pairwise([0, *(line["step"] for line in lines)]))
    rates = [max(line["images_per_second"], 0.05) for line in lines]
    for number, (start, end) in reversed(list(enumerate(stretches[:-1]))):
        if any(start - CALLS_UNTIL_STEADY < step < end for step in warm_ups):
            rates[number] = max(rates[number : number + 2])
    seconds = ((end - start) * batch_size / rate for (start, end), rate in zip(stretches, rates, strict=True))
    return list(itertools.accumulate(seconds))


def distance_over_time(run: Path) -> TimedScores:
    """The periodic score, against the seconds that the steps before it took. Monitors and saves are not counted."""
    lines = read_metrics(run)
    fixed = read_header(run_checkpoints(run)[-1])["training"]["identity"]
    changes_of_work = {fixed.get("route_until"), fixed.get("align_until")} - {None}
    warm_ups = {0, *changes_of_work, *(start["step"] for start in read_starts(run))}
    times = seconds_at_each(lines, fixed["global_batch_size"], warm_ups)
    # The key holds the features and the number of samples, and scores that differ in either do not compare.
    key = next((key for line in lines for key in line if is_periodic_score(key)), "")
    return [(seconds, line[key]) for seconds, line in zip(times, lines, strict=True) if key in line]


def time_to_reach(curve: TimedScores, target: float) -> float | None:
    """The seconds until the curve first falls to `target`, or None if it never does. It interpolates linearly, which
    errs on the late side for a curve that flattens out."""
    if curve[0][1] <= target:
        return curve[0][0]
    for (start, above), (end, below) in itertools.pairwise(curve):
        if below <= target:
            return start + (end - start) * (above - target) / (above - below)
    return None


def share_of_time(pairs: Sequence[tuple[TimedScores, TimedScores]]) -> str:
    """A table cell: the time to reach the baseline's last score, as a share of the baseline's own time. `pairs` has
    (curve, baseline's curve) for each seed."""
    if any(baseline[0][1] <= baseline[-1][1] for _, baseline in pairs):
        return "unknown: the baseline was there by its first score"
    shares = []
    for curve, baseline in pairs:
        # A baseline that has stopped improving is not charged for the time since.
        ours, theirs = (time_to_reach(each, baseline[-1][1]) for each in (curve, baseline))
        if ours and theirs:
            shares.append(ours / theirs)
    if not shares:
        return "not reached"
    if len(shares) < len(pairs):
        return f"not reached in {len(pairs) - len(shares)} of {len(pairs)} seeds"
    mean = f"{statistics.fmean(shares):#.2g}"
    if any(curve[0][1] < baseline[-1][1] for curve, baseline in pairs):
        return f"at most {mean}"
    return f"{mean} ± {statistics.stdev(shares):.2f}" if len(shares) > 1 else mean
