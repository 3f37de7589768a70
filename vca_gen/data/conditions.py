"""The conditions of a set of training images: their settings, and the reading of each example's values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import BeforeValidator, model_validator
from torch import Tensor

from vca_gen.autoencoders.base import Autoencoder
from vca_gen.conditions.base import COLUMNS, CONDITIONS, IMAGE, Condition, ConditionInput
from vca_gen.data import condition_kinds  # noqa: F401 (registers them)
from vca_gen.data.images import BrokenImage, to_array, upright_rgb
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.settings import UserPath, as_items, as_list


def _as_columns(value: Any) -> Any:
    """Splits names at commas only, since a column's name may have a space."""
    return list(dict.fromkeys(name.strip() for item in as_list(value) for name in str(item).split(",") if name.strip()))


class ConditionConfig(ReadConfig):
    """The settings that say what each image is conditioned on, besides its class."""

    condition_images: UserPath | None = None
    """A folder with a picture of the same name for each image, such as a small copy, a sketch or a depth map."""
    condition_columns: Annotated[list[str], BeforeValidator(_as_columns)] = []
    """Numeric columns of the label file to condition on, such as age smiling."""
    conditions: Annotated[list[str], BeforeValidator(as_items)] = []
    """The names of conditions that a plugin registers."""
    condition_options: dict[str, Any] = {}
    """Their options, as name=value."""

    @model_validator(mode="after")
    def _only_plugins_by_name(self) -> Self:
        if {IMAGE, COLUMNS} & set(self.conditions):
            raise ValueError("--conditions is for a plugin's. Use --condition-images or --condition-columns")
        return self

    def columns_of_conditions(self) -> list[str] | None:
        if not (self.condition_columns or self.conditions):
            return None
        return [*self.condition_columns, *map(str, self.condition_options.values())]

    def asked_conditions(self) -> dict[str, dict[str, Any]]:
        """The options of each condition that these settings name. Each plugin takes those options that it has."""
        asked: dict[str, dict[str, Any]] = {IMAGE: {"folder": self.condition_images}} if self.condition_images else {}
        asked |= {COLUMNS: {"columns": self.condition_columns}} if self.condition_columns else {}
        known = {name: CONDITIONS[name][1].model_fields for name in self.conditions}
        for key in self.condition_options:
            if not any(key in fields for fields in known.values()):
                raise UserError(f"None of --conditions has the option '{key}'.")
        for name, fields in known.items():
            own = {key: value for key, value in self.condition_options.items() if key in fields}
            asked[name] = CONDITIONS.options_of(name, own)
        return asked


def create_condition(name: str, options: dict[str, Any]) -> Condition:
    builder, options_class = CONDITIONS[name]
    return builder(options_class.parse(options))


def as_array(converted: Any, name: str, size: ImageSize, channels: int) -> np.ndarray:
    """What a condition's `convert` gave, as a uint8 (channels, height, width) crop or a float32 vector."""
    if isinstance(converted, Image.Image):
        return to_array(upright_rgb(converted), size, channels)
    vector = torch.as_tensor(converted, dtype=torch.float32).detach().cpu().numpy()
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise UserError(f"The condition '{name}' must give a PIL image, or a flat sequence of finite numbers.")
    return vector


def encoded(rows: Tensor, autoencoder: Autoencoder | None) -> Tensor:
    """A batch of one condition as the model takes it. uint8 pictures become the means of their posteriors."""
    return autoencoder.moments(rows).chunk(2, dim=1)[0] if autoencoder and rows.dtype == torch.uint8 else rows


def _first_readable(condition: Condition, values: Sequence[Any]) -> Any:
    for value in values[:-1]:
        with suppress(BrokenImage):  # It is reported when its own turn comes.
            return condition.convert(value)
    return condition.convert(values[-1])


@dataclass(frozen=True)
class ConditionValues:
    """One condition, with its value and that value's digest for each image of a set."""

    name: str
    condition: Condition
    values: Sequence[Any]
    digests: np.ndarray
    input: ConditionInput

    @classmethod
    def find(cls, name: str, options: dict[str, Any], images: ImageSource, latent_channels: int) -> Self:
        condition = create_condition(name, options)
        if len(values := condition.values(images)) != len(images):
            raise UserError(f"The condition '{name}' gave {len(values)} values for {len(images)} images.")
        first = _first_readable(condition, values)
        facts: dict[str, Any] = {"options": {} if name in (IMAGE, COLUMNS) else options}
        if isinstance(first, Image.Image):
            facts |= {"is_picture": True, "size": latent_channels}
        else:
            facts |= {"size": len(as_array(first, name, 1, 1)), "names": list(condition.names)}
        if facts.get("names"):
            table = np.array([condition.convert(value) for value in values], np.float64)
            facts |= {"mean": table.mean(0).tolist(), "deviation": [each or 1.0 for each in table.std(0).tolist()]}
        return cls(name, condition, values, condition.digests(values), ConditionInput(**facts))

    def subset(self, indices: np.ndarray) -> Self:
        return replace(self, values=[self.values[index] for index in indices], digests=self.digests[indices])

    def read(self, indices: Sequence[int], flips: Sequence[bool], size: ImageSize, channels: int) -> Tensor:
        """Those examples' uint8 crops, flipped as their targets are, or their vectors."""
        rows = [as_array(self.condition.convert(self.values[index]), self.name, size, channels) for index in indices]
        if self.input.is_picture:
            rows = [row[..., ::-1] if flip else row for row, flip in zip(rows, flips, strict=True)]
        elif wrong := {row.shape for row in rows} - {(self.input.size,)}:
            raise UserError(f"The condition '{self.name}' gave the shapes {(self.input.size,)} and {wrong.pop()}.")
        return torch.from_numpy(np.stack(rows))
