"""What is read from the entries of comparison.json: each variant's figures by seed, and a sweep's best rates."""

import statistics
from collections import defaultdict
from typing import Any

from vca_gen.evaluation.report import distance_key

Variant = dict[str, Any]
# Between a variant's name and its learning rate.
RATE_MARK = "@"


def by_seed(variant: Variant, key: str) -> dict[int, Any]:
    """Each seed's value of `key`, which is a key of a run's record, or `distance` for its Fréchet distance."""
    return {
        run["seed"]: run["metrics"][distance_key(run["metrics"])] if key == "distance" else run[key]
        for run in variant["runs"]
    }


def mean_distance(variant: Variant) -> float:
    return statistics.fmean(by_seed(variant, "distance").values())


def sweeps(variants: list[Variant]) -> dict[str, list[Variant]]:
    """The variants grouped by recipe, each group in order of learning rate. Without --lrs each group has one."""
    found: dict[str, list[Variant]] = defaultdict(list)
    for variant in variants:
        found[variant.get("recipe") or variant["name"]].append(variant)
    return {recipe: sorted(rates, key=lambda each: each.get("lr", 0)) for recipe, rates in found.items()}


def at_best_rates(variants: list[Variant]) -> list[Variant]:
    """Each recipe's variant at the learning rate with the lowest mean distance. The first is the baseline."""
    return [min(rates, key=mean_distance) for rates in sweeps(variants).values()]
