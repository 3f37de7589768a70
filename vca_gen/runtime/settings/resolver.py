"""The one resolver of settings. It takes layers of values, and gives each setting's value and origin."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self


class Origin(IntEnum):
    """Where a value comes from. A later origin beats an earlier one, but configs beat each other in the order given."""

    DEFAULT = 0
    AUTOMATIC = 1
    """Chosen from the data or the machine."""
    SOURCE = 2
    """Taken from the model, run or cache that a job works on."""
    CHECKPOINT = 3
    """Stored by the work that is being resumed."""
    SHIPPED_CONFIG = 4
    """From a config of ours, or one that a run wrote."""
    USERS_CONFIG = 5
    TYPED = 6
    """A flag, or a keyword in Python."""
    DERIVED = 7
    """Worked out from other settings."""


# Pairs of alternative settings: a value for one drops the other from all weaker layers.
RIVALS = (
    ("max_steps", "epochs"),
    ("lr", "lr_by_width"),
    ("val_path", "val_share"),
    ("run_dir", "results_dir"),
    ("ckpt", "samples"),
)


class Layer(NamedTuple):
    """The values of one origin, by their settings' names. They may still be text."""

    origin: Origin
    values: Mapping[str, Any]

    @property
    def strength(self) -> Origin:
        return Origin.USERS_CONFIG if self.origin == Origin.SHIPPED_CONFIG else self.origin


class Resolved(NamedTuple):
    """The value and the origin of each setting that some layer has."""

    values: dict[str, Any]
    origins: dict[str, Origin]


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the changes. A mapping of options is changed key by key."""
    merged = dict(base)
    for key, value in changes.items():
        if not (isinstance(value, dict) and isinstance(base.get(key), dict)):
            merged[key] = value
        elif key == "attention_options":
            merged[key] = merge_attention_options(base[key], value)
        else:
            merged[key] = merge(base[key], value)
    return merged


def merge_attention_options(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A key under a mixer's name overrides a plain key, so a plain key in `changes` also removes that key from under
    each mixer in `base`."""
    scopes = [name for name, value in base.items() if isinstance(value, dict) and not name.endswith("_options")]
    cleared = {name: {key: value for key, value in base[name].items() if key not in changes} for name in scopes}
    return merge(base | cleared, changes)


def _overruled_by(values: Mapping[str, Any]) -> set[str]:
    """The settings that these values replace under another name: a rival, or a config's `no_` form."""
    said = {name for name, value in values.items() if value is not None}
    rivals = {other for pair in RIVALS for one, other in (pair, pair[::-1]) if one in said}
    opposites = {name.removeprefix("no_") if name.startswith("no_") else f"no_{name}" for name in values}
    return (rivals | opposites) - values.keys()


@dataclass(frozen=True)
class Layers:
    """All that has been said about a job's settings. The order in which layers of different origins are added does
    not matter."""

    layers: tuple[Layer, ...] = ()
    excused: frozenset[str] = frozenset()
    """The settings that may be without effect, although the user gave them."""

    def add(self, origin: Origin, values: Mapping[str, Any]) -> Self:
        return replace(self, layers=(*self.layers, Layer(origin, values)))

    def extend(self, other: "Layers") -> Self:
        return replace(self, layers=self.layers + other.layers, excused=self.excused | other.excused)

    def only(self, names: Collection[str]) -> Self:
        kept = (Layer(origin, {key: own[key] for key in own if key in names}) for origin, own in self.layers)
        return replace(self, layers=tuple(kept))

    def without(self, names: Collection[str]) -> Self:
        return self.only({name for layer in self.layers for name in layer.values if name not in names})

    def rewritten(self, values: Mapping[str, Any]) -> Self:
        """The layers with these values in place of their own for those settings, which keep their origins."""
        layers = (Layer(origin, {key: values.get(key, own[key]) for key in own}) for origin, own in self.layers)
        return replace(self, layers=tuple(layers))

    def excusing(self, names: Collection[str]) -> Self:
        return replace(self, excused=self.excused.union(names))

    def resolve(self) -> Resolved:
        values: dict[str, Any] = {}
        origins: dict[str, Origin] = {}
        for layer in sorted(self.layers, key=lambda each: each.strength):
            overruled = _overruled_by(layer.values)
            values = merge({name: values[name] for name in values if name not in overruled}, layer.values)
            origins |= dict.fromkeys(layer.values, layer.origin)
        return Resolved(values, {name: origins[name] for name in values})

    @property
    def values(self) -> dict[str, Any]:
        return self.resolve().values
