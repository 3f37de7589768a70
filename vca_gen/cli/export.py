"""vca-gen export"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.generation.pipeline import Pipeline, PipelineConfig
from vca_gen.runtime.settings import UserPath
from vca_gen.weights.export import export_weights
from vca_gen.weights.loading import LoadConfig, load_weights


class ExportConfig(LoadConfig):
    ckpt: str
    """A run folder, checkpoint, original .pt file or diffusers folder."""
    out: UserPath
    """A folder, or a file that ends in .safetensors."""
    vae: str | None = None
    """Record this VAE in place of the model's own."""


def run(summary: str, arguments: Sequence[str], verb: str = "export") -> None:
    config = ExportConfig.parse(read_settings(verb, summary, ExportConfig, arguments, positional="ckpt"))
    loaded = load_weights(config.ckpt, config)
    card = Pipeline(loaded, PipelineConfig(vae=config.vae)).exported_card() if config.vae else loaded.card
    path = export_weights(config.out, card, loaded.build().state_dict(), loaded.kind)
    print(f"Wrote {path}: {card.model.name} with {card.model.attention} attention, {loaded.kind} weights")
