"""The conditions of generated images: those that a user gives, or those of a dataset's examples."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.autoencoders.base import Autoencoder
from vca_gen.conditions.base import COLUMNS, IMAGE, ConditionInput
from vca_gen.data.condition_kinds import as_number
from vca_gen.data.conditions import as_array, create_condition
from vca_gen.data.dataset import Dataset
from vca_gen.data.labels.columns import loosely
from vca_gen.data.order import batch_indices
from vca_gen.generation.originals import Pictures, one_or_each, opened
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.registry import require_plugins
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)
ConditionRows = Callable[[Sequence[int]], dict[str, Tensor]]
"""From the numbers of generated images to a batch of each of their conditions, as `Dataset.read_conditions` gives."""
_UNUSUAL_DEVIATIONS = 4


class ExampleConditions:
    """Lends each of `count` generated images the label and conditions of one example, in a seeded order."""

    def __init__(self, examples: Dataset, count: int, seed: int) -> None:
        self._examples, self._chosen = examples, batch_indices(len(examples), count, seed, 0)

    def labels(self) -> list[int]:
        batches = (each.tolist() for each in self._chosen.split(64))
        return [label for each in batches for label in self._examples.read_batch(each, [False] * len(each))[1].tolist()]

    def rows(self, indices: Sequence[int]) -> dict[str, Tensor]:
        return self._examples.read_conditions(self._chosen[list(indices)].tolist(), [False] * len(indices))


def _for_each_image(value: Any, name: str, count: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise UserError(f"Give one value of '{name}', or one for each of the {count} labels, not {len(values)}.")
    return values


def _quantities(form: ConditionInput, given: dict[str, Any], count: int) -> Tensor:
    """(count, quantities), with NaN for each one that is not given."""
    table = torch.full((count, form.size), math.nan)
    for column, name in enumerate(form.names):
        if name not in given:
            continue
        numbers = [as_number(value) for value in _for_each_image(given[name], name, count)]
        if None in numbers:
            raise UserError(f"The condition '{name}' needs a number, not {given[name]!r}.")
        table[:, column], mean, deviation = torch.tensor(numbers), form.mean[column], form.deviation[column]
        if (table[:, column] - mean).abs().max() > _UNUSUAL_DEVIATIONS * deviation:
            log.warning(
                "In training, '%s' had a mean of %.3g and a deviation of %.3g. Yours is far off.", name, mean, deviation
            )
    return table


def _by_own_names(given: Mapping[str, Any], known: list[str]) -> dict[str, Any]:
    by_spelling, found = {loosely(name): name for name in known}, {}
    for key, value in given.items():
        if (name := key if key in known else by_spelling.get(loosely(str(key)))) is None:
            has = f"It has {', '.join(known)}." if known else "It was trained with none."
            raise UserError(f"This model has no condition '{key}'.{suggestion(str(key), known)} {has}")
        found[name] = value
    return found


def given_conditions(
    card: ModelCard, autoencoder: Autoencoder, pictures: Pictures | None, values: Mapping[str, Any] | None, count: int
) -> ConditionRows | None:
    """Checks and reads what a user gave for `count` images. A condition that is left out counts as dropped."""
    forms, tensors = card.model.conditions, {}
    known = [each for name, form in forms.items() if name != IMAGE for each in form.names or [name]]
    given, size = _by_own_names(values or {}, known), (card.image_size, autoencoder.image_channels)
    if pictures is not None:
        if IMAGE not in forms:
            raise UserError("--condition-image needs a model that was trained with --condition-images.")
        arrays = [as_array(opened(each), IMAGE, *size) for each in one_or_each(pictures, count, "condition image")]
        tensors[IMAGE] = torch.from_numpy(np.stack(arrays))
    for name, form in forms.items():
        if form.names and given.keys() & set(form.names):
            tensors[name] = _quantities(form, given, count)
        elif name in given and name not in (IMAGE, COLUMNS):
            require_plugins(
                {part: each for part, each in card.plugins.items() if part.endswith(f" {name}")}, "condition"
            )
            convert = create_condition(name, form.options).convert
            arrays = [as_array(convert(value), name, *size) for value in _for_each_image(given[name], name, count)]
            tensors[name] = torch.from_numpy(np.stack(arrays))
    absent = [
        *["--condition-image"] * (IMAGE in forms and pictures is None),
        *(name for name in known if name not in given),
    ]
    if absent and not card.trained_without_conditions:
        raise UserError(f"This model was trained with --condition-dropout 0, so it needs {', '.join(absent)}.")
    if absent:
        log.info("Drawing without these conditions of the model's: %s.", ", ".join(absent))

    def rows(indices: Sequence[int]) -> dict[str, Tensor]:
        return {name: each if len(each) == 1 else each[list(indices)] for name, each in tensors.items()}

    return rows if tensors else None
