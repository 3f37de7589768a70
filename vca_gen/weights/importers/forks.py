"""What the files of REPA and LightningDiT need, beyond the original DiT's layout."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vca_gen.models.autoencoders.base import Scaling
from vca_gen.models.layers import TIME_FEATURES
from vca_gen.runtime.errors import UserError

_TIME_LAYER = "t_embedder.mlp.0.weight"


def block_count(tensors: Mapping[str, Tensor]) -> int:
    return len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})


def is_repa(tensors: Mapping[str, Tensor], flags: Mapping[str, Any]) -> bool:
    return any(name.startswith(("projectors.", "bn.running_")) for name in tensors) or "proj_coeff" in flags


def is_lightning(tensors: Mapping[str, Tensor], flags: Mapping[str, Any]) -> bool:
    has_own_flag = any(name in flags for name in ("latent_norm", "latent_multiplier", "use_rope"))
    return has_own_flag or any(name.startswith("feat_rope.") for name in tensors)


def repa_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """REPA's training flags, translated to vca-gen's. Its cosine path, with time reversed, is SiT's GVP."""
    if flags.get("prediction", "v") not in ("v", "velocity"):
        raise UserError(f"REPA's prediction '{flags['prediction']}' is not supported. Only v is.")
    path = str(flags.get("path_type", "linear")).lower()
    ours = {**flags, "path_type": "gvp" if path == "cosine" else path, "prediction": "velocity"}
    if "resolution" in flags:
        ours["image_size"] = flags["resolution"]
    return ours


def from_repa(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts REPA's tensors to SiT's names and direction of time.

    REPA's time runs from data to noise, so our velocity is -f(x, 1 - t). Both changes fold into the weights: the sine
    and cosine of w (1 - t) are a fixed mix of those of w t.
    """
    early = block_count(tensors)
    ours = {}
    for name, tensor in tensors.items():
        if name.startswith("decoder_blocks."):
            _, index, rest = name.split(".", 2)
            ours[f"blocks.{early + int(index)}.{rest}"] = tensor
        elif not name.startswith("projectors."):
            ours[name] = -tensor if name.startswith("final_layer.linear.") else tensor
    if _TIME_LAYER in ours and ours[_TIME_LAYER].shape[1:] == (TIME_FEATURES,):
        half = TIME_FEATURES // 2
        frequencies = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float64) / half)
        cosine, sine = frequencies.cos(), frequencies.sin()
        of_cosine, of_sine = ours[_TIME_LAYER].double().chunk(2, 1)
        mixed = [of_cosine * cosine + of_sine * sine, of_cosine * sine - of_sine * cosine]
        ours[_TIME_LAYER] = torch.cat(mixed, 1).float()
    return ours


def block_options(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """LightningDiT's block options, inferred from tensor names. Removes the constant rotary tables from `tensors`."""
    tables = [tensors.pop(name) for name in list(tensors) if name.startswith("feat_rope.")]
    return {
        "norm": "rms" if "blocks.0.norm1.weight" in tensors else "layer",
        "mlp": "swiglu" if "blocks.0.mlp.w12.weight" in tensors else "gelu",
        "qk_norm": "layer" if "blocks.0.attn.q_norm.bias" in tensors else "blocks.0.attn.q_norm.weight" in tensors,
        "rope": bool(tables),
    }


def add_zero_shifts(tensors: dict[str, Tensor]) -> None:
    """Inserts zero shifts, in place, into LightningDiT's wo_shift blocks, which have only scales and gates."""
    for name, weight in list(tensors.items()):
        is_modulation = re.fullmatch(r"blocks\.\d+\.adaLN_modulation\.1\.weight", name) and weight.ndim == 2
        if is_modulation and len(weight) == 4 * weight.shape[1]:
            for each in {name, name.replace("weight", "bias")} & tensors.keys():
                scale, gate, mlp_scale, mlp_gate = tensors[each].chunk(4)
                zeros = torch.zeros_like(scale)
                tensors[each] = torch.cat([zeros, scale, gate, zeros, mlp_scale, mlp_gate])


def take_batch_norm(tensors: dict[str, Tensor], path: Path) -> Scaling | None:
    """The latents' scaling from REPA-E's batch norm, whose running statistics it removes from `tensors`, or None."""
    if not {"bn.running_mean", "bn.running_var"} <= tensors.keys():
        return None
    mean, variance = tensors.pop("bn.running_mean"), tensors.pop("bn.running_var")
    tensors.pop("bn.num_batches_tracked", None)
    return Scaling.normalising(mean, variance.double().sqrt(), mean.numel(), f"The batch norm of {path}")
