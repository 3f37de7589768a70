"""--by-class: each class's distance to the real images of that class."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vca_gen.data.labels.classes import caption, match_classes
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import metric_on
from vca_gen.evaluation.metrics.fidelity import kernel_distance
from vca_gen.evaluation.metrics.frechet import frechet_distance_of_points
from vca_gen.evaluation.summary import Summary
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress

_KID_SUBSETS = 10
_NONE = torch.empty(0)


class ClassPair(NamedTuple):
    """One class, with its label among the samples and among the real images."""

    name: str
    ours: int
    theirs: int
    """-1 where the real images lack the class."""


def pair_classes(names: Sequence[str], named: bool, reference: ImageSet, complete: bool = True) -> list[ClassPair]:
    """Finds each of the samples' classes in the reference: by name, or by position where a side has no names.

    Where `names` is not `complete`, it may lack the last classes.
    """
    real = reference.class_names
    if not (named or complete):
        names = [str(index) for index in range(max(len(names), len(real)))]
    if not (named and reference.named_classes) and set(names) == set(real) and list(names) != real:
        raise UserError(
            f"The classes of the samples or of {reference.path} are bare indices, and the other's are numbers in "
            "another order, so they could match by position or by name. Write the samples with --sample-dir, which "
            "keeps names."
        )
    found = match_classes(names, named, real, reference.named_classes)
    found = found or {index: real.index(name) for index, name in enumerate(names) if name in real}
    if not found:
        raise UserError(
            f"--by-class finds none of the samples' classes, such as '{names[0]}', in {reference.path}, which has "
            f"{len(real):,}, such as '{real[0]}'."
        )
    return [
        ClassPair(caption(name if named or index not in found else real[found[index]]), index, found.get(index, -1))
        for index, name in enumerate(names)
    ]


def class_table(
    pairs: Sequence[ClassPair], distances: Sequence[str], samples: Sequence[Summary], references: Sequence[Summary]
) -> list[dict[str, Any]]:
    """A row for each class, the worst by the first distance first. A class with under two images on a side has no
    distances, and comes last. `distances` holds the key of each feature set's distance."""
    rows = []
    for name, label, real_label in progress(pairs, desc="scoring classes"):
        row: dict[str, Any] = {"class": name}
        for key, summary, reference in zip(distances, samples, references, strict=True):
            ours, theirs = summary.by_class.get(label, _NONE), reference.by_class.get(real_label, _NONE)
            row |= {"samples": len(ours), "reference": len(theirs), key: None, metric_on("kid", key): None}
            if min(len(ours), len(theirs)) > 1:
                row[key] = frechet_distance_of_points(ours, theirs)
                row[metric_on("kid", key)] = kernel_distance(ours, theirs, _KID_SUBSETS)[0]
        if row["samples"] or row["reference"]:
            rows.append(row)
    return sorted(rows, key=lambda row: math.inf if row[distances[0]] is None else -row[distances[0]])
