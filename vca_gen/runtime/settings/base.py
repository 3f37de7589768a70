"""The base of every component's frozen settings, and the plain messages for wrong ones."""

import logging
import os
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings.names import respelt
from vca_gen.runtime.storage.files import user_path

log = logging.getLogger(__name__)


PRESETS = "(presets)"
"""In a dict of settings, the key for the names that the user did not type: those of a shipped config, a checkpoint or a
model's card. A preset may be without effect, and a typed setting may not."""


def as_items(value: Any) -> Any:
    """Lets a list be typed as `4 4`, `4,4` or, where it has one item, bare."""
    items = value if isinstance(value, list | tuple) else [value]
    return [part for item in items for part in (item.replace(",", " ").split() if isinstance(item, str) else [item])]


def as_list(value: Any) -> Any:
    """Wraps a single item in a list, and turns paths into strings. Unlike `as_items`, it splits nothing."""
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def _as_sides(value: Any) -> Any:
    return as_items(value.lower().replace("x", " ") if isinstance(value, str) else value)


def alternatives(annotation: Any) -> Iterator[Any]:
    """The plain types and literal values that a field takes."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        yield from map(str, arguments)
    elif origin in (typing.Union, types.UnionType, typing.Annotated):
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from alternatives(argument)
    else:
        yield origin or annotation


def _as_typed(value: Any, annotation: Any) -> Any:
    """Reads what people type and pydantic does not take: `4e5` or `400,000` as a whole number, a choice in any case."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str):
        return value
    kinds, text = list(alternatives(annotation)), value.strip()
    if int in kinds and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?", text):
        return Decimal(text)
    if int in kinds and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        return text.replace(",", "")
    return respelt(value, [kind for kind in kinds if isinstance(kind, str)])


def _not_empty(value: Any) -> Any:
    """Refuses an empty path, as from an unset shell variable, which would otherwise mean the working directory."""
    if value == "":
        raise ValueError("the path is empty")
    return value


Sides = Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_sides)]
UserPath = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(user_path)]


class Settings(BaseModel):
    """A frozen pydantic model: the base for a plugin's options. The docstring under a field is its help."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
    _presets: frozenset[str] = frozenset()

    @field_validator("*", mode="before")
    @classmethod
    def _ordinary_typing(cls, value: Any, info: ValidationInfo) -> Any:
        return _as_typed(value, cls.model_fields[str(info.field_name)].annotation)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Converts and checks `values`, which may all be text, and raises a UserError that names each wrong one."""
        try:
            settings = cls.model_validate({name: value for name, value in values.items() if name != PRESETS})
            settings._presets = frozenset(values.get(PRESETS, ()))
            return settings
        except ValidationError as error:
            # A misspelt key also makes the intended one missing, and reporting that too would only distract.
            unknown = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
            raise UserError(" ".join(cls._describe(problem) for problem in unknown or error.errors())) from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not message.endswith("?"):
            message += "."
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            hint = suggestion(name, cls.model_fields) or f" Known: {', '.join(cls.model_fields) or 'none'}."
            return f"Unknown setting '{name}'.{hint}"
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            return f"{flag(name)} is required."
        if problem["type"] == "less_than_equal":
            message = f"the limit is {problem['ctx']['le']:,}."
        given = problem["input"]
        return f"{name} cannot be {str(given) if isinstance(given, Decimal) else given!r}: {message}"

    def preset_names(self) -> dict[str, Any]:
        """The entry that tells `parse` which of these settings the user did not type."""
        return {PRESETS: self._presets}

    def was_typed(self, name: str) -> bool:
        return name in self.model_fields_set and name not in self._presets

    def given(self, group: type["Settings"]) -> dict[str, Any]:
        """The values of the fields of `group` that were set, and not left to their defaults."""
        return self.model_dump(include=self.model_fields_set & group.model_fields.keys())

    def part(self, group: type["Settings"]) -> dict[str, Any]:
        """The values of the fields that `group` has."""
        return {name: getattr(self, name) for name in group.model_fields}

    def changed(self, group: type["Settings"]) -> list[str]:
        """The fields of `group` that differ from its defaults."""
        return [name for name, value in self.part(group).items() if value != group.model_fields[name].default]

    def refuse_idle(self, names: Iterable[str], circumstance: str) -> None:
        """Raises if the user typed one of these settings, which have no effect in `circumstance`."""
        changed = self.changed(type(self))
        for name in names:
            if name in changed and self.was_typed(name):
                raise UserError(f"{flag(name)} has no effect {circumstance}. Leave it out.")

    def warn_of_idle(self, names: Iterable[str], circumstance: str) -> None:
        """As `refuse_idle`, for settings that could not change a result, such as where a file lies."""
        for name in set(names) & set(self.changed(type(self))):
            if self.was_typed(name):
                log.warning("%s has no effect %s.", flag(name), circumstance)

    def replace(self, **changes: Any) -> Self:
        return self.parse(self.model_dump(exclude_unset=True) | self.preset_names() | changes)

    def with_presets(self, **changes: Any) -> Self:
        """As `replace`, for values that the user did not type."""
        return self.replace(**changes, **{PRESETS: self._presets.union(changes)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_presets(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, marked as ones that the user did not type."""
    return {**values, PRESETS: frozenset(values) - {PRESETS}}
