"""Finds a model's state_dict, and what was saved with it, in the nested content of another tool's file."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.models.network import DESCRIPTION
from vca_gen.runtime.errors import UserError
from vca_gen.weights.card import WeightsKind, is_stale

log = logging.getLogger(__name__)
PATCH_LAYER = "x_embedder.proj.weight"
# What torch.compile, DDP, FSDP and activation checkpointing add to a name, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_DEEPEST_NESTING = 4
_ORIGINAL_EMA_DECAY = 0.9999


def _flattened(content: Any, keys: tuple[str, ...] = (), depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in nested mappings, under its keys joined by dots."""
    if isinstance(content, Tensor):
        yield ".".join(key for key in keys if key not in _WRAPPERS), content
    elif isinstance(content, Mapping) and depth < _DEEPEST_NESTING:
        for key, value in content.items():
            yield from _flattened(value, (*keys, *str(key).split(".")), depth + 1)


def initial_share(content: Mapping[str, Any], path: Path) -> float:
    """How much of the file's EMA is still the initial weights, under the original scripts' constant decay."""
    step = recorded_step(content, path)
    return _ORIGINAL_EMA_DECAY**step if step else 0.0


def find_state_dict(content: Any, kind: WeightsKind | None, path: Path) -> tuple[dict[str, Tensor], WeightsKind]:
    """The file's EMA or raw state_dict, and which kind it is. Models are found by tensor names, under any key."""
    tensors = dict(_flattened(content))
    prefixes = [name.removesuffix(PATCH_LAYER) for name in tensors if f".{name}".endswith(f".{PATCH_LAYER}")]
    described = [name.partition(DESCRIPTION)[0] for name in tensors if DESCRIPTION in name]
    prefixes = list(dict.fromkeys([*prefixes, *described]))
    if not prefixes:
        raise UserError(f"{path} is not a DiT or SiT file: it has no tensor '{PATCH_LAYER}'.")
    averaged = [prefix for prefix in prefixes if re.search("(?<![a-z])ema|shadow", prefix.lower())]
    raw = [prefix for prefix in prefixes if prefix not in averaged]
    if kind is None:
        kind = "raw" if raw and is_stale(initial_share(content, path)) else "ema"
    if kind == "raw" and not raw:
        raise UserError(f"{path} holds only the EMA weights. Drop --weights raw.")
    # A bare state_dict does not say which kind it is, so it is taken for the one that was asked for.
    is_bare = prefixes == [""] and not any("ema" in str(key).lower() for key in content)
    if kind == "ema" and not averaged and not is_bare:
        log.warning("%s holds no EMA weights by name, so those of its last step are used.", path)
        kind = "raw"
    candidates = averaged if kind == "ema" and averaged else raw
    if len(candidates) > 1:
        raise UserError(
            f"{path} holds several models: {', '.join(candidates)} Save the state_dict of the one you want."
        )
    prefix = candidates[0]
    nested = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    state = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith(nested)
    }
    state.pop("n_averaged", None)  # torch's AveragedModel keeps its count beside the weights.
    return state, kind


def flat_flags(*groups: Any) -> dict[str, Any]:
    """A training script's flags as one dict. Each group is a Namespace, a mapping or None, and a later one wins."""
    flags: dict[str, Any] = {}
    for group in groups:
        flags |= group if isinstance(group, Mapping) else getattr(group, "__dict__", {})
    for value in list(flags.values()):
        if isinstance(value, Mapping):  # LightningDiT's config has sections.
            flags |= value
    return {str(name).replace("-", "_"): value for name, value in flags.items() if value is not None}


def recorded_step(content: Mapping[str, Any], path: Path) -> int | None:
    """The training step, from the file's content or else from its name."""
    for key in ("train_steps", "steps", "step", "global_step"):
        if isinstance(content.get(key), int):
            return content[key]
    return int(path.stem) if path.stem.isdecimal() else None


def recorded_notes(content: Any, key: str, depth: int = 0) -> dict[str, Any]:
    """Our model's config or card, which `torch.save` keeps with a state_dict that was not copied into another dict."""
    if not isinstance(content, Mapping) or depth > 2:
        return {}
    for notes in getattr(content, "_metadata", {}).values():
        if key in notes:
            return json.loads(notes[key])
    for value in content.values():
        if found := recorded_notes(value, key, depth + 1):
            return found
    return {}
