"""Imports diffusers' DiT: a DiTTransformer2DModel folder, or a DiTPipeline folder around one."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vca_gen.data.labels.classes import caption
from vca_gen.models.config import ModelConfig
from vca_gen.models.layers import position_table
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import read_json_object, require_known_version
from vca_gen.runtime.storage.tensor_files import read_foreign_file
from vca_gen.weights.card import GUESSABLE, LoadedWeights, ModelCard
from vca_gen.weights.importers.original import LABEL_TABLE, foreign_card
from vca_gen.weights.native import CARD_FILE, FORMAT_VERSION

_OUTER = {
    "x_embedder.proj": "pos_embed.proj",
    "final_layer.adaLN_modulation.1": "proj_out_1",
    "final_layer.linear": "proj_out_2",
}
_IN_BLOCK = {
    "adaLN_modulation.1": ["norm1.linear"],
    "attn.qkv": ["attn1.to_q", "attn1.to_k", "attn1.to_v"],
    "attn.proj": ["attn1.to_out.0"],
    "mlp.fc1": ["ff.net.0.proj"],
    "mlp.fc2": ["ff.net.2"],
}
# diffusers keeps a copy of these in every block.
_COPIED = {
    "t_embedder.mlp.0.weight": "timestep_embedder.linear_1.weight",
    "t_embedder.mlp.0.bias": "timestep_embedder.linear_1.bias",
    "t_embedder.mlp.2.weight": "timestep_embedder.linear_2.weight",
    "t_embedder.mlp.2.bias": "timestep_embedder.linear_2.bias",
    "y_embedder.embedding_table.weight": "class_embedder.embedding_table.weight",
}
_REQUIRED = {
    "norm_type": "ada_norm_zero",
    "activation_fn": "gelu-approximate",
    "attention_bias": True,
    "norm_elementwise_affine": False,
}


def transformer_folder(folder: Path) -> Path | None:
    return next((at for at in (folder / "transformer", folder) if (at / "config.json").is_file()), None)


def _names(depth: int) -> Iterator[tuple[str, list[str]]]:
    """Each of our tensors' names, with those of the diffusers tensors that make it when joined along the first axis."""
    for part in ("weight", "bias"):
        for ours, theirs in _OUTER.items():
            yield f"{ours}.{part}", [f"{theirs}.{part}"]
        for index in range(depth):
            for ours, layers in _IN_BLOCK.items():
                yield f"blocks.{index}.{ours}.{part}", [f"transformer_blocks.{index}.{at}.{part}" for at in layers]


def _copies(source: str, depth: int) -> list[str]:
    return [f"transformer_blocks.{index}.norm1.emb.{source}" for index in range(depth)]


def in_diffusers_names(ours: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    """Our state_dict as that of a DiTTransformer2DModel."""
    theirs: dict[str, Tensor] = {}
    for name, targets in _names(depth):
        theirs.update(zip(targets, ours[name].chunk(len(targets)), strict=True))
    for name, target in _COPIED.items():
        theirs |= dict.fromkeys(_copies(target, depth), ours[name])
    return theirs


def _in_our_names(theirs: dict[str, Tensor], config: ModelConfig, folder: Path) -> dict[str, Tensor]:
    ours = {name: torch.cat([theirs[each] for each in sources]) for name, sources in _names(config.depth)}
    ours["pos_embed"] = position_table(config.grid, config.width)
    for name, source in _COPIED.items():
        ours[name], *copies = (theirs[each] for each in _copies(source, config.depth))
        if not all(torch.equal(ours[name], copy) for copy in copies):
            raise UserError(
                f"The blocks in {folder} hold different copies of {source}, as training in diffusers leaves them. "
                "DiT has one time and label embedding for all blocks, so this model cannot be imported."
            )
    return ours


def _pipeline_facts(folder: Path, model: ModelConfig) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if (folder / "vae" / "config.json").is_file():
        stride = 2 ** (len(read_json_object(folder / "vae" / "config.json")["block_out_channels"]) - 1)
        facts |= {"vae": str((folder / "vae").resolve()), "image_size": model.input_size[0] * stride}
    return facts


def _classes(folder: Path, table: Tensor) -> tuple[int, list[str] | None]:
    """The number of classes, and any names that a pipeline has for them, unless they are ImageNet's. diffusers wants
    1,000 rows in the label table, so a model of fewer classes has the rest filled with the row for no class."""
    own_rows = (table != table[-1]).any(1).nonzero()
    count, index = int(own_rows.max()) + 1 if len(own_rows) else 0, folder / "model_index.json"
    names = read_json_object(index).get("id2label") if index.is_file() else None
    if not isinstance(names, dict) or not names or (len(names) == 1000 and str(names.get("0")).startswith("tench")):
        return count or len(table) - 1, None
    count = max(count, min(len(names), len(table) - 1))
    return count, [names.get(str(label), str(label)) for label in range(count)]


def _with_its_own_card(loaded: LoadedWeights, folder: Path) -> LoadedWeights:
    """The weights with what our export wrote beside them, if that still describes them."""
    if not (folder / CARD_FILE).is_file():
        return loaded
    stored = read_json_object(folder / CARD_FILE)
    require_known_version(stored["format_version"], FORMAT_VERSION, folder / CARD_FILE)
    own, model = ModelCard.parse(stored["card"]), loaded.card.model
    if list(map(caption, own.class_names)) != list(map(caption, loaded.card.class_names)):
        return loaded
    card = own.replace(model=model.replace(buckets=own.model.buckets), vae=loaded.card.vae)
    return replace(loaded, card=card, recorded_origin=stored["origin"])


def read_diffusers(inner: Path) -> LoadedWeights:
    """`inner` is the transformer's own folder, which may be a part of a pipeline's."""
    above = inner.resolve().parent
    folder = above if inner.resolve().name == "transformer" else inner
    theirs = read_json_object(inner / "config.json")
    if theirs.get("_class_name") not in ("DiTTransformer2DModel", "Transformer2DModel"):
        raise UserError(f"{inner} holds a {theirs.get('_class_name', 'model of another kind')}, not a DiT.")
    for name, value in _REQUIRED.items():
        if theirs.get(name, value) != value:
            raise UserError(f"{inner} has {name} {theirs[name]!r}. Only DiT's own, {value!r}, can be imported.")
    files = sorted(inner.glob("diffusion_pytorch_model*.safetensors"))
    files = files or sorted(inner.glob("diffusion_pytorch_model*.bin"))
    files = [file for file in files if len(file.suffixes) == 1] or files  # full precision before a .fp16 variant
    if not files:
        raise UserError(f"{inner} has no diffusion_pytorch_model.safetensors.")
    tensors = {name: tensor for file in files for name, tensor in read_foreign_file(file).items()}
    try:
        model = ModelConfig.parse(
            dict(
                family="DiT",
                depth=theirs["num_layers"],
                width=theirs["num_attention_heads"] * theirs["attention_head_dim"],
                num_heads=theirs["num_attention_heads"],
                patch_size=theirs["patch_size"],
                input_size=theirs["sample_size"],
                in_channels=theirs["in_channels"],
                num_classes=theirs["num_embeds_ada_norm"],
                attention="softmax",
                learn_sigma=(theirs.get("out_channels") or 0) > theirs["in_channels"],
                time_frequency_shift=1,
                mlp_norm_eps=theirs.get("norm_eps", 1e-5),
            )
        )
        renamed = _in_our_names(tensors, model, inner)
    except KeyError as error:
        raise UserError(f"{inner} is not a whole DiT: it lacks {error}.") from None
    facts, table = _pipeline_facts(folder, model), renamed[LABEL_TABLE]
    count, names = _classes(folder, table)
    model, renamed[LABEL_TABLE] = model.replace(num_classes=count), torch.cat([table[:count], table[-1:]])
    if names:
        facts["class_names"] = names
    loaded = LoadedWeights(foreign_card(model, **facts), renamed, files[0], "ema", GUESSABLE.difference(facts))
    return _with_its_own_card(loaded, folder)
