"""The base of every component's frozen settings, and the plain messages for wrong ones."""

import logging
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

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
from vca_gen.runtime.settings.resolver import Layers, Origin
from vca_gen.runtime.storage.files import user_path

log = logging.getLogger(__name__)
# Arithmetic on a larger setting would overflow in fp32.
_LARGEST_NUMBER = 1e30

Group = TypeVar("Group", bound="Settings")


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
    _layers: Layers | None = None
    _origins: dict[str, Origin] | None = None
    """Both are None for settings that were parsed from one plain mapping, all of which count as typed."""

    @field_validator("*", mode="before")
    @classmethod
    def _ordinary_typing(cls, value: Any, info: ValidationInfo) -> Any:
        return _as_typed(value, cls.model_fields[str(info.field_name)].annotation)

    @field_validator("*")
    @classmethod
    def _within_reach(cls, value: Any) -> Any:
        if isinstance(value, float) and _LARGEST_NUMBER < abs(value) < math.inf:
            raise ValueError(f"the limit is {_LARGEST_NUMBER:g}")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Converts and checks `values`, which may all be text, and raises a UserError that names each wrong one."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            # A misspelt key also makes the intended one missing, and reporting that too would only distract.
            unknown = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
            raise UserError(" ".join(cls._describe(problem) for problem in unknown or error.errors())) from None

    @classmethod
    def resolve(cls, layers: Layers) -> Self:
        """As `parse`, for the values that win among the layers. The result knows the origin of each."""
        values, origins = layers.resolve()
        settings = cls.parse(values)
        settings._layers, settings._origins = layers, origins
        return settings

    @classmethod
    def derived(cls, values: Mapping[str, Any]) -> Self:
        """As `parse`, for values that were worked out here, and so are never refused for being without effect."""
        return cls.resolve(Layers().add(Origin.DERIVED, values))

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

    def as_layers(self) -> Layers:
        return self._layers or Layers().add(Origin.TYPED, self.model_dump(exclude_unset=True))

    def with_layer(self, origin: Origin, values: Mapping[str, Any]) -> Self:
        """The settings with these values too, each of which holds unless a stronger layer has that setting."""
        return self.resolve(self.as_layers().add(origin, values))

    def replace(self, **changes: Any) -> Self:
        if self._layers is None:
            return self.parse(self.model_dump(exclude_unset=True) | changes)
        return self.resolve(self._layers.without(changes).add(Origin.DERIVED, changes))

    def section(self, group: type[Group]) -> Group:
        """The settings that `group` has too, as one of that class, with their origins."""
        return group.resolve(self.as_layers().only(group.model_fields))

    def part(self, group: type["Settings"]) -> dict[str, Any]:
        """The values of the fields that `group` has."""
        return {name: getattr(self, name) for name in group.model_fields}

    def off_default(self, group: type["Settings"]) -> list[str]:
        """The fields of `group` whose values differ from its defaults, wherever they came from."""
        return [name for name, value in self.part(group).items() if value != group.model_fields[name].default]

    def to_store(self, names: Iterable[str]) -> dict[str, Any]:
        """As JSON, those of these settings that some layer has. Stored, they can be a layer of a later job."""
        return self.model_dump(mode="json", include=self.model_fields_set.intersection(names))

    def origin_of(self, name: str) -> Origin:
        if self._origins is not None:
            return self._origins.get(name, Origin.DEFAULT)
        return Origin.TYPED if name in self.model_fields_set else Origin.DEFAULT

    def is_open(self, name: str) -> bool:
        """Whether the setting is left to us, since no flag, config or file has it."""
        return self.origin_of(name) <= Origin.AUTOMATIC

    def _users_own(self, names: Iterable[str]) -> list[str]:
        """Those that the user gave a value, as a flag or in a config of their own."""
        excused = self._layers.excused if self._layers else frozenset()
        own = (name for name in names if self.origin_of(name) in (Origin.USERS_CONFIG, Origin.TYPED))
        return [name for name in own if name not in excused and getattr(self, name) not in (None, [], {})]

    def refuse_overruled(self, names: Iterable[str], circumstance: str) -> None:
        """Raises if the user gave one of these settings, in whose place another value holds in `circumstance`."""
        for name in self._users_own(names):
            raise UserError(f"{flag(name)} has no effect {circumstance}. Leave it out.")

    def refuse_idle(self, names: Iterable[str], circumstance: str) -> None:
        """Raises if the user gave one of these settings, which nothing reads in `circumstance`. One that only repeats
        its default gets a warning at most, since scripts and saved configs spell defaults out."""
        own = self._users_own(names)
        self.refuse_overruled([name for name in own if name in self.off_default(type(self))], circumstance)
        self.warn_of_idle(own, circumstance)

    def warn_of_idle(self, names: Iterable[str], circumstance: str) -> None:
        """As `refuse_idle`, for settings that could not change a result, such as where a file lies."""
        for name in self._users_own(names):
            if self.origin_of(name) == Origin.TYPED or name in self.off_default(type(self)):
                log.warning("%s has no effect %s.", flag(name), circumstance)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
