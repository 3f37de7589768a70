"""What JiT's files need, beyond the original DiT's layout."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from vca_gen.weights.importers.state_dicts import PATCH_LAYER, flat_flags

_FIRST_LAYER = "x_embedder.proj1.weight"
_OUR_NAMES = {
    "x_embedder.proj1": "x_embedder.proj",
    "x_embedder.proj2": "x_embedder.widen",
    "in_context_posemb": "class_positions",
}


def _renamed(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in theirs.items():
        name = name.removeprefix("module.").removeprefix("net.")
        for old, new in _OUR_NAMES.items():
            name = name.replace(old, new)
        if name == "x_embedder.widen.weight":
            tensor = tensor.flatten(1)  # A 1 x 1 convolution.
        if not name.startswith("feat_rope"):
            ours[name] = tensor
    return ours


def is_jit(content: Mapping[str, Any]) -> bool:
    groups = [content, *(each for each in content.values() if isinstance(each, Mapping))]
    return any(str(name).endswith(_FIRST_LAYER) for group in groups for name in group)


def from_jit(content: Mapping[str, Any]) -> dict[str, Any]:
    """A JiT training file or state_dict as the original SiT's would be. Of its two averages, it gives the first."""
    groups = {}
    if "model" in content:
        groups["model"] = _renamed(content["model"])
    if "model_ema1" in content:
        groups["ema"] = _renamed(content["model_ema1"])
    if not groups:
        groups["ema"] = _renamed(content)
    tensors, flags = next(iter(groups.values())), flat_flags(content.get("args"))
    options = {"rope": True, "bottleneck": len(tensors[PATCH_LAYER])}
    if "class_positions" in tensors:
        options["class_tokens"] = tensors["class_positions"].shape[1]
    side = math.isqrt(tensors["pos_embed"].shape[1]) * tensors[PATCH_LAYER].shape[-1] if "pos_embed" in tensors else 256
    settings = {
        "path_type": "linear",
        "prediction": "data",
        "noise_scale": flags.get("noise_scale", max(1, side / 256)),
        "image_size": flags.get("img_size", side),
        "num_classes": flags.get("class_num"),
    }
    # flat_flags spreads a mapping's keys among the others, which is harmless for these.
    return groups | {"args": settings | {"model_options": options}}
