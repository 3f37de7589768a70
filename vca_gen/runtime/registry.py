"""Parts that are chosen by name, to which a plugin may add: mixers, objectives and optimisers."""

from collections.abc import Callable
from typing import Any, TypeVar

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.plugins import plugin_being_loaded
from vca_gen.runtime.settings import Settings

Builder = TypeVar("Builder", bound=Callable[..., Any])


class NoOptions(Settings):
    pass


class Registry(dict[str, tuple[Callable[..., Any], type[Settings]]]):
    """For each name, what builds the part and the class of its options."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.plugins: dict[str, str] = {}
        """For each part that a --plugin registered, that plugin's name."""

    def register(self, name: str, options: type[Settings]) -> Callable[[Builder], Builder]:
        def add(builder: Builder) -> Builder:
            # The same definition may run again, as a notebook's cell or an edited plugin does.
            if name in self and _origin(self[name][0]) != _origin(builder):
                raise UserError(f"An {self.kind} named '{name}' is already registered.")
            self[name] = builder, options
            if (plugin := plugin_being_loaded()) and not _origin(builder)[0].startswith("vca_gen."):
                self.plugins[name] = plugin
            return builder

        return add

    def __missing__(self, name: str) -> Any:
        raise UserError(
            f"Unknown {self.kind} '{name}'.{suggestion(name, self)} Known: {', '.join(sorted(self))}. "
            "One of your own needs --plugin MODULE."
        )


def _origin(builder: Any) -> tuple[str, str]:
    return getattr(builder, "__module__", ""), getattr(builder, "__qualname__", "")
