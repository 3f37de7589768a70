"""Starts a model from another's weights, across a new class list, resolution or attention."""

import re

import torch
from torch import Tensor

from vca_gen.data.labels.classes import match_classes
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError
from vca_gen.weights.card import LoadedWeights, ModelCard

_LABELS = "y_embedder.embedding_table.weight"
_LEAST_KEPT = 0.1


def _label_rows(source: ModelCard, class_names: list[str], named: bool) -> dict[int, int]:
    """Maps rows of the new label table to the old rows of the same class. The last row is for no class."""
    rows = match_classes(class_names, named, source.class_names, source.named_classes)
    return rows | ({len(class_names): len(source.class_names)} if source.model.null_class else {})


@torch.no_grad()
def transfer(source: LoadedWeights, model: Backbone, class_names: list[str], named_classes: bool = True) -> str:
    """Copies what fits into `model`, and says what was kept, reset and left behind."""
    old, new = source.card.model, model.config
    if (old.depth, old.width, old.num_heads) != (new.depth, new.width, new.num_heads):
        raise UserError(
            f"{source.path} is a {old.name} and cannot start a {new.name}. Drop --model or --model-options."
        )
    source.check_fit()
    target: dict[str, Tensor] = model.state_dict()
    same_conditions = {f"of_{name}" for name, form in new.conditions.items() if old.conditions.get(name) == form}
    fates: dict[str, list[str]] = {"kept": [], "reset": []}
    for name, tensor in target.items():
        found = source.tensors.get(name, source.tensors.get(name.replace(".inner", "")))
        if name == _LABELS:
            rows = _label_rows(source.card, class_names, named_classes)
            tensor[list(rows)] = source.tensors[name][list(rows.values())].float()
            fates["kept"].append(f"{len(rows)} of {len(tensor)} rows of {name}")
            fates["reset"] += [f"the other {len(tensor) - len(rows)} rows of {name}"] * (len(rows) < len(tensor))
        elif name == "pos_embed" and old.grid != new.grid:
            fates["kept" if new.stretched_from or old.stretched_from == new.grid else "reset"].append(name)
        elif name.startswith("condition_embedders.") and name.split(".")[1] not in same_conditions:
            fates["reset"].append(name)
        elif found is not None and found.shape == tensor.shape:
            tensor.copy_(found)
            fates["kept"].append(name)
        else:
            fates["reset"].append(name)
    in_blocks = {name: tensor.numel() for name, tensor in target.items() if name.startswith("blocks.")}
    in_blocks = in_blocks or {name: tensor.numel() for name, tensor in target.items()}
    share = sum(in_blocks.get(name, 0) for name in fates["kept"]) / sum(in_blocks.values())
    if share < _LEAST_KEPT:
        raise UserError(f"Only {share:.0%} of this model's blocks would come from {source.path}. Drop --init-from.")
    used = {*target, *(name.replace(".inner", "") for name in target)}
    fates["left behind"] = [name for name in source.tensors if name not in used]
    lines = [f"Starting from {source.path}"]
    if not (named_classes and source.card.named_classes):
        lines.append("  One side has no class names of its own. Equal counts match by position, and synsets by name.")
    if old.grid != new.grid and "pos_embed" in fates["kept"]:
        lines.append("  Its positions are stretched from {} x {} tokens to {} x {}.".format(*old.grid, *new.grid))
    for fate, names in fates.items():
        groups = dict.fromkeys(
            re.sub(r"\.(weight|bias)$", "", re.sub(r"blocks\.\d+", "blocks.*", name)) for name in names
        )
        lines.append(f"  {fate}: {', '.join(groups) or 'nothing'}")
    return "\n".join(lines)
