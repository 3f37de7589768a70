"""What a pipeline takes as an image's label: a class, None for no class, or a weighted mixture of those."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.labels.classes import class_index, class_indices
from vca_gen.diffusion.flow_solvers import TimedFunction
from vca_gen.runtime.errors import UserError
from vca_gen.weights.card import ModelCard

Label = int | None | dict[int | None, float]
"""A class index, None for no class, or weights that add up to 1."""


def _mixture(weights: Mapping[Any, Any], names: Sequence[str]) -> Label:
    values = [weight.item() if hasattr(weight, "item") else weight for weight in weights.values()]
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in values) or not sum(values):
        raise UserError(f"A mixture maps classes to weights of 0 or more, at least one of them above 0, not {weights}.")
    mixed: dict[int | None, float] = {}
    for label, weight in zip(weights, values, strict=True):
        index = None if label is None else class_index(label, names)
        mixed[index] = mixed.get(index, 0) + weight / sum(values)
    return mixed


def _parts(label: Label) -> list[tuple[int | None, float]]:
    return list(label.items()) if isinstance(label, dict) else [(label, 1.0)]


def read_labels(given: Any, card: ModelCard, guide: ModelCard | None = None) -> list[Label]:
    """One label or several, checked against the model and its guide, with names turned into indices."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    given = [given] if given is None or isinstance(given, numbers.Real | str | Mapping) else list(given)
    plain = iter(class_indices([each for each in given if not isinstance(each, Mapping | None)], card.class_names))
    labels: list[Label] = []
    for each in given:
        if isinstance(each, Mapping):
            labels.append(_mixture(each, card.class_names))
        else:
            labels.append(None if each is None else next(plain))
    has_no_class = any(index is None for label in labels for index, _ in _parts(label))
    if has_no_class and not all(each.has_null_class for each in (card, guide) if each):
        raise UserError("The label None needs a model that was trained with label dropout.")
    return labels


def most_parts(labels: Sequence[Label]) -> int:
    """The number of classes in the largest mixture, by which a batch's network calls are multiplied."""
    return max(len(_parts(label)) for label in labels)


def mixed_field(
    field_of: Callable[[Tensor], TimedFunction], labels: Sequence[Label], no_class: int, device: torch.device
) -> TimedFunction:
    """Each image's weighted mean of its classes' predictions. `field_of` takes one class index for each image."""
    count = most_parts(labels)
    rows = [_parts(label) for label in labels]
    for row in rows:  # A smaller mixture is filled up with its own first class, at no weight.
        row.extend([(row[0][0], 0.0)] * (count - len(row)))
    classes = torch.tensor([[no_class if index is None else index for index, _ in row] for row in rows], device=device)
    fields = [field_of(column.contiguous()) for column in classes.T]
    if count == 1:
        return fields[0]
    weights = torch.tensor([[weight for _, weight in row] for row in rows], device=device).T[..., None, None, None]

    def mixed(x: Tensor, *times: float) -> Tensor:
        return (weights * torch.stack([field(x, *times) for field in fields])).sum(0)

    return mixed
