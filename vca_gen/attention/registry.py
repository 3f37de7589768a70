"""The token mixers that a block can use, by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator
from torch import nn

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings.base import Settings, as_items
from vca_gen.runtime.settings.names import respelt


@dataclass(frozen=True)
class Site:
    """The size and position of the block that a mixer is built for."""

    dim: int
    """The width of a token."""
    num_heads: int
    grid: tuple[int, ...]
    """The sides of the token grid."""
    block_index: int = 0
    """The block's place in the model, from 0."""
    stretched_from: tuple[int, ...] | None = None
    """The grid that the model was first trained on, if it was carried to this one."""


MIXERS = Registry("attention")


def register_attention(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a class or function that takes (site, options) and gives a module called as (tokens, grid).

    Args:
        name: What `--attention` calls it.
        options: The class of its `--attention-options`.
    """
    return MIXERS.register(name, options)


def list_attentions() -> list[str]:
    """The names that `--attention` takes."""
    return sorted(MIXERS)


def mixer_names(pattern: Any) -> Any:
    """Respells a pattern of mixers, such as `VCA, softmax`, with the registry's names: `vca,softmax`."""
    if not isinstance(pattern, str | list | tuple):
        return pattern
    return ",".join(respelt(str(name), MIXERS) for name in as_items(pattern))


MixerPattern = Annotated[str, BeforeValidator(mixer_names)]


def create_attention(name: str, site: Site, options: Mapping[str, Any] | None = None) -> nn.Module:
    return MIXERS[name].create(site, options=options or {})


def options_by_mixer(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Spells out every option of every mixer, so that a later change of defaults cannot alter a saved model.

    A plain key goes to each mixer that has it. A mixer's name as a key holds options for that mixer alone, which win.
    """
    classes = {name: MIXERS[name].options for name in names}
    known = [key for group in classes.values() for key in group.model_fields]
    for key, value in options.items():
        if key not in known and not (key in MIXERS and isinstance(value, Mapping)):
            hint = suggestion(key, known) or f" Known: {', '.join(known) or 'none'}."
            raise UserError(f"Attention {' or '.join(classes)} has no option '{key}'.{hint}")
    resolved = {}
    for name, group in classes.items():
        shared = {key: value for key, value in options.items() if key in group.model_fields}
        # An empty value means the default.
        given = {key: value for key, value in {**shared, **options.get(name, {})}.items() if value is not None}
        resolved[name] = group.parse(given).model_dump(mode="json")
    return resolved
