"""Opens whatever --ckpt points at."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from vca_gen.diffusion.families import has_flow
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.autoencoders.base import read_scaling
from vca_gen.models.config import Family
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.tensor_files import DamagedFile
from vca_gen.weights.card import FLOW_SAMPLING, LoadedWeights, WeightsKind, size_in_shape_of
from vca_gen.weights.importers.from_diffusers import read_diffusers, transformer_folder
from vca_gen.weights.importers.original import ImportConfig, read_original
from vca_gen.weights.native import BEST_FILE, EXPORT_FILE, checkpoints_in, is_native, newest_whole, read_native
from vca_gen.weights.posthoc import averaged_at
from vca_gen.weights.released import fetch_weights, provenance
from vca_gen.weights.resizing import at_image_size

EmaWidth = Annotated[float, Field(ge=0.005, le=0.28)]
_ONLY_FOR_OTHER_TOOLS = ["attention_options", "model_options", "source_config", "ignore_settings"]


class LoadConfig(PluginConfig, ImportConfig):
    """The settings for loading weights. Our own files need none, and a value that contradicts the file is an error."""

    can_resize: ClassVar[bool] = False
    """Whether an `image_size` other than the file's asks for a model of that size, or is a mistake."""

    weights: WeightsKind | None = None
    """The averaged weights, or those of the last step. By default the average, once it has forgotten its start."""
    ema_width: EmaWidth | None = None
    """For a run with --posthoc-ema: make an average of this width, as a share of the run, such as 0.07."""


def run_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints, oldest first, of our run folder or the original's, or of the checkpoints folder in either."""
    for place in (folder / "checkpoints", folder):
        if found := checkpoints_in(place) or checkpoints_in(place, "pt"):
            return found
    return []


def _read(path: Path, config: LoadConfig) -> LoadedWeights:
    if path.is_file():
        return read_native(path, config.weights) if is_native(path) else read_original(path, config.weights, config)
    if (path / BEST_FILE).is_file() and not config.ema_width:
        try:
            return read_native(path / BEST_FILE, config.weights)
        except DamagedFile as error:  # The newest checkpoint may copy, so it is no stand-in.
            raise DamagedFile(f"{error} Name one of the files in {path / 'checkpoints'} instead.") from None
    if checkpoints := run_checkpoints(path):
        if checkpoints[-1].suffix == ".pt":
            return _read(checkpoints[-1], config)
        return newest_whole(checkpoints, lambda file: read_native(file, config.weights))
    if (path / EXPORT_FILE).is_file():
        return _read(path / EXPORT_FILE, config)
    if inner := transformer_folder(path):
        return read_diffusers(inner)
    raise UserError(f"{path} holds no checkpoint, no {EXPORT_FILE} and no diffusers model.")


def _check_settings(config: LoadConfig, loaded: LoadedWeights) -> None:
    """Refuses settings that contradict the file, or that it leaves without effect."""
    card, model = loaded.card, loaded.card.model
    facts = {
        "family": model.family,
        "model": model.name,
        "num_heads": model.num_heads,
        "num_classes": model.num_classes,
        **card.flow.meaning(),
    }
    if not config.can_resize:
        facts["image_size"] = card.image_size
    if config.attention not in (None, model.attention):
        config.refuse_overruled(["attention"], f"on {loaded.path}, which has {model.attention} attention")
    if not has_flow(model.family):
        config.refuse_idle(sorted(FlowConfig.model_fields.keys() - facts.keys()), "on a DiT model")
    told = config.with_layer(Origin.SOURCE, facts)
    for name, fact in facts.items():
        if getattr(told, name) not in (None, fact):
            raise UserError(f"{loaded.path} has {name} {fact}, not {getattr(told, name)}. Drop {flag(name)}.")


def sampled_as_told(loaded: LoadedWeights, config: LoadConfig) -> LoadedWeights:
    """The weights with any time shift or margin that the user gave, for sampling alone. They hold at every size."""
    card = loaded.card
    if not has_flow(card.model.family):
        return loaded
    told = config.with_layer(Origin.SOURCE, card.sampling_flow.model_dump(include=set(FLOW_SAMPLING)))
    sampling = {name: value for name, value in card.sampling.items() if name not in FLOW_SAMPLING}
    for name in FLOW_SAMPLING:
        if getattr(told, name) not in (None, getattr(card.flow, name)):
            sampling[name] = getattr(told, name)
    return loaded.with_card(sampling=sampling)


@usual_torch_state()
def load_weights(source: str | os.PathLike[str], config: LoadConfig) -> LoadedWeights:
    """Reads a file, folder or hub id, checks `config` against it, and applies the settings that change a model."""
    config.load_plugins()
    path = user_path(source)
    loaded = _read(path if path.exists() else fetch_weights(str(source)), config)
    if not loaded.card.base_model and (base := provenance(str(source), loaded.path)):
        loaded = loaded.with_card(**{"base_license": loaded.card.license} | base)
    if config.image_size and "image_size" in loaded.guessed:
        size = size_in_shape_of(config.image_size, loaded.card.model.input_size)
        loaded = replace(loaded.with_card(image_size=size), guessed=loaded.guessed - {"image_size"})
    is_ours = is_native(loaded.path)
    if is_ours or (loaded.path.suffix == ".safetensors" and transformer_folder(path)):
        config.refuse_idle(_ONLY_FOR_OTHER_TOOLS, f"on {loaded.path}, which describes itself")
    _check_settings(config, loaded)

    card = loaded.card
    if config.latent_stats:
        scaling = read_scaling(config.latent_stats, card.model.in_channels)
        loaded = loaded.with_card(scaling=scaling.times(card.latent_multiplier), needs_latent_stats=False)
    if config.ema_width:
        if config.weights == "raw" or not is_ours:
            raise UserError("--ema-width needs a run with --posthoc-ema, and cannot go with --weights raw.")
        loaded = loaded.with_card(ema_width=config.ema_width, ema_initial_share=0.0)
        loaded = replace(loaded, tensors=averaged_at(loaded.path, config.ema_width), kind="ema")
    if config.image_size and config.image_size != card.image_size:
        loaded = at_image_size(loaded, config.image_size)
    return sampled_as_told(loaded, config)


def load_model(
    path: str | os.PathLike[str],
    weights: WeightsKind | None = None,
    family: Family | None = None,
    num_heads: int | None = None,
    **told: Any,
) -> Backbone:
    """A trained model, in eval mode and on the CPU.

    Args:
        path: A run folder, checkpoint, export, released name, hub id, state_dict, original file or diffusers folder.
        weights: `ema` for the averaged weights, or `raw` for those of the last step. By default the average, unless
            it is still partly the initial weights.
        family: DiT or SiT, for a file that cannot tell.
        num_heads: For a file of an unusual width that cannot tell.
        **told: What else such a file cannot tell, such as `attention` and `attention_options`.
    """
    config = LoadConfig.parse({"weights": weights, "family": family, "num_heads": num_heads, **told})
    return load_weights(path, config).build()
