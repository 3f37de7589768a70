"""Parts that are chosen by name, and to which a plugin may add: mixers, backbones, samplers and the rest."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.files import digest_of
from vca_gen.runtime.plugins import loaded_plugins, plugin_being_loaded
from vca_gen.runtime.settings import Settings

Builder = TypeVar("Builder", bound=Callable[..., Any])


REGISTRIES: dict[str, "Registry"] = {}
"""Each kind of part's registry."""


class NoOptions(Settings):
    """The options of a part that has none."""


class Registry(dict[str, tuple[Callable[..., Any], type[Settings]]]):
    """Maps the name of each part of one kind to its builder and the class of its options."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, REGISTRIES[kind] = kind, self
        self.plugins: dict[str, str] = {}
        """For each part that a --plugin registered, that plugin's name."""
        self.definitions: dict[str, str] = {}
        """For each part that a user's own program registered, the digest of its definition."""

    def register(self, name: str, options: type[Settings]) -> Callable[[Builder], Builder]:
        def add(builder: Builder) -> Builder:
            # The same definition may run again, as a notebook's cell or an edited plugin does.
            if name in self and _origin(self[name][0]) != _origin(builder):
                raise UserError(f"The {self.kind} '{name}' is already registered.")
            self[name] = builder, options
            if _origin(builder)[0].startswith("vca_gen."):
                return builder
            if plugin := plugin_being_loaded():
                self.plugins[name] = plugin
            else:
                self.definitions[name] = _digest_of_definition(builder)
            return builder

        return add

    def options_of(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """The part's options with every default spelt out, so that a later change of defaults cannot alter a run."""
        return self[name][1].parse(given).model_dump(mode="json")

    def __missing__(self, name: str) -> Any:
        raise UserError(
            f"Unknown {self.kind} '{name}'.{suggestion(name, self)} Known: {', '.join(sorted(self))}. "
            "One of your own needs --plugin MODULE."
        )


def plugins_behind(parts: Iterable[str]) -> dict[str, str]:
    """For each part that a plugin registered, that plugin. A part is written as `kind name`, such as `sampler heun`."""
    found = {part: REGISTRIES[kind].plugins.get(name) for part in parts for kind, _, name in [part.partition(" ")]}
    return {part: plugin for part, plugin in found.items() if plugin in loaded_plugins() and plugin}


def digests_behind(parts: Iterable[str]) -> list[str]:
    """The digests of the source of users' parts among these: a plugin's whole file, or else the part's definition."""
    parts = list(parts)
    plugins = plugins_behind(parts)
    others = [part.partition(" ") for part in parts if part not in plugins]
    defined = [REGISTRIES[kind].definitions.get(name) for kind, _, name in others]
    return [*(loaded_plugins()[plugin] for plugin in plugins.values()), *filter(None, defined)]


def plugin_names(parts: Iterable[str]) -> dict[str, str]:
    """As `plugins_behind`, but without the folders of their files, for a card that may be shared."""
    return {part: Path(plugin).name for part, plugin in plugins_behind(parts).items()}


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
