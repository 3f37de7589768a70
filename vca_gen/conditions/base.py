"""The interface of a condition, the registry of conditions, and the description that models and caches store."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from vca_gen.runtime.content import digest_bytes
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings import Settings

CONDITIONS = Registry("condition")
IMAGE, COLUMNS = "image", "columns"


def register_condition(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a class or function that takes its options and gives a `Condition`.

    Args:
        name: What `--conditions` calls it in training, and `--condition NAME=VALUE` in sampling.
        options: The class of its `--condition-options`.
    """
    if not name.isidentifier():
        raise UserError(f"A condition's name must be made of letters, digits and underscores, unlike '{name}'.")
    return CONDITIONS.register(name, options)


class Condition:
    """Finds a value for each training image, and turns a value into a picture or a vector for the model.

    A picture is cropped, flipped and encoded as its target is, and is added to the tokens. A vector is added to the
    embedding of the time and the class. Caching, dropout and guidance are the same for every condition.
    """

    names: Sequence[str] = ()
    """For a vector of a few quantities, their names. Each is then standardised, and can be left out by itself."""

    def values(self, images: Any) -> Sequence[Any]:
        """One value for each image. It raises a `UserError` for a missing one, before training starts.

        Args:
            images: The training images. `images.files` holds their names, and `images.column(name)` their cells in a
                column of the label file.
        """
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        """A PIL image or a sequence of numbers. It is called from several threads.

        Args:
            value: One of `values`, or what the user gave when sampling.
        """
        raise NotImplementedError

    def digests(self, values: Sequence[Any]) -> np.ndarray:
        """An int64 digest of each value, by which a resumed run notices a change.

        Args:
            values: What `values` gave. By default their `repr` is hashed.
        """
        return np.array([digest_bytes(repr(value).encode()) for value in values], np.int64)


class ConditionInput(Settings):
    """The form in which one condition reaches a model. NaN in its tensor means that it is absent."""

    is_picture: bool = False
    """Whether it is (size, height, width), with the sides of the model's input, or else a vector of (size,)."""
    size: PositiveInt
    names: list[str] = []
    mean: list[float] = []
    deviation: list[float] = []
    """The statistics of named quantities in the first training set, by which they are standardised."""
    options: dict[str, Any] = {}
    """A plugin's options."""

    def meaning(self) -> dict[str, Any]:
        """What must agree between two data sets for one model to take both."""
        return self.model_dump(mode="json", exclude={"mean", "deviation"}, exclude_defaults=True)


def meanings(inputs: dict[str, ConditionInput]) -> dict[str, Any]:
    return {name: each.meaning() for name, each in inputs.items()}
