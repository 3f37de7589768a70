"""The conditions of generated images: those that a user gives, or those of a cache's examples."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.conditions import COLUMNS, CONDITIONS, IMAGE, as_array, as_number
from vca_gen.data.dataset import Dataset, encoded_inputs
from vca_gen.data.images import FULL_RANGE
from vca_gen.data.labels.classes import match_classes
from vca_gen.data.opening import DataConfig, is_cache, open_examples, rescale
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.config import ConditionInput, meanings
from vca_gen.runtime.devices import moved_to
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.registry import require_plugins
from vca_gen.runtime.seeds import batch_indices
from vca_gen.runtime.settings.names import respelt
from vca_gen.sampling.originals import Pictures, one_or_each, opened_picture, rows_of
from vca_gen.sampling.request import InputReader
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)
_UNUSUAL_DEVIATIONS = 4


def _for_each_image(value: Any, name: str, count: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise UserError(f"Give one value of '{name}', or one for each of the {count} labels, not {len(values)}.")
    return values


def _quantities(form: ConditionInput, given: dict[str, Any], count: int) -> Tensor:
    """(count, quantities), with NaN for each one that is not given."""
    table = torch.full((count, form.size), math.nan, dtype=torch.float64)
    for column, name in enumerate(form.names):
        if name not in given:
            continue
        numbers = [as_number(value) for value in _for_each_image(given[name], name, count)]
        if None in numbers:
            raise UserError(f"The condition '{name}' needs a number, not {given[name]!r}.")
        table[:, column] = torch.tensor(numbers, dtype=torch.float64)
        mean, deviation = form.mean[column], form.deviation[column]
        if (table[:, column] - mean).abs().max() > _UNUSUAL_DEVIATIONS * deviation:
            log.warning(
                "In training, '%s' had a mean of %.3g and a deviation of %.3g. Yours is far off.", name, mean, deviation
            )
    return table


def _by_own_names(given: Mapping[str, Any], known: list[str]) -> dict[str, Any]:
    """The values under the model's own spelling of their names."""
    found = {}
    for key, value in given.items():
        name = respelt(str(key), known)
        if name not in known:
            has = f"It has {', '.join(known)}." if known else "It was trained with none."
            raise UserError(f"This model has no condition '{key}'.{suggestion(str(key), known)} {has}")
        found[name] = value
    return found


def given_conditions(
    card: ModelCard, autoencoder: Autoencoder, pictures: Pictures | None, values: Mapping[str, Any] | None, count: int
) -> InputReader | None:
    """Checks and reads what a user gave for `count` images. A condition that is left out counts as dropped."""
    forms, tensors = card.model.conditions, {}
    known = [each for name, form in forms.items() if name != IMAGE for each in form.names or [name]]
    given = _by_own_names(values or {}, known)

    def stacked(name: str, items: Iterable[Any]) -> Tensor:
        arrays = [as_array(item, name, card.image_size, autoencoder.image_channels) for item in items]
        return torch.from_numpy(np.stack(arrays))

    if pictures is not None:
        if IMAGE not in forms:
            raise UserError("--condition-image needs a model that was trained with --condition-images.")
        white_level = forms[IMAGE].options.get("white_level") or FULL_RANGE
        listed = one_or_each(pictures, count, "condition image")
        tensors[IMAGE] = stacked(IMAGE, (opened_picture(each, white_level) for each in listed))
    for name, form in forms.items():
        if form.names and given.keys() & set(form.names):
            tensors[name] = _quantities(form, given, count)
        elif name in given and name not in (IMAGE, COLUMNS):
            own_plugin = {part: plugin for part, plugin in card.plugins.items() if part == f"condition {name}"}
            require_plugins(own_plugin, "condition")
            convert = CONDITIONS[name].create(options=form.options).convert
            tensors[name] = stacked(name, map(convert, _for_each_image(given[name], name, count)))
    absent = [name for name in known if name not in given]
    if IMAGE in forms and pictures is None:
        absent.insert(0, "--condition-image")
    if absent and not card.trained_without_conditions:
        raise UserError(f"This model was trained with --condition-dropout 0, so it needs {', '.join(absent)}.")
    if absent:
        log.info("Drawing without these conditions of the model's: %s.", ", ".join(absent))

    def rows(indices: Sequence[int]) -> dict[str, Tensor]:
        return {name: rows_of(each, indices) for name, each in tensors.items()}

    return rows if tensors else None


def open_condition_cache(path: Path | None, card: ModelCard, sampling: SamplerConfig, may_drop: bool) -> Dataset | None:
    """The examples of evaluate's --condition-cache that have the model's size, checked against the model."""
    if path is None:
        if card.model.conditions and not card.trained_without_conditions:
            raise UserError("This model needs its conditions. Give examples that have them with --condition-cache.")
        if card.model.conditions and not may_drop:
            raise UserError(
                "This model has conditions. Give examples that have them with --condition-cache, or score it without "
                "them with --drop-conditions."
            )
        if sampling.condition_scale != 1:
            raise UserError("--condition-scale needs conditions to guide by. Give --condition-cache.")
        return None
    if not (card.model.conditions and is_cache(path)):
        raise UserError("--condition-cache needs a model with conditions, and a cache that vca-gen encode wrote.")
    examples = open_examples(DataConfig(data_path=path))
    fitting = [each for each in examples.by_shape if each.shape == (card.model.in_channels, *card.model.input_size)]
    same_vae = card.vae_encoder in (None, examples.fingerprint["vae"]) or card.vae == examples.vae
    if not (fitting and same_vae and meanings(examples.inputs) == meanings(card.model.conditions)):
        raise UserError(f"{path} must have the model's conditions, its VAE and its size, {card.image_size} px.")
    if card.scaling and card.scaling != examples.scaling:
        rescale(examples, card.scaling)
    return fitting[0]


def labels_and_inputs(examples: Dataset, count: int, seed: int) -> tuple[list[int], InputReader]:
    """For each of `count` generated images, the label and the inputs of one example, in a seeded order."""
    chosen = batch_indices(len(examples), count, seed, 0)
    labels = [examples.read_batch(each.tolist(), [False] * len(each))[1] for each in chosen.split(64)]

    def rows(numbers: Sequence[int]) -> dict[str, Tensor]:
        return examples.read_inputs(chosen[list(numbers)].tolist(), [False] * len(numbers))

    return torch.cat(labels).tolist(), rows


def conditions_from_cache(
    examples_with_inputs: Dataset, card: ModelCard, count: int, seed: int
) -> tuple[list[int], InputReader]:
    """As `labels_and_inputs`, for a cache of conditions, with the labels as the model numbers them."""
    own = match_classes(
        examples_with_inputs.class_names, examples_with_inputs.named_classes, card.class_names, card.named_classes
    )
    if len(own) < len(examples_with_inputs.class_names):
        raise UserError("--condition-cache has classes that the model lacks.")
    labels, inputs = labels_and_inputs(examples_with_inputs, count, seed)
    return [own[label] for label in labels], inputs


@torch.no_grad()
def model_inputs(
    read: InputReader, numbers: Sequence[int], autoencoder: Autoencoder, device: torch.device
) -> dict[str, Tensor]:
    """Those images' conditions as the model takes them, each with a row for every image or with one for all."""
    return encoded_inputs({name: moved_to(each, device) for name, each in read(numbers).items()}, autoencoder)


def repeated(inputs: Mapping[str, Tensor], rows: int) -> dict[str, Tensor]:
    """The `model_inputs` for a call on that many rows. Guidance doubles a batch, and both halves keep theirs."""
    return {name: torch.cat([each] * (rows // len(each))) for name, each in inputs.items()}
