"""How soon a run reaches a given distance."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from vca_gen.metrics.features import METRIC_NAMES
from vca_gen.training.tracking import read_metrics

# Seconds of training, each with the distance that was scored then.
Curve = Sequence[tuple[float, float]]


def distance_over_time(run: Path, batch_size: int) -> Curve:
    """The periodic score, against the seconds that the steps before it took. Monitors and saves are not counted."""
    curve, seconds, step = [], 0.0, 0
    for line in read_metrics(run):
        seconds += (line["step"] - step) * batch_size / max(line["images_per_second"], 0.05)
        step = line["step"]
        curve += [(seconds, value) for key, value in line.items() if key.rpartition("_")[0] in METRIC_NAMES.values()]
    return curve


def time_to_reach(curve: Curve, target: float) -> float | None:
    """A straight line between two scores lies above a curve that flattens out, so it errs on the late side."""
    if curve[0][1] <= target:
        return curve[0][0]
    for (start, above), (end, below) in itertools.pairwise(curve):
        if below <= target:
            return start + (end - start) * (above - target) / (above - below)
    return None


def share_of_time(pairs: Sequence[tuple[Curve, Curve]]) -> str:
    """For each seed a curve and its baseline's. Says what share of the baseline's time to its last score was needed."""
    shares = []
    for curve, baseline in pairs:
        # A baseline that has stopped improving is not charged for the time since.
        ours, theirs = (time_to_reach(each, baseline[-1][1]) for each in (curve, baseline))
        shares += [ours / theirs] if ours and theirs else []
    if len(shares) < len(pairs):
        return "not reached" + f" in {len(pairs) - len(shares)} of {len(pairs)} seeds" * bool(shares)
    mean = f"{statistics.fmean(shares):#.2g}"
    if any(curve[0][1] < baseline[-1][1] for curve, baseline in pairs):
        return f"at most {mean}"
    return mean + (f" ± {statistics.stdev(shares):.2f}" if len(shares) > 1 else "")
