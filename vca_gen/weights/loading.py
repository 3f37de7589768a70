"""Opens whatever --ckpt points at."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveInt

from vca_gen.attention.registry import MixerPattern
from vca_gen.diffusion.families import has_flow
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.autoencoders.base import read_scaling
from vca_gen.models.config import Family, ModelName, shape_of
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.files import user_path
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.limits import ClassCount
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings import UserPath, as_items, flag
from vca_gen.weights.card import LoadedWeights, WeightsKind
from vca_gen.weights.from_diffusers import read_diffusers, transformer_folder
from vca_gen.weights.native import EXPORT_FILE, checkpoints_in, is_native, newest_whole, read_native
from vca_gen.weights.original import read_original
from vca_gen.weights.posthoc import averaged_at
from vca_gen.weights.resizing import at_image_size

log = logging.getLogger(__name__)
EmaWidth = Annotated[float, Field(ge=0.005, le=0.28)]
_TOLD = {"model", "num_classes", "image_size", "attention", "attention_options", "model_options", "latent_stats"}
_ONLY_FOR_OTHER_TOOLS = ["attention_options", "model_options", "source_config", "ignore_settings"]


class LoadConfig(PluginConfig, FlowConfig):
    """The settings for loading weights. Our own files need none, and a value that contradicts the file is an error."""

    can_resize: ClassVar[bool] = False
    """Whether an `image_size` other than the file's asks for a model of that size, or is a mistake."""

    weights: WeightsKind = "ema"
    """The averaged weights, or those of the last step."""
    ema_width: EmaWidth | None = None
    """For a run with --posthoc-ema: make an average of this width, as a share of the run, such as 0.07."""
    family: Family | None = None
    """DiT or SiT, for an original file that does not say which."""
    num_heads: PositiveInt | None = None
    """For an original file of an unusual width."""
    attention: MixerPattern | None = None
    """For a bare state_dict whose mixer is neither softmax attention nor VCA."""
    attention_options: dict[str, Any] = {}
    """For a bare state_dict: the mixer's options."""
    model_options: dict[str, Any] = {}
    """For a bare state_dict: what its tensors do not show, such as rope=true."""
    latent_stats: UserPath | None = None
    """For LightningDiT's files: the latents_stats.pt of its training data."""
    source_config: UserPath | None = None
    """For a LightningDiT or REPA file: the YAML config or args.json that it was trained or is sampled under."""
    ignore_settings: Annotated[list[str], BeforeValidator(as_items)] = []
    """Keys of such a config to pass over, although vca-gen cannot follow them."""
    model: ModelName | None = None
    """As in the original scripts: checked against the file."""
    image_size: ImageSize | None = None
    """Checked against the file."""
    num_classes: ClassCount | None = None
    """Checked against the file."""


def _from_hub(name: str) -> Path:
    from huggingface_hub import snapshot_download

    looks_like_an_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith((".pt", ".pth", ".safetensors"))
    if not looks_like_an_id or Path(name).parent.exists():
        raise UserError(f"{name} does not exist.")
    try:
        return Path(
            snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*/diffusion_pytorch_model.bin"])
        )
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise UserError(
            f"{name} is not on this disk, and the hub did not give it ({first_line(error)[:200]}). "
            f"Pass a local folder that holds {EXPORT_FILE} to --ckpt."
        ) from None


def run_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints, oldest first, of our run folder or the original's, or of the checkpoints folder in either."""
    places = [(at, ending) for at in (folder / "checkpoints", folder) for ending in ("safetensors", "pt")]
    return next(filter(None, (checkpoints_in(*place) for place in places)), [])


def _read(path: Path, config: LoadConfig) -> LoadedWeights:
    if path.is_file():
        if path.suffix == ".safetensors" and is_native(path):
            return read_native(path, config.weights)
        flow_flags = {name: getattr(config, name) for name in config.model_fields_set & FlowConfig.model_fields.keys()}
        family = config.family or (shape_of(config.model)["family"] if config.model else None)
        told = {name: getattr(config, name) for name in {*_TOLD, *_ONLY_FOR_OTHER_TOOLS} if getattr(config, name)}
        loaded = read_original(
            path, config.weights, family or ("SiT" if config.changed(FlowConfig) else None), config.num_heads, told
        )
        loaded.check_fit()
        flow = FlowConfig.parse(flow_flags | loaded.card.flow.model_dump(exclude_unset=True))
        return replace(loaded, card=loaded.card.replace(flow=flow))
    if checkpoints := run_checkpoints(path):
        newest = checkpoints[-1]
        if newest.suffix == ".pt":
            return _read(newest, config)
        return newest_whole(checkpoints, lambda file: read_native(file, config.weights))
    if inner := transformer_folder(path):
        return read_diffusers(path, inner)
    if (path / EXPORT_FILE).is_file():
        return _read(path / EXPORT_FILE, config)
    raise UserError(f"{path} holds no checkpoint, no {EXPORT_FILE} and no diffusers model.")


@usual_torch_state()
def load_weights(source: str | os.PathLike[str], config: LoadConfig) -> LoadedWeights:
    config.load_plugins()
    path = user_path(source)
    loaded = _read(path if path.exists() else _from_hub(str(source)), config)
    if config.image_size and "image_size" in loaded.guessed:
        loaded = replace(
            loaded, card=loaded.card.replace(image_size=config.image_size), guessed=loaded.guessed - {"image_size"}
        )
    card, model = loaded.card, loaded.card.model
    facts = {
        "family": model.family,
        "model": model.name,
        "num_heads": model.num_heads,
        "num_classes": model.num_classes,
    }
    facts |= {"image_size": card.image_size, "path_type": card.flow.path_type, "prediction": card.flow.prediction}
    facts["noise_scale"] = card.flow.noise_scale
    if "attention" in config.model_fields_set and config.attention not in (None, model.attention):
        log.warning("%s has %s attention, so --attention has no effect.", loaded.path, model.attention)
    if loaded.path.suffix == ".safetensors" and (
        is_native(loaded.path) or (path.is_dir() and transformer_folder(path))
    ):
        config.warn_of_idle(_ONLY_FOR_OTHER_TOOLS, f"on {loaded.path}, which describes itself")
    if not has_flow(model.family):
        config.warn_of_idle(FlowConfig.model_fields.keys() - facts.keys(), "on a DiT model")
    for name in (config.model_fields_set & facts.keys()) - ({"image_size"} if config.can_resize else set()):
        if getattr(config, name) not in (None, facts[name]):
            raise UserError(f"{loaded.path} has {name} {facts[name]}, not {getattr(config, name)}. Drop {flag(name)}.")
    if config.sample_eps is not None:
        card = card.replace(flow=card.flow.replace(sample_eps=config.sample_eps))
        card.flow.warn_of_idle_margins("sample_eps")
    if config.latent_stats:
        card = card.replace(scaling=read_scaling(config.latent_stats, model.in_channels).times(card.latent_multiplier))
    loaded = replace(loaded, card=card)
    if config.ema_width is not None:
        if config.weights == "raw" or loaded.path.suffix != ".safetensors" or not is_native(loaded.path):
            raise UserError("--ema-width needs a run with --posthoc-ema, and cannot go with --weights raw.")
        card = card.replace(ema_width=config.ema_width, ema_initial_share=0.0)
        loaded = replace(loaded, card=card, tensors=averaged_at(loaded.path, config.ema_width))
    if config.image_size and config.image_size != card.image_size:
        loaded = at_image_size(loaded, config.image_size)
    if "time_shift" in config.model_fields_set and has_flow(model.family):
        loaded = replace(loaded, card=loaded.card.replace(flow=card.flow.replace(time_shift=config.time_shift)))
    return loaded


def load_model(
    path: str | os.PathLike[str],
    weights: WeightsKind = "ema",
    family: Family | None = None,
    num_heads: int | None = None,
    **told: Any,
) -> Backbone:
    """A trained model, in eval mode and on the CPU.

    Args:
        path: A run folder, checkpoint, export, hub id, saved state_dict, original file or diffusers folder.
        weights: `ema` for the averaged weights, or `raw` for those of the last step.
        family: DiT or SiT, for a file that cannot tell.
        num_heads: For a file of an unusual width that cannot tell.
        **told: What else such a file cannot tell, such as `attention` and `attention_options`.
    """
    return load_weights(
        path, LoadConfig.parse({"weights": weights, "family": family, "num_heads": num_heads} | told)
    ).build()
