"""The token mixers that a block can use, by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator
from torch import nn

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings import Settings, as_items


@dataclass(frozen=True)
class Site:
    """Where a mixer will stand."""

    dim: int
    num_heads: int
    grid: tuple[int, ...]
    depth: int = 0
    """The block's index, from 0."""


class NoOptions(Settings):
    pass


Builder = TypeVar("Builder", bound=Callable[[Site, Any], nn.Module])
_MIXERS: dict[str, tuple[Callable[[Site, Any], nn.Module], type[Settings]]] = {}


def _origin(builder: Any) -> tuple[str, str]:
    return getattr(builder, "__module__", ""), getattr(builder, "__qualname__", "")


def register_attention(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """Registers a class or function that takes (site, options) and gives a module called as (tokens, grid)."""

    def register(builder: Builder) -> Builder:
        # The same definition may run again, as a notebook's cell or an edited plugin does.
        if name in _MIXERS and _origin(_MIXERS[name][0]) != _origin(builder):
            raise UserError(f"An attention named '{name}' is already registered.")
        _MIXERS[name] = builder, options
        return builder

    return register


def list_attentions() -> list[str]:
    return sorted(_MIXERS)


def mixer_names(pattern: Any) -> Any:
    """A pattern such as `VCA, softmax` as the registry spells it."""
    if not isinstance(pattern, str | list | tuple):
        return pattern
    known = {name.casefold().replace("-", "_"): name for name in _MIXERS}
    names = map(str, as_items(pattern))
    return ",".join(name if name in _MIXERS else known.get(name.casefold().replace("-", "_"), name) for name in names)


MixerPattern = Annotated[str, BeforeValidator(mixer_names)]


def options_class(name: str) -> type[Settings]:
    if name not in _MIXERS:
        raise UserError(
            f"Unknown attention '{name}'.{suggestion(name, _MIXERS)} Known: {', '.join(list_attentions())}. "
            "A mixer of your own needs --plugin MODULE."
        )
    return _MIXERS[name][1]


def create_attention(name: str, site: Site, options: Mapping[str, Any] | None = None) -> nn.Module:
    parsed = options_class(name).parse(options or {})
    return _MIXERS[name][0](site, parsed)


def options_by_mixer(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Spells out every option of every mixer, so that a later change of defaults cannot alter a saved model.

    A plain key goes to each mixer that has it. A mixer's name as a key holds options for that mixer alone, which win.
    """
    classes = {name: options_class(name) for name in names}
    known = [key for group in classes.values() for key in group.model_fields]
    for key, value in options.items():
        if key not in known and not (key in _MIXERS and isinstance(value, Mapping)):
            hint = suggestion(key, known) or f" Known: {', '.join(known) or 'none'}."
            raise UserError(f"Attention {' or '.join(classes)} has no option '{key}'.{hint}")
    resolved = {}
    for name, group in classes.items():
        shared = {key: value for key, value in options.items() if key in group.model_fields}
        # An empty value means the default.
        given = {key: value for key, value in {**shared, **options.get(name, {})}.items() if value is not None}
        resolved[name] = group.parse(given).model_dump(mode="json")
    return resolved
