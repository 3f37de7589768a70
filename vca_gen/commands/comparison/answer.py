"""The sentence that answers a comparison's question: whose samples are nearer to the real pictures?"""

import math
from collections.abc import Sequence

from vca_gen.commands.comparison.entries import Entry
from vca_gen.runtime.tables import Figure

_CONFIDENCE = 0.95


def paired_gap(entry: Entry, baseline: Entry, key: str) -> Figure:
    """The entry's figure less the baseline's, seed by seed, so that what the two runs share cancels."""
    return Figure.over([value - baseline.runs[seed][key] for seed, value in entry.by_seed(key).items()])


def is_beyond_chance(gap: Figure, seeds: int) -> bool:
    """Student's two-sided test of the mean of that many paired differences. One seed can show nothing."""
    from scipy.stats import t

    if gap.spread is None:
        return False
    return bool(abs(gap.value) > t.ppf((1 + _CONFIDENCE) / 2, seeds - 1) * gap.spread / math.sqrt(seeds))


def _against(entry: Entry, baseline: Entry) -> str:
    gap, seeds = paired_gap(entry, baseline, "distance"), len(entry.runs)
    theirs = entry.figure("distance").value - gap.value
    change = f"its distance is {abs(gap.value) / theirs:.1%} {'lower' if gap.value < 0 else 'higher'}"
    steps, baseline_steps = (each.first_run["protocol"]["step"] for each in (entry, baseline))
    if steps != baseline_steps:
        change += f" after {steps:,} steps against {baseline_steps:,}"
    if copying := [each.name for each in (entry, baseline) if each.is_copying]:
        reason = f"the samples of {' and '.join(copying)} copy the training pictures, which lowers a distance"
        return f"{entry.name} cannot be ranked against {baseline.name}: {reason}."
    if is_beyond_chance(gap, seeds):
        word = "better" if gap.value < 0 else "worse"
        return f"{entry.name} is {word} than {baseline.name}: {change}, over {seeds} seeds."
    doubt = "one seed cannot show whether that is chance" if seeds == 1 else f"over {seeds} seeds that could be chance"
    return f"{entry.name} cannot be told from {baseline.name}: {change}, but {doubt}."


def answer(entries: Sequence[Entry]) -> str:
    """A sentence on each entry against the first."""
    baseline, *others = entries
    return (
        " ".join(_against(entry, baseline) for entry in others) or f"{baseline.name} has nothing to be compared with."
    )
