"""`vca-gen export` and `vca-gen convert`: any weights that we can read, in our layout or another."""

from typing import Literal

from vca_gen.runtime.settings import UserPath
from vca_gen.sampling.pipeline import Pipeline, PipelineConfig
from vca_gen.weights.export import export_weights
from vca_gen.weights.loading import LoadConfig, load_weights
from vca_gen.weights.other_layouts import export_diffusers, export_original


class ExportConfig(LoadConfig):
    """The settings of `vca-gen export` and `vca-gen convert`."""

    ckpt: str
    """A run folder, checkpoint, original .pt file or diffusers folder."""
    out: UserPath
    """A folder, or a file that ends in .safetensors."""
    layout: Literal["ours", "original", "diffusers"] = "ours"
    """original is a .pt for the DiT and SiT scripts, and diffusers a DiTPipeline. Both need softmax attention."""
    vae: str | None = None
    """Record this VAE in place of the model's own."""


def export(config: ExportConfig) -> str:
    loaded = load_weights(config.ckpt, config)
    card = Pipeline(loaded, PipelineConfig(vae=config.vae)).exported_card() if config.vae else loaded.card
    if config.layout == "original":
        path = export_original(config.out, card, loaded.build())
    elif config.layout == "diffusers":
        pipeline = Pipeline(loaded, PipelineConfig(vae=config.vae)).to("cpu")
        path = export_diffusers(config.out, card, pipeline.model, pipeline.autoencoder)
    else:
        path = export_weights(config.out, card, loaded.build().state_dict(), loaded.kind)
    return f"Wrote {path}: {card.model.description}, {loaded.kind} weights"
