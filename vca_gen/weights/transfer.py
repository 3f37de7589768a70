"""Starts a model from another's weights, across a new class list, resolution or attention."""

import re

import torch

from vca_gen.data.labels.classes import caption, match_classes
from vca_gen.models.conditions import changed_embedders, reordered_embedders
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError, first_few
from vca_gen.weights.card import LoadedWeights
from vca_gen.weights.importers.original import LABEL_TABLE

_LEAST_KEPT = 0.1


def _summary(names: list[str]) -> str:
    """The layers that those tensors belong to, with all blocks as one."""
    layers = (re.sub(r"\.(weight|bias)$", "", re.sub(r"blocks\.\d+", "blocks.*", name)) for name in names)
    return ", ".join(dict.fromkeys(layers)) or "nothing"


def _fitting(source: LoadedWeights, model: Backbone) -> dict[str, torch.Tensor]:
    """By their names in `model`, the source's tensors that it takes as they are."""
    old, new = source.card.model, model.config
    tensors, starts_afresh = source.tensors | reordered_embedders(source.tensors, old, new), changed_embedders(old, new)
    fitting = {}
    for name, tensor in model.tensors().items():
        found = tensors.get(name, tensors.get(_bare_name(name)))
        if found is not None and found.shape == tensor.shape and not name.startswith(starts_afresh):
            fitting[name] = found
    return fitting


def _bare_name(name: str) -> str:
    """A mixer that wraps another holds it as `inner`, and starts from the weights of the bare one."""
    return name.replace(".inner", "")


def without_a_source(source: LoadedWeights, model: Backbone) -> set[str]:
    """The names of the layers' tensors that `transfer` leaves as they were initialised."""
    return model.tensors().keys() - _fitting(source, model).keys() - {LABEL_TABLE, "pos_embed"}


@torch.no_grad()
def transfer(source: LoadedWeights, model: Backbone, class_names: list[str], named_classes: bool = True) -> str:
    """Copies what fits into `model`, and says what was kept, reset and left behind."""
    old, new = source.card.model, model.config
    if (old.depth, old.width, old.num_heads) != (new.depth, new.width, new.num_heads):
        raise UserError(
            f"{source.path} is a {old.name} and cannot start a {new.name}. Drop --model or --model-options."
        )
    if old.stem != new.stem:
        raise UserError(f"{source.path} is a {old.description}, and its stem cannot change. Drop that option.")
    source.check_fit()
    target, fitting = model.tensors(), _fitting(source, model)
    stretches = new.stretched_from or old.stretched_from == new.grid
    kept, reset, dropped = [], [], []
    for name, tensor in target.items():
        if name == LABEL_TABLE:
            rows = match_classes(class_names, named_classes, source.card.class_names, source.card.named_classes)
            carried = set(rows.values())
            dropped = [caption(each) for at, each in enumerate(source.card.class_names) if at not in carried]
            if old.null_class:
                tensor[:] = source.tensors[name][-1].float()  # A new class starts as no class.
                rows[len(class_names)] = len(source.card.class_names)
            tensor[list(rows)] = source.tensors[name][list(rows.values())].float()
            kept.append(f"{len(rows)} of {len(tensor)} rows of {name}")
            if len(rows) < len(tensor):
                start = ", to that of no class" if old.null_class else ""
                reset.append(f"the other {len(tensor) - len(rows)} rows of {name}{start}")
        elif name == "pos_embed" and old.grid != new.grid:
            # The new model already has the table of its own grid, so nothing is copied.
            if stretches:
                kept.append(name)
            else:
                reset.append(name)
        elif name not in fitting:
            reset.append(name)
        else:
            tensor.copy_(fitting[name])
            kept.append(name)

    # A plugin's backbone may have no blocks, and then all of it counts.
    counted = [name for name in target if name.startswith("blocks.")] or target
    sizes = {name: target[name].numel() for name in counted}
    share = sum(sizes.get(name, 0) for name in kept) / sum(sizes.values())
    if share < _LEAST_KEPT:
        raise UserError(f"Only {share:.0%} of this model's blocks would come from {source.path}. Drop --init-from.")

    lines = [f"Starting from {source.path}"]
    if not (named_classes and source.card.named_classes):
        lines.append("One side has no class names of its own. Equal counts match by position, and synsets by name.")
    if old.grid != new.grid and "pos_embed" in kept:
        lines.append("Its positions are stretched from {} x {} tokens to {} x {}.".format(*old.grid, *new.grid))
    taken = {*target, *map(_bare_name, target)}
    left = [name for name in source.tensors if name not in taken]
    if dropped:
        left.append(f"{len(dropped):,} class(es) that the new model cannot draw ({first_few(dropped, 5)})")
    lines += [f"kept: {_summary(kept)}", f"reset: {_summary(reset)}", f"left behind: {_summary(left)}"]
    return "\n  ".join(lines)
