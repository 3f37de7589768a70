"""Translates LightningDiT's and REPA's settings to vca-gen's, and refuses by name any that it cannot follow."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from vca_gen.models.autoencoders.base import Scaling
from vca_gen.models.autoencoders.names import UNNAMED_VAE
from vca_gen.models.config import ModelConfig
from vca_gen.runtime.errors import UserError, first_line

# For each of LightningDiT's sections that bears on the pictures, the keys that are followed or that change nothing.
_KNOWN_KEYS = {
    "model": "model_type use_qknorm use_swiglu use_rope use_rmsnorm wo_shift in_chans use_checkpoint",
    "sample": "mode sampling_method atol rtol num_sampling_steps cfg_scale cfg_interval_start timestep_shift "
    "per_proc_batch_size fid_num",
}
# The other sections also hold paths and training's own settings. These keys of theirs would bear on the pictures.
_OF_LATENTS_OR_TIMES = re.compile(
    r"(?!latent_norm$|latent_multiplier$|use_lognorm$).*(latent_|shift|norm|scal)(?!.*path).*"
)
_STABLE_DIFFUSION = r"sd([-_]?vae.*|v?1.*)?"
_SDE_SAMPLERS = {"": "sde", "euler": "sde", "heun": "sde_heun"}


def read_settings_file(path: Path) -> dict[str, Any]:
    """LightningDiT's YAML config, or REPA's args.json, which is YAML too."""
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a YAML or JSON file of settings ({first_line(error)}).") from None


def refuse_unknown(flags: Mapping[str, Any], path: Path, ignored: Collection[str]) -> None:
    """Raises for a setting that may change the images and is not supported. `flags` has the sections and their keys."""
    for name in (*_KNOWN_KEYS, "data", "vae", "transport"):
        section = flags.get(name)
        if not isinstance(section, Mapping):
            continue
        for key, value in section.items():
            unknown = key not in _KNOWN_KEYS[name].split() if name in _KNOWN_KEYS else _OF_LATENTS_OR_TIMES.match(key)
            if value and unknown and key not in ignored:
                raise UserError(
                    f"{path} sets {name}.{key} to {value!r}, which vca-gen cannot follow. If it changes nothing that "
                    f"you need, pass --ignore-settings {key}."
                )


def check_block(flags: Mapping[str, Any], model: ModelConfig, path: Path) -> None:
    """Raises where the settings describe another model than the tensors do."""
    found: dict[str, Any] = {
        "use_swiglu": model.mlp == "swiglu",
        "use_rmsnorm": model.norm == "rms",
        "use_rope": model.rope,
        "use_qknorm": bool(model.qk_norm),
        "qk_norm": bool(model.qk_norm),
        "in_chans": model.in_channels,
    }
    if isinstance(flags.get("image_size"), int):
        found["downsample_ratio"] = flags["image_size"] // model.input_size[0]
    for key, value in found.items():
        if flags.get(key, value) != value:
            raise UserError(f"The settings of {path} have {key}: {flags[key]}, and its tensors say otherwise.")


def sampling_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """LightningDiT's sampling settings, translated to vca-gen's names."""
    theirs = flags.get("sample")
    if not isinstance(theirs, Mapping):
        return {}
    ours: dict[str, Any] = {}
    is_sde = str(theirs.get("mode")).lower() == "sde"
    method = str(theirs.get("sampling_method") or "").lower()
    if is_sde:
        ours["sampler"] = _SDE_SAMPLERS.get(method, f"SDE {method}")
    elif method:
        ours["sampler"] = method
    if ours.get("sampler") == "dopri5":
        ours |= {name: float(theirs[name]) for name in ("atol", "rtol") if theirs.get(name)}
    if points := theirs.get("num_sampling_steps"):
        ours["num_sampling_steps"] = int(points) if is_sde else max(1, int(points) - 1)  # Its ODE counts both ends.
    if scale := theirs.get("cfg_scale"):
        ours["cfg_scale"] = float(scale)
        ours["cfg_channels"] = "3"  # LightningDiT's scales are tuned for guiding only the first three channels.
    if start := theirs.get("cfg_interval_start"):
        ours["guidance_interval"] = [0.0, 1 - float(start)]
    if shift := theirs.get("timestep_shift"):
        ours["time_shift"] = 1 / float(shift)
    return ours


def latents_of(flags: Mapping[str, Any], channels: int, batch_norm: Scaling | None) -> dict[str, Any]:
    """The fields of the card that say how the latents are scaled and decoded. `batch_norm` is REPA-E's scaling."""
    facts: dict[str, Any] = {}
    if "latent_multiplier" in flags:
        multiplier = float(flags["latent_multiplier"])
        if flags.get("latent_norm", False) is False:
            facts["scaling"] = Scaling([0.0] * channels, [multiplier] * channels)
        else:
            facts["latent_multiplier"] = multiplier
    if batch_norm:
        facts["scaling"] = batch_norm
    vae = flags.get("vae")
    name = str(vae.get("model_name", "")).lower() if isinstance(vae, Mapping) else ""
    if batch_norm or flags.get("vae_ckpt") or (name and not re.fullmatch(_STABLE_DIFFUSION, name)):
        facts["vae"] = UNNAMED_VAE
    return facts
