"""An evaluation's metrics for equally many samples, real pictures and pictures of noise."""

import functools
import statistics
from contextlib import suppress
from typing import Any

from torch import Tensor

from vca_gen.evaluation.metrics.features import metric_on
from vca_gen.evaluation.metrics.fidelity import Estimate
from vca_gen.evaluation.metrics.frechet import frechet_distance_of_points, parts_of
from vca_gen.evaluation.metrics.manifolds import density_and_coverage
from vca_gen.evaluation.scorer.yardsticks import Yardsticks
from vca_gen.evaluation.summary import Summary
from vca_gen.runtime.errors import UserError


class EqualCounts:
    """The Fréchet distance and coverage change with the number of pictures, so each set is cut to the smallest."""

    def __init__(self, yardsticks: Yardsticks, real_name: str) -> None:
        """`real_name` says what the real pictures are."""
        reference, self._key = yardsticks.reference, yardsticks.extractor.metric
        self._reference, self._real_name = reference.features, real_name
        self._distinct = reference.features[
            Summary(None, {}, reference.features, small=reference.small).distinct_points()
        ]
        self._yardsticks = yardsticks
        self._sets = {
            name: each.features for name, each in (("real", yardsticks.real), ("noise", yardsticks.noise)) if each
        }
        self._of_a_set = functools.cache(
            lambda name, count: self._figures(self._sets[name], count, getattr(yardsticks, f"{name}_distance"))
        )

    def _figures(self, points: Tensor, count: int, kernel_distance: Estimate | None) -> dict[str, float | None]:
        parts = parts_of(points, count)
        figures = {
            self._key: statistics.fmean(frechet_distance_of_points(part, self._reference) for part in parts),
            metric_on("kid", self._key): kernel_distance.value if kernel_distance else None,
        }
        with suppress(UserError):  # The reference is too small for them.
            pairs = [density_and_coverage(part, self._distinct) for part in parts]
            for name, values in zip(("density", "coverage"), zip(*pairs, strict=True), strict=True):
                figures[metric_on(name, self._key)] = statistics.fmean(values)
        return figures

    def __call__(self, samples: Tensor) -> dict[str, dict[str, Any]]:
        """By each metric's key: the `count`, what the real pictures are, and the three sets' figures."""
        count = min(map(len, (samples, *self._sets.values())))
        sets = {"samples": self._figures(samples, count, self._yardsticks.distance(samples))} | {
            name: self._of_a_set(name, count) for name in self._sets
        }
        about = {"count": count, "real_pictures": self._real_name, "real": None}
        return {key: about | {name: figures[key] for name, figures in sets.items()} for key in sets["samples"]}
