"""Imports the files of the original DiT and SiT scripts, and of their forks: a bare state_dict or a training file."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.data.labels.classes import default_class_names
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_map import BARE_FLOW_MAP
from vca_gen.models.autoencoders.names import usual_vae
from vca_gen.models.config import MODEL_NAMES, SIZES, Family, ModelConfig, model_changes, shape_of
from vca_gen.models.layers import position_table
from vca_gen.runtime.config_files import merge_options
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.tensor_files import read_foreign_file
from vca_gen.weights.card import LoadedWeights, ModelCard, WeightsKind
from vca_gen.weights.fork_settings import check_block, latents_of, read_settings_file, refuse_unknown, sampling_of
from vca_gen.weights.forks import (
    add_zero_shifts,
    block_count,
    block_options,
    from_repa,
    is_lightning,
    is_repa,
    repa_flags,
    take_batch_norm,
)
from vca_gen.weights.own_state_dict import attention_by_names, recorded_config

log = logging.getLogger(__name__)
_PATCHES, _LABELS, _HEAD = "x_embedder.proj.weight", "y_embedder.embedding_table.weight", "final_layer.linear.weight"
# What torch.compile, DDP, FSDP and activation checkpointing add to a name, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_FLAG_KEYS, _STEP_KEYS = ("args", "config", "hyper_parameters"), ("train_steps", "steps", "step", "global_step")
_DEEPEST_NESTING = 4


def foreign_card(model: ModelConfig, **known: Any) -> ModelCard:
    """A model card for another tool's file, with what `known` leaves out filled in.

    One or three channels are taken for pixels, and any other count for the SD VAE's latents.
    """
    vae, stride = usual_vae(model.in_channels)
    assumed = {
        "vae": vae,
        "image_size": model.input_size[0] * stride,
        "class_names": default_class_names(model.num_classes),
        "named_classes": "class_names" in known,
    }
    return ModelCard.parse({"model": model} | assumed | known | (BARE_FLOW_MAP if model.flow_map else {}))


def guesses_beside(known: Mapping[str, Any]) -> frozenset[str]:
    """The fields that `foreign_card` had to assume, given `known`."""
    return frozenset({"vae", "image_size"} - known.keys())


def _flattened(content: Any, path: tuple[str, ...] = (), depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield ".".join(part for part in path if part not in _WRAPPERS), content
    elif isinstance(content, Mapping) and depth < _DEEPEST_NESTING:
        for key, value in content.items():
            yield from _flattened(value, (*path, *str(key).split(".")), depth + 1)


def _chosen_weights(content: Any, kind: WeightsKind, path: Path) -> tuple[dict[str, Tensor], WeightsKind]:
    """The file's EMA or raw state_dict, and which kind it is. Models are found by tensor names, under any key."""
    tensors = dict(_flattened(content))
    places = [name.removesuffix(_PATCHES) for name in tensors if f".{name}".endswith(f".{_PATCHES}")]
    if not places:
        raise UserError(f"{path} is not a DiT or SiT file: it has no tensor '{_PATCHES}'.")
    averaged = [place for place in places if re.search("(?<![a-z])ema|shadow", place.lower())]
    found = {"ema": averaged, "raw": [place for place in places if place not in averaged]}
    if kind == "raw" and not found["raw"]:
        raise UserError(f"{path} holds only the EMA weights. Drop --weights raw.")
    if places == [""] and not any("ema" in str(key).lower() for key in content):
        found[kind] = places  # A bare file does not say which it holds.
    elif kind == "ema" and not averaged:
        log.warning("%s holds no EMA weights by name, so those of its last step are used.", path)
        kind = "raw"
    if len(found[kind]) > 1:
        raise UserError(
            f"{path} holds several models: {', '.join(found[kind])} Save the state_dict of the one you want."
        )
    (place,) = found[kind]
    inside = tuple(other for other in places if other != place and other.startswith(place))
    own = {
        name.removeprefix(place): each
        for name, each in tensors.items()
        if name.startswith(place) and not name.startswith(inside)
    }
    own.pop("n_averaged", None)  # torch's AveragedModel keeps its count beside the weights.
    return own, kind


def _recorded_flags(content: Mapping[str, Any]) -> dict[str, Any]:
    """The training script's flags, as a Namespace or a mapping."""
    flags: dict[str, Any] = {}
    for saved in (content.get(key) for key in reversed(_FLAG_KEYS)):
        flags |= saved if isinstance(saved, Mapping) else getattr(saved, "__dict__", {})
    for section in [value for value in flags.values() if isinstance(value, Mapping)]:  # LightningDiT's has sections.
        flags |= section
    return {str(name).replace("-", "_"): value for name, value in flags.items() if value is not None}


def _family(path: Path, flags: dict[str, Any], asked: Family | None, learn_sigma: bool) -> str:
    recorded = str(flags.get("model", ""))[:3]
    if recorded in ("DiT", "SiT"):
        return recorded
    if asked or "path_type" in flags:
        return asked or "SiT"
    if named := re.match("(DiT|SiT)-", path.name):
        return named[1]
    guess = "DiT" if learn_sigma else "SiT"
    log.warning("%s cannot tell whether it is DiT or SiT. Taking it for %s: pass --family if it is not.", path, guess)
    return guess


def _attention(tensors: dict[str, Tensor], path: Path, known: dict[str, Any]) -> dict[str, Any]:
    """The mixer and its options. Tensor names tell only softmax attention from VCA, so the user's --attention wins."""
    told = known.get("told_attention")
    found = (
        {"attention": told, "attention_options": {}}
        if told not in (None, "vca")
        else attention_by_names(tensors, path, "model" in known or "path_type" in known)
    )
    return found | {
        "attention_options": merge_options(found["attention_options"], known.get("told_attention_options", {}))
    }


def _shape(tensors: dict[str, Tensor], path: Path, known: dict[str, Any]) -> dict[str, Any]:
    ranks = {_PATCHES: 4, _LABELS: 2, _HEAD: 2} | ({"pos_embed": 3} if "pos_embed" in tensors else {})
    if missing := [name for name, rank in ranks.items() if name not in tensors or tensors[name].ndim != rank]:
        raise UserError(f"{path} is not a whole DiT or SiT: it has no tensor '{missing[0]}' of the usual shape.")
    width, channels, patch, _ = tensors[_PATCHES].shape
    named = shape_of(known["model"]) if str(known.get("model")) in MODEL_NAMES else {}
    heads = known.get("num_heads") or (named["num_heads"] if named.get("width") == width else None)
    heads = heads or next((heads for _, usual, heads in SIZES.values() if usual == width), None)
    if heads is None:
        raise UserError(f"{path} has the unusual width {width}, so its head count is unknown. Pass --num-heads.")
    if "pos_embed" in tensors:
        side = math.isqrt(tensors["pos_embed"].shape[1]) * patch
    elif isinstance(known.get("image_size"), int) and channels in (1, 3, 4):
        side = known["image_size"] // usual_vae(channels)[1]
    else:
        raise UserError(f"{path} has no tensor 'pos_embed', so its resolution is unknown. Pass --image-size.")
    rows = len(tensors[_LABELS])
    classes = known["num_classes"] if known.get("num_classes") in (rows, rows - 1) else rows - (rows not in (1000, 1))
    return (
        {
            "depth": block_count(tensors),
            "width": width,
            "num_heads": heads,
            "patch_size": patch,
            "input_size": side,
            "in_channels": channels,
            "num_classes": classes,
            "null_class": rows > classes,
            "learn_sigma": len(tensors[_HEAD]) > patch**2 * channels,
        }
        | _attention(tensors, path, known)
        | block_options(tensors)
        | model_changes(known.get("model_options", {}))
    )


def read_original(
    path: Path, kind: WeightsKind, family: Family | None, num_heads: int | None, told: Mapping[str, Any] | None = None
) -> LoadedWeights:
    """Loads a file of the original scripts or a fork.

    `told` holds what else the user said of the file: `model`, `num_classes`, `image_size` or the attention.
    """
    content = read_foreign_file(path)
    content = content if isinstance(content, Mapping) else {}
    tensors, kind = _chosen_weights(content, kind, path)
    told = dict(told or {})
    flags = _recorded_flags(content)
    if given := told.pop("source_config", None):
        flags = _recorded_flags({"config": read_settings_file(given)})
    elif not flags and is_repa(tensors, flags) and (beside := path.resolve().parents[1] / "args.json").is_file():
        flags = _recorded_flags({"args": read_settings_file(beside)})
    if is_repa(tensors, flags):
        tensors, flags = from_repa(tensors), repa_flags(flags)
    lightning = is_lightning(tensors, flags)
    if lightning:
        refuse_unknown(flags, path, told.get("ignore_settings", ()))
    normalised = flags.get("latent_norm", "latent_multiplier" not in flags)
    if lightning and not normalised and "latent_stats" in told:
        raise UserError(f"{path} has latent_norm off, so its latents were not normalised. Drop --latent-stats.")
    if (
        (normalised if lightning else flags.get("vae_ckpt"))
        and "latent_stats" not in told
        and "bn.running_var" not in tensors
    ):
        log.warning(
            "%s does not hold the statistics that its latents were normalised with. Unless the VAE's config has them, "
            "its pictures will be wrong: give its latents_stats.pt to convert or sample, as --latent-stats.",
            path,
        )
    add_zero_shifts(tensors)
    batch_norm = take_batch_norm(tensors, path)
    known = {f"told_{name}" if "attention" in name else name: value for name, value in told.items()}
    known |= flags | ({"num_heads": num_heads} if num_heads else {})
    shape = recorded_config(content) or _shape(tensors, path, known)
    shape["rope"] = shape.get("rope") or bool(
        flags.get("use_rope")
    )  # The rotary tables are constants, so a file may lack them.
    try:
        family_found = shape.get("family") or (
            "SiT" if lightning else _family(path, flags, family, shape["learn_sigma"])
        )
        model, sampling = ModelConfig.parse(shape | {"family": family_found}), sampling_of(flags)
        flow = FlowConfig.parse(
            {name: value for name, value in (flags | sampling).items() if name in FlowConfig.model_fields}
        )
        facts = {"image_size": known["image_size"]} if "image_size" in known else {}
        latents = latents_of(flags, model.in_channels, batch_norm is not None) | (
            {"scaling": batch_norm} if batch_norm else {}
        )
        step = next((content[key] for key in _STEP_KEYS if isinstance(content.get(key), int)), None)
        step = int(path.stem) if step is None and path.stem.isdecimal() else step
        # The original's EMA decays by 0.9999 from the first step.
        progress = {"step": step, "ema_initial_share": 0.9999**step if step else 0.0}
        card = foreign_card(model, flow=flow, sampling=sampling, **progress, **facts, **latents)
    except UserError as error:
        raise UserError(f"{path} describes no model that can be opened: {error}") from None
    check_block(flags, model, path)
    # The position table is a constant, which some forks do not save.
    tensors.setdefault("pos_embed", position_table(model.grid, model.width))
    return LoadedWeights(card, tensors, path, kind, guesses_beside(facts))
