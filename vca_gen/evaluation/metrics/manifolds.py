"""Metrics from nearest-neighbour balls: precision and recall (Kynkäänniemi et al., arXiv 1904.06991) with ADM's k of 3,
and density and coverage (Naeem et al., arXiv 2002.09797) with their k of 5."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vca_gen.evaluation.metrics.inputs import as_feature_pair
from vca_gen.runtime.devices import tf32
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress

NEIGHBOURS, DENSITY_NEIGHBOURS = 3, 5
_ROWS = 1024


def _squared_distances(rows: Tensor, columns: Tensor, label: str) -> Iterator[Tensor]:
    """Yields the squared distances a strip of rows at a time, since the whole table for 50,000 samples takes 10 GB."""
    lengths = torch.linalg.vector_norm(columns, dim=1).square()
    for strip in progress(rows.split(_ROWS), desc=label):
        strip = strip.to(columns.dtype)
        yield torch.addmm(lengths, strip, columns.T, alpha=-2).add_(strip.square().sum(1, keepdim=True)).clamp_(min=0)


def _radii(points: Tensor, neighbours: int = NEIGHBOURS) -> Tensor:
    # The nearest of all is the point itself.
    strips = _squared_distances(points, points, "neighbours")
    return torch.cat([strip.topk(neighbours + 1, largest=False).values[:, -1] for strip in strips])


def _distinct(points: Tensor, neighbours: int) -> Tensor:
    """The points without their repeats, which would shrink a ball to nothing. A repeat may differ by rounding."""
    wide, repeats = points.double(), []
    tolerance = 1e-11 * wide.square().sum(1).max()
    for number, strip in enumerate(_squared_distances(wide, wide, "repeats")):
        repeats.append((strip <= tolerance).tril_(number * _ROWS - 1).any(1))
    distinct = points[~torch.cat(repeats)]
    if len(distinct) <= neighbours:
        raise UserError(f"the reference needs more than {neighbours} different images")
    return distinct


def precision_and_recall(samples: Tensor, reference: Tensor) -> tuple[float, float]:
    """The share of samples inside some reference ball, and the share of the reference inside some sample's.

    Args:
        samples: Features of the generated images, one row each.
        reference: Features of the real ones.
    """
    samples, reference = as_feature_pair(samples, reference, NEIGHBOURS + 1, "Precision and recall")
    distinct = _distinct(reference, NEIGHBOURS)
    if len(distinct) < 0.99 * len(reference):  # ADM keeps the few repeats of its own references.
        reference = distinct
    precise, recalled = 0, torch.zeros(len(reference), dtype=torch.bool, device=reference.device)
    with tf32(False):
        reference_radii, sample_radii = _radii(reference), _radii(samples).split(_ROWS)
        for strip, radii in zip(
            _squared_distances(samples, reference, "precision and recall"), sample_radii, strict=True
        ):
            precise += int((strip <= reference_radii).any(1).sum())
            recalled |= (strip <= radii[:, None]).any(0)
    return precise / len(samples), int(recalled.sum()) / len(reference)


def density_and_coverage(samples: Tensor, reference: Tensor) -> tuple[float, float]:
    """The mean number of reference balls that hold a sample, over k, and the share of those balls that hold any.

    Args:
        samples: Features of the generated images, one row each.
        reference: Features of the real ones.
    """
    samples, reference = as_feature_pair(samples, reference, 1, "Density and coverage")
    reference, held = _distinct(reference.double(), DENSITY_NEIGHBOURS), 0
    # A sample that equals a ball's k-th neighbour lies on its edge, and rounding must not move it inside.
    radii = _radii(reference, DENSITY_NEIGHBOURS) - 1e-12 * reference.square().sum(1)
    covered = torch.zeros_like(radii, dtype=torch.bool)
    for strip in _squared_distances(samples, reference, "density and coverage"):
        inside = strip < radii
        held += int(inside.sum())
        covered |= inside.any(0)
    return held / (DENSITY_NEIGHBOURS * len(samples)), int(covered.sum()) / len(reference)
