"""Imports the files of the original DiT and SiT scripts, and of their forks: a bare state_dict or a training file."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt
from torch import Tensor

from vca_gen.attention.registry import MixerPattern
from vca_gen.data.labels.classes import default_class_names
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_map import BARE_FLOW_MAP
from vca_gen.models.autoencoders.names import usual_vae
from vca_gen.models.config import (
    MODEL_NAMES,
    TRANSFORMER,
    USUAL_HEADS,
    Family,
    ModelConfig,
    ModelName,
    model_changes,
    shape_of,
)
from vca_gen.models.layers import position_table
from vca_gen.models.network import CARD_KEY, CONFIG_KEY, take_description
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import UserPath, as_items
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.runtime.settings.limits import ClassCount
from vca_gen.runtime.settings.resolver import merge_attention_options
from vca_gen.runtime.storage.tensor_files import read_foreign_file
from vca_gen.weights.card import FLOW_SAMPLING, GUESSABLE, LoadedWeights, ModelCard, WeightsKind, size_in_shape_of
from vca_gen.weights.importers import fork_settings, forks
from vca_gen.weights.importers.jit import from_jit, is_jit
from vca_gen.weights.importers.state_dicts import (
    PATCH_LAYER,
    find_state_dict,
    flat_flags,
    initial_share,
    recorded_notes,
    recorded_step,
)
from vca_gen.weights.migrations import card_of_a_state_dict
from vca_gen.weights.released import RELEASED

log = logging.getLogger(__name__)
LABEL_TABLE = "y_embedder.embedding_table.weight"
_HEAD = "final_layer.linear.weight"


class ImportConfig(FlowConfig):
    """What a user may say of a file that does not describe itself."""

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
    values = {"model": model, **assumed, **known}
    values["image_size"] = size_in_shape_of(values["image_size"], model.input_size)
    if model.flow_map:
        values |= BARE_FLOW_MAP
    return ModelCard.parse(values)


def _training_flags(
    content: Mapping[str, Any], tensors: Mapping[str, Tensor], path: Path, source_config: Path | None
) -> dict[str, Any]:
    """The flags that the model was trained under: those of --source-config, of the file, or of REPA's args.json."""
    if source_config:
        return flat_flags(fork_settings.read_settings_file(source_config))
    flags = flat_flags(*map(content.get, ("hyper_parameters", "config", "args")))
    beside = path.resolve().parent.parent / "args.json"
    if not flags and forks.is_repa(tensors, flags) and beside.is_file():
        return flat_flags(fork_settings.read_settings_file(beside))
    return flags


def _family(path: Path, flags: Mapping[str, Any], config: ImportConfig) -> str:
    """DiT or SiT, from the first of the file's flags, the user's settings and the file's name that tells."""
    recorded = str(flags.get("model"))[:3]
    if recorded in ("DiT", "SiT"):
        return recorded
    if config.family:
        return config.family
    if config.model:
        return shape_of(config.model)["family"]
    if config.off_default(FlowConfig) or "path_type" in flags:
        return "SiT"
    if path.name.startswith(("DiT-", "SiT-")):
        return path.name[:3]
    raise UserError(f"{path} does not say whether it is a DiT or a SiT, whose tensors are alike. Pass --family.")


def _attention(
    tensors: Mapping[str, Tensor], path: Path, config: ImportConfig, from_training: bool
) -> tuple[str, dict[str, Any]]:
    """The mixer, and the options that its tensors reveal.

    Several other mixers have the same tensors as softmax attention, so the user's --attention wins, and without it
    that answer is certain only for a file from the original training scripts (`from_training`).
    """
    if config.attention and config.attention != "vca":
        return config.attention, {}
    local = "blocks.0.attn.local.weight" in tensors
    embedding = tensors.get("blocks.0.attn.embedding")
    if embedding is not None and embedding.ndim == 3:
        log.warning(
            "%s holds VCA but not its options. Pass --attention-options for any that were not the default.", path
        )
        return "vca", {"pool": math.isqrt(embedding.shape[1]), "local": local}
    if not from_training:
        log.warning(
            "%s does not say what it is. Taking it for softmax attention: if it is not, pass --attention.", path
        )
    return "softmax", {"local": local}


def _num_heads(width: int, name: str, path: Path) -> int:
    """The head count of the model of that name, or else of the usual model of that width."""
    if name in MODEL_NAMES and shape_of(name)["width"] == width:
        return shape_of(name)["num_heads"]
    if width not in USUAL_HEADS:
        raise UserError(f"{path} has the unusual width {width}, so its head count is unknown. Pass --num-heads.")
    return USUAL_HEADS[width]


def _inferred_config(
    tensors: dict[str, Tensor], path: Path, known: Mapping[str, Any], block: Mapping[str, Any], config: ImportConfig
) -> dict[str, Any]:
    """The fields of `ModelConfig` but for the family, from the tensors' names and shapes and from the `known` flags."""
    needed = {PATCH_LAYER: 4, LABEL_TABLE: 2, _HEAD: 2}
    if "pos_embed" in tensors:  # It is a constant, which some forks do not save.
        needed["pos_embed"] = 3
    for name, axes in needed.items():
        if name not in tensors or tensors[name].ndim != axes:
            raise UserError(f"{path} is not a whole DiT or SiT: it has no tensor '{name}' of the usual shape.")
    rows, width = tensors[LABEL_TABLE].shape
    _, channels, patch, _ = tensors[PATCH_LAYER].shape
    heads = config.num_heads or known.get("num_heads") or _num_heads(width, str(known.get("model")), path)
    if "pos_embed" in tensors:
        side = math.isqrt(tensors["pos_embed"].shape[1]) * patch
    elif isinstance(known.get("image_size"), int) and channels in (1, 3, 4):
        side = known["image_size"] // usual_vae(channels)[1]
    else:
        raise UserError(f"{path} has no tensor 'pos_embed', so its resolution is unknown. Pass --image-size.")
    classes = known.get("num_classes")
    if classes not in (rows, rows - 1):
        # The last row is for no class, but for ImageNet's or an unconditional model trained without label dropout.
        classes = rows if rows in (1000, 1) else rows - 1
    is_original = "model" in known or "path_type" in known or path.stem in RELEASED
    attention, options = _attention(tensors, path, config, from_training=is_original)
    return {
        "depth": forks.block_count(tensors),
        "width": width,
        "num_heads": heads,
        "patch_size": patch,
        "input_size": side,
        "in_channels": channels,
        "num_classes": classes,
        "null_class": classes != rows,
        "learn_sigma": len(tensors[_HEAD]) > patch**2 * channels,
        "attention": attention,
        "attention_options": merge_attention_options(options, config.attention_options),
        **block,
        **model_changes(known.get("model_options", {})),
    }


def _has_normalised_latents(flags: Mapping[str, Any], lightning: bool) -> bool:
    if lightning:
        return bool(flags.get("latent_norm", "latent_multiplier" not in flags))
    return bool(flags.get("vae_ckpt"))  # REPA-E's tuned VAE.


def read_original(path: Path, kind: WeightsKind | None, config: ImportConfig) -> LoadedWeights:
    """Loads a file of the original scripts or a fork. What the file records wins over `config`."""
    content = read_foreign_file(path)
    if not isinstance(content, Mapping):
        content = {}
    if is_jit(content):
        content = from_jit(content)
    tensors, kind = find_state_dict(content, kind, path)
    described = take_description(tensors)
    flags = _training_flags(content, tensors, path, config.source_config)
    if forks.is_repa(tensors, flags):
        tensors, flags = forks.from_repa(tensors), forks.repa_flags(flags)
    lightning = forks.is_lightning(tensors, flags)
    if lightning:
        fork_settings.refuse_unknown(flags, path, config.ignore_settings)
    forks.add_zero_shifts(tensors)
    batch_norm = forks.take_batch_norm(tensors, path)
    is_normalised = _has_normalised_latents(flags, lightning)
    if lightning and config.latent_stats and not is_normalised:
        raise UserError(f"{path} has latent_norm off, so its latents were not normalised. Drop --latent-stats.")

    known = config.model_dump(include={"model", "num_classes", "image_size", "model_options"}, exclude_none=True)
    known |= flags
    block = forks.block_options(tensors)
    shape = (
        described.pop("model", None)
        or recorded_notes(content, CONFIG_KEY)
        or _inferred_config(tensors, path, known, block, config)
    )
    if flags.get("use_rope"):  # The rotary tables are constants, so a file may lack them.
        shape["rope"] = True
    if "family" not in shape:
        shape["family"] = "SiT" if lightning else _family(path, flags, config)
    facts: dict[str, Any] = {
        "step": recorded_step(content, path),
        "ema_initial_share": initial_share(content, path),
        "needs_latent_stats": is_normalised and not batch_norm,
    }
    if "image_size" in known:
        facts["image_size"] = known["image_size"]
    try:
        model, sampling = ModelConfig.parse(shape), fork_settings.sampling_of(flags)
        own_flow = {name: value for name, value in flags.items() if name in FlowConfig.model_fields}
        latents = fork_settings.latents_of(flags, model.in_channels, batch_norm)
        card = foreign_card(model, flow=FlowConfig.parse(own_flow), sampling=sampling, **facts, **latents)
        if described:
            card, facts = ModelCard.parse(card.model_dump() | described), facts | described
            own_flow = card.flow.model_dump()
        if own_card := recorded_notes(content, CARD_KEY):
            card, facts = ModelCard.parse(card_of_a_state_dict(own_card) | {"model": model}), own_card
            own_flow = card.flow.model_dump()
    except UserError as error:
        raise UserError(f"{path} describes no model that can be opened: {error}") from None
    fork_settings.check_block(flags, model, path)
    if model.backbone == TRANSFORMER:
        tensors.setdefault("pos_embed", position_table(model.grid, model.width))
    loaded = LoadedWeights(card, tensors, path, kind, GUESSABLE.difference(facts))
    loaded.check_fit()
    told = {name: value for name, value in config.part(FlowConfig).items() if name not in FLOW_SAMPLING}
    return loaded.with_card(flow=FlowConfig.parse(told | own_flow))
