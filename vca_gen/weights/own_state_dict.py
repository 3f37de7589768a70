"""Finds the shape of a bare state_dict of one of our own models."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.models.network import CONFIG_KEY

log = logging.getLogger(__name__)


def recorded_config(content: Any, depth: int = 0) -> dict[str, Any] | None:
    """The model's config, which `torch.save` keeps with a state_dict that has not been copied into another dict."""
    if not isinstance(content, Mapping) or depth > 2:
        return None
    for notes in getattr(content, "_metadata", {}).values():
        if CONFIG_KEY in notes:
            return json.loads(notes[CONFIG_KEY])
    return next(filter(None, (recorded_config(value, depth + 1) for value in content.values())), None)


def attention_by_names(tensors: Mapping[str, Tensor], path: Path, from_training: bool = False) -> dict[str, Any]:
    """Infers softmax attention or VCA from the tensors, with the options that the tensors reveal.

    Several other mixers have the same tensors as softmax attention, so that answer is certain only for a file from the
    original training scripts (`from_training`).
    """
    local = "blocks.0.attn.local.weight" in tensors
    if (embedding := tensors.get("blocks.0.attn.embedding")) is None or embedding.ndim != 3:
        if not from_training:
            log.warning(
                "%s does not say what it is. Taking it for softmax attention: if it is not, pass --attention.", path
            )
        return {"attention": "softmax", "attention_options": {"local": local}}
    log.warning("%s holds VCA but not its options. Pass --attention-options for any that were not the default.", path)
    return {"attention": "vca", "attention_options": {"pool": math.isqrt(embedding.shape[1]), "local": local}}
