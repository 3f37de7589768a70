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
    pipeline = Pipeline(loaded, PipelineConfig(vae=config.vae)).to("cpu")
    if config.layout == "original":
        pipeline.model.card = pipeline.exported_card()
        path = export_original(config.out, pipeline.model.card, pipeline.model)
    elif config.layout == "diffusers":
        path = export_diffusers(config.out, pipeline.exported_card(), pipeline.model, pipeline.autoencoder)
    else:
        path = export_weights(config.out, pipeline.exported_weights())
    return f"Wrote {path}: {loaded.card.model.description}, {loaded.kind} weights"
