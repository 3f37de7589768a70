"""Parts that are chosen by name, and to which a plugin may add: mixers, backbones, samplers and the rest."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.plugins import loaded_plugins, plugin_being_loaded
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.storage.fingerprints import digest_of

Builder = TypeVar("Builder", bound=Callable[..., Any])


REGISTRIES: dict[str, "Registry"] = {}
"""Each kind of part's registry."""


class NoOptions(Settings):
    """The options of a part that has none."""


@dataclass(frozen=True)
class Part:
    """A registry's entry."""

    build: Callable[..., Any]
    options: type[Settings]
    traits: Any = None
    """What else is known of the part before it is built."""
    definition: str = ""
    """The digest of a user's function or class, as it was when it was registered."""
    plugin: str | None = None
    """The name of the --plugin that registered it, if one did."""

    def create(self, *arguments: Any, options: Mapping[str, Any]) -> Any:
        return self.build(*arguments, self.options.parse(options))

    def with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options with every default spelt out, so that a later change of defaults cannot alter a run."""
        return self.options.parse(given).model_dump(mode="json")

    @property
    def fingerprint(self) -> str:
        """The digest of a user's part: of its plugin's whole source, or else of its definition. Empty for ours."""
        return loaded_plugins().get(str(self.plugin), self.definition)


class Registry(dict[str, Part]):
    """The parts of one kind, by name."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        REGISTRIES[kind] = self

    def register(self, name: str, options: type[Settings], traits: Any = None) -> Callable[[Builder], Builder]:
        def add(builder: Builder) -> Builder:
            # The same definition may run again, as a notebook's cell or an edited plugin does.
            if name in self and _origin(self[name].build) != _origin(builder):
                raise UserError(f"The {self.kind} '{name}' is already registered.")
            if _origin(builder)[0].startswith("vca_gen."):
                self[name] = Part(builder, options, traits)
            else:
                self[name] = Part(builder, options, traits, _digest_of_definition(builder), plugin_being_loaded())
            return builder

        return add

    def require(self, name: str) -> str:
        """Returns the name, or raises if no part has it."""
        if name not in self:
            self.__missing__(name)
        return name

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(
            f"Unknown {self.kind} '{name}'.{suggestion(name, self)} Known: {', '.join(sorted(self))}. "
            "One of your own needs --plugin MODULE."
        )


def _registered(parts: Iterable[str]) -> dict[str, Part]:
    """The entries of those parts that have one. A part is written as `kind name`, such as `sampler heun`."""
    found = {}
    for part in parts:
        kind, _, name = part.partition(" ")
        if name in REGISTRIES[kind]:
            found[part] = REGISTRIES[kind][name]
    return found


def digests_behind(parts: Iterable[str]) -> list[str]:
    """The fingerprints of the users' parts among these."""
    return [part.fingerprint for part in _registered(parts).values() if part.fingerprint]


def plugin_names(parts: Iterable[str]) -> dict[str, str]:
    """For each part that a plugin registered, that plugin's name without its folder, for a card that may be shared."""
    return {name: Path(part.plugin).name for name, part in _registered(parts).items() if part.plugin}


def require_plugins(recorded: Mapping[str, str], *kinds: str) -> None:
    """Raises if a part of these kinds, which a file records with its plugin, is not registered."""
    for part, plugin in recorded.items():
        kind, _, name = part.partition(" ")
        if kind in kinds and name not in REGISTRIES[kind]:
            raise UserError(f"This model's {kind}, '{name}', comes from a plugin. Pass --plugin {plugin}.")


def _digest_of_definition(builder: Any) -> str:
    """A class is read method by method, since in a notebook Python keeps the source of functions alone."""
    sources = []
    for function in filter(inspect.isfunction, vars(builder).values() if isinstance(builder, type) else [builder]):
        with suppress(OSError):
            sources.append(inspect.getsource(function))
    return digest_of(sources) if sources else ""


def _origin(builder: Any) -> tuple[str, str]:
    return getattr(builder, "__module__", ""), getattr(builder, "__qualname__", "")
