"""Imports the files of the original DiT and SiT scripts: a bare state_dict or a training checkpoint."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.data.autoencoder import PIXELS, SD_STRIDE, SD_VAES
from vca_gen.data.classes import default_class_names
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.config import SIZES, Family, ModelConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.tensor_files import read_foreign_file
from vca_gen.weights.card import LoadedWeights, ModelCard, WeightsKind

log = logging.getLogger(__name__)


def foreign_card(model: ModelConfig, **known: Any) -> ModelCard:
    """Fills in what such files leave out: one or three channels are pixels, and any other count the SD VAE's."""
    in_pixels = model.in_channels in (1, 3)
    assumed = {
        "vae": PIXELS if in_pixels else SD_VAES["ema"],
        "image_size": model.input_size[0] * (1 if in_pixels else SD_STRIDE),
        "class_names": default_class_names(model.num_classes),
    }
    return ModelCard.parse({"model": model} | assumed | known)


def _family(path: Path, flags: dict[str, Any], asked: Family | None, learn_sigma: bool) -> str:
    recorded = str(flags.get("model", ""))[:3]
    if recorded in ("DiT", "SiT"):
        return recorded
    if asked:
        return asked
    if named := re.match("(DiT|SiT)-", path.name):
        return named[1]
    guess = "DiT" if learn_sigma else "SiT"
    log.warning("%s cannot tell whether it is DiT or SiT. Taking it for %s: pass --family if it is not.", path, guess)
    return guess


def _shape(tensors: dict[str, Tensor], path: Path, flags: dict[str, Any], num_heads: int | None) -> dict[str, Any]:
    width, channels, patch, _ = tensors["x_embedder.proj.weight"].shape
    heads = num_heads or next((heads for _, known, heads in SIZES.values() if known == width), None)
    if heads is None:
        raise UserError(f"{path} has the unusual width {width}, so its head count is unknown. Pass --num-heads.")
    rows = len(tensors["y_embedder.embedding_table.weight"])
    has_null_row = rows not in (flags.get("num_classes"), 1000, 1)
    return {
        "depth": sum(name.endswith(".attn.qkv.weight") for name in tensors),
        "width": width,
        "num_heads": heads,
        "patch_size": patch,
        "input_size": math.isqrt(tensors["pos_embed"].shape[1]) * patch,
        "in_channels": channels,
        "num_classes": rows - has_null_row,
        "null_class": has_null_row,
        "learn_sigma": len(tensors["final_layer.linear.weight"]) > patch**2 * channels,
        "attention": "softmax",
    }


def read_original(path: Path, kind: WeightsKind, family: Family | None, num_heads: int | None) -> LoadedWeights:
    content = read_foreign_file(path)
    content = content if isinstance(content, dict) else {}
    kind = "raw" if "model" in content and "ema" not in content else kind
    tensors = content.get("ema" if kind == "ema" else "model", content)
    required = ("x_embedder.proj.weight", "y_embedder.embedding_table.weight", "pos_embed", "final_layer.linear.weight")
    tensors = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor for name, tensor in tensors.items()}
    if missing := [name for name in required if name not in tensors]:
        raise UserError(f"{path} is not a DiT or SiT file: it has no tensor '{missing[0]}'.")
    if any(name.startswith("projectors.") for name in tensors):
        raise UserError(f"{path} is a REPA model, whose time runs the other way. Those are not supported.")
    flags = getattr(content.get("args"), "__dict__", {})
    shape = _shape(tensors, path, flags, num_heads)
    model = ModelConfig.parse(shape | {"family": _family(path, flags, family, shape["learn_sigma"])})
    flow = FlowConfig.parse({name: flags[name] for name in FlowConfig.model_fields if flags.get(name) is not None})
    step = int(path.stem) if path.stem.isdecimal() else None
    # The original's EMA decays by 0.9999 from the first step.
    card = foreign_card(model, flow=flow, step=step, ema_initial_share=0.9999**step if step else 0.0)
    return LoadedWeights(card, tensors, path, kind)
