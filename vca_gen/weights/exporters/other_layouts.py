"""Exports for other tools: the original DiT's file, and a diffusers pipeline."""

import logging
from pathlib import Path
from typing import Any

import torch

from vca_gen.attention.mixer import BLOCK_NORM_EPS
from vca_gen.data.labels.classes import caption
from vca_gen.diffusion.ddpm import TRAINING_STEPS
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.models.config import TRANSFORMER, BlockOptions
from vca_gen.models.network import take_description
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.storage.files import atomic_write
from vca_gen.weights.card import ModelCard
from vca_gen.weights.exporters.export import require_empty, shareable_bytes
from vca_gen.weights.importers.from_diffusers import in_diffusers_names
from vca_gen.weights.importers.original import LABEL_TABLE

log = logging.getLogger(__name__)
# diffusers' pipeline takes this label for no class, whatever the model's count.
_NULL_LABEL = 1000
_MOST_DEVIATION = 0.05


def _check_holds(layout: str, card: ModelCard, own_reasons: dict[str, bool]) -> None:
    """Raises if the model has anything that the layout has no place for. Each reason maps to whether it applies."""
    model = card.model
    reasons = {
        f"{model.attention} attention": model.attention != "softmax",
        f"the backbone {model.backbone}": model.backbone != TRANSFORMER,
        "a flow map's second time": model.flow_map,
        "stretched positions": bool(model.stretched_from),
        "conditions": bool(model.conditions),
        "class tokens": bool(model.class_tokens),
        "a stem": bool(model.stem),
        "a bottleneck": bool(model.bottleneck),
        "a noise scale": card.flow.noise_scale != 1,
        "an early head": bool(model.early_head),
        "the depthwise term": bool(model.attention_options.get("softmax", {}).get("local")),
        "the block's options": bool(model.off_default(BlockOptions)),
        "an input that is not square": model.input_size[0] != model.input_size[1],
    } | own_reasons
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise UserError(f"The {layout} layout cannot hold a model with {' or '.join(found)}.")


def export_original(out: Path, card: ModelCard, model: Backbone) -> None:
    """Writes a bare state_dict, which is what the original samplers take as --ckpt."""
    reasons = {
        "diffusers' time features": card.model.time_frequency_shift != 0 or card.model.mlp_norm_eps != BLOCK_NORM_EPS,
        "data prediction": card.flow.prediction == "data",
    }
    _check_holds("original", card, reasons)
    require_empty(out, folder=False)
    if out.suffix != ".pt":
        raise UserError(f"The original layout is one file whose name ends in .pt, which {out} does not.")
    changed = card.flow.off_default(FlowConfig)
    if card.scaling:
        changed.append("scaling of the latents")
    if card.sampling:
        changed.append("way of sampling")
    if changed:
        log.warning(
            "The original scripts do not read the model's %s from the file. Give it to them.", ", ".join(changed)
        )
    with atomic_write(out) as scratch:
        state = model.state_dict()
        # The original scripts refuse a name that they do not know, and the metadata has it all.
        take_description(state)
        torch.save(state, scratch)


@torch.no_grad()
def _diffusers_transformer(model: Backbone) -> Any:
    from diffusers import DiTTransformer2DModel
    from diffusers.models.embeddings import get_timestep_embedding

    config, ours = model.config, model.tensors()
    table = ours[LABEL_TABLE]
    ours[LABEL_TABLE] = table[torch.arange(_NULL_LABEL + 1).clamp(max=len(table) - 1)]
    if config.time_frequency_shift == 0:
        # diffusers' time features have slightly other frequencies, so the layer on them is fitted anew over all steps.
        theirs, own = (
            get_timestep_embedding(torch.arange(TRAINING_STEPS), 256, True, shift).double() for shift in (1, 0)
        )
        mix = torch.linalg.lstsq(theirs, own, rcond=1e-4, driver="gelsd").solution
        ours["t_embedder.mlp.0.weight"] = (ours["t_embedder.mlp.0.weight"].double() @ mix.T).float()
    transformer = DiTTransformer2DModel(
        num_attention_heads=config.num_heads, attention_head_dim=config.width // config.num_heads,
        in_channels=config.in_channels, out_channels=config.head_channels, num_layers=config.depth,
        sample_size=config.input_size[0], patch_size=config.patch_size, norm_eps=config.mlp_norm_eps,
    )  # fmt: skip
    transformer.load_state_dict(in_diffusers_names(ours, config.depth))
    x = torch.randn(8, config.in_channels, *config.input_size, generator=generator_for("export"))
    inputs = x, torch.linspace(0, TRAINING_STEPS - 1, 8).long(), torch.arange(8) % config.num_classes
    expected = model(*inputs)
    deviation = float((transformer.eval()(*inputs).sample - expected).norm() / expected.norm().clamp(min=1e-12))
    if deviation > _MOST_DEVIATION:
        raise UserError(f"In diffusers, whose time features differ, this model's output would be {deviation:.0%} off.")
    log.info("In diffusers, whose time features differ, the output on random inputs is %.2f%% off.", 100 * deviation)
    return transformer


def export_diffusers(folder: Path, card: ModelCard, model: Backbone, autoencoder: Autoencoder) -> None:
    from diffusers import DDIMScheduler, DiTPipeline

    scalar_vae = (
        isinstance(autoencoder, VAE)
        and not autoencoder.is_approximate
        and autoencoder.scaling is None
        and not any(autoencoder.shift)
    )
    reasons = {
        "a flow objective": card.model.family != "DiT",
        "no training without a class, which its pipeline guides by": not card.has_null_class,
        f"more than {_NULL_LABEL} classes": card.model.num_classes > _NULL_LABEL,
        "pixels, or latents that are shifted or scaled by channel": not scalar_vae,
    }
    _check_holds("diffusers", card, reasons)
    assert isinstance(autoencoder, VAE)
    names = {index: caption(name) for index, name in enumerate(card.without_paths().class_names)}
    pipeline = DiTPipeline(_diffusers_transformer(model), autoencoder.network, DDIMScheduler(clip_sample=False), names)
    pipeline.register_to_config(id2label=names)  # The pipeline uses the names it is given, but does not save them.
    for parameter in autoencoder.network.parameters():
        parameter.data = parameter.data.contiguous()  # safetensors takes no channels-last tensor.
    pipeline.save_pretrained(folder)
    for config in folder.rglob("config.json"):
        config.write_bytes(shareable_bytes(config))
