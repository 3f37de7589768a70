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
_SAMPLERS = {("sde", "euler"): "sde", ("sde", "heun"): "sde_heun"}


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
        for key, value in section.items() if isinstance(section, Mapping) else ():
            unknown = key not in _KNOWN_KEYS[name].split() if name in _KNOWN_KEYS else _OF_LATENTS_OR_TIMES.match(key)
            if value and unknown and key not in ignored:
                raise UserError(
                    f"{path} sets {name}.{key} to {value!r}, which vca-gen cannot follow. If it changes nothing that "
                    f"you need, pass --ignore-settings {key}."
                )


def check_block(flags: Mapping[str, Any], model: ModelConfig, path: Path) -> None:
    found: dict[str, Any] = {
        "use_swiglu": model.mlp == "swiglu",
        "use_rmsnorm": model.norm == "rms",
        "use_rope": model.rope,
    }
    found |= dict.fromkeys(("use_qknorm", "qk_norm"), bool(model.qk_norm))
    if isinstance(flags.get("image_size"), int):
        found["downsample_ratio"] = flags["image_size"] // model.input_size[0]
    for key, value in (found | {"in_chans": model.in_channels}).items():
        if flags.get(key, value) != value:
            raise UserError(f"The settings of {path} have {key}: {flags[key]}, and its tensors say otherwise.")


def sampling_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """LightningDiT's sampling settings, translated to vca-gen's names."""
    theirs = flags["sample"] if isinstance(flags.get("sample"), Mapping) else {}
    ours: dict[str, Any] = {name: float(theirs[name]) for name in ("atol", "rtol", "cfg_scale") if theirs.get(name)}
    is_sde, method = str(theirs.get("mode")).lower() == "sde", str(theirs.get("sampling_method") or "").lower()
    if method or is_sde:
        ours["sampler"] = _SAMPLERS.get(("sde", method or "euler"), f"SDE {method}") if is_sde else method
    if ours.get("sampler") != "dopri5":
        ours = {name: value for name, value in ours.items() if name not in ("atol", "rtol")}
    if points := theirs.get("num_sampling_steps"):
        ours["num_sampling_steps"] = int(points) if is_sde else max(1, int(points) - 1)  # Its ODE counts both ends.
    if "cfg_scale" in ours:
        ours["cfg_channels"] = "3"  # LightningDiT's scales are tuned for guiding only the first three channels.
    if start := theirs.get("cfg_interval_start"):
        ours["guidance_interval"] = [0.0, 1 - float(start)]
    if shift := theirs.get("timestep_shift"):
        ours["time_shift"] = 1 / float(shift)
    return ours


def latents_of(flags: Mapping[str, Any], channels: int, has_own_vae: bool) -> dict[str, Any]:
    """The fields of the card that say how the latents are scaled and decoded."""
    multiplier, vae = float(flags.get("latent_multiplier", 1)), flags.get("vae")
    facts: dict[str, Any] = {"latent_multiplier": multiplier}
    if flags.get("latent_norm") is False or ("latent_multiplier" in flags and "latent_norm" not in flags):
        facts = {"scaling": Scaling([0.0] * channels, [multiplier] * channels)} if "latent_multiplier" in flags else {}
    named = str(vae.get("model_name", "")).lower() if isinstance(vae, Mapping) else ""
    is_other = has_own_vae or bool(flags.get("vae_ckpt")) or bool(named and not re.fullmatch(_STABLE_DIFFUSION, named))
    return facts | ({"vae": UNNAMED_VAE} if is_other else {})
