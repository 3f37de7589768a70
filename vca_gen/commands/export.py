"""`vca-gen export` and `vca-gen convert`: any weights that we can read, in our layout or another."""

import tempfile
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from vca_gen.diffusion.guidance import GuidanceConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import plugin_names
from vca_gen.runtime.settings.base import UserPath
from vca_gen.runtime.settings.limits import MOST_STRENGTH
from vca_gen.runtime.storage.files import folder_written_whole
from vca_gen.sampling.pipeline import Pipeline, PipelineConfig
from vca_gen.sampling.request import resolve_sampling
from vca_gen.weights.card import FLOW_SAMPLING, LoadedWeights
from vca_gen.weights.exporters.export import require_empty
from vca_gen.weights.exporters.hub import upload
from vca_gen.weights.exporters.onnx_layout import export_onnx
from vca_gen.weights.exporters.other_layouts import export_diffusers, export_original
from vca_gen.weights.exporters.readme import write_readme_for
from vca_gen.weights.loading import LoadConfig, load_weights
from vca_gen.weights.native import EXPORT_FILE, write_card_file


class ExportConfig(SamplerConfig, LoadConfig):
    """The settings of `vca-gen export` and `vca-gen convert`. The sampling flags become the file's defaults."""

    ckpt: str
    """A run folder, checkpoint, original .pt file or diffusers folder."""
    out: UserPath | None = None
    """A folder, or a file that ends in .safetensors. With --push-to-hub it may be left out."""
    layout: Literal["ours", "original", "diffusers", "onnx"] = "ours"
    """original is a .pt for the DiT and SiT scripts, and diffusers a DiTPipeline. Both need softmax attention. onnx is
    a folder for ONNX Runtime."""
    vae: str | None = None
    """Record this VAE in place of the model's own."""
    condition_options: dict[str, Any] = {}
    """Record these options of a plugin's condition in place of the model's own, such as an encoder's public name."""
    cfg_scale: float | None = Field(None, gt=0, le=MOST_STRENGTH)
    """The guidance that the file is to draw with."""
    license: str | None = None
    """The licence to state, as the hub names it, such as mit or cc-by-4.0."""
    push_to_hub: str | None = None
    """Upload the folder to this repository, as OWNER/NAME."""
    private: bool = True
    """With --push-to-hub: only you may see it."""


def _with_defaults(loaded: LoadedWeights, config: ExportConfig) -> LoadedWeights:
    """The weights with the licence and the sampling flags in their card, checked as sampling would check them."""
    card = loaded.card
    typed = {
        name: value
        for name, value in config.to_store(["cfg_scale", *SamplerConfig.model_fields]).items()
        if value is not None
    }
    if config.layout == "diffusers":
        config.refuse_overruled([*typed, *FLOW_SAMPLING], "under --layout diffusers, which has no place for it")
    if typed:
        scale = card.default_guidance() if config.cfg_scale is None else config.cfg_scale
        resolved = resolve_sampling(config, card, [scale])
        if typed.keys() - {"cfg_scale", *GuidanceConfig.model_fields}:
            typed |= {"sampler": resolved.sampler, "num_sampling_steps": resolved.num_sampling_steps}
        of_others = {
            part: plugin for part, plugin in card.plugins.items() if not part.startswith(("sampler ", "guidance "))
        }
        card = card.replace(plugins=of_others | plugin_names(resolved.parts()))
    if config.license and "-nc" not in config.license.lower() and "-nc" in (card.base_license or ""):
        base = card.base_model or "another model"
        raise UserError(f"These weights began as {base}, so their --license must keep its {card.base_license}.")
    return loaded.with_card(
        sampling=card.sampling | typed, plugins=card.plugins, license=config.license or card.license
    )


def _with_condition_options(loaded: LoadedWeights, options: dict[str, Any]) -> LoadedWeights:
    model = loaded.card.model
    if unknown := options.keys() - {name for form in model.conditions.values() for name in form.options}:
        raise UserError(f"No condition of this model has the option '{min(unknown)}'.")
    conditions = {
        name: form.replace(options={key: options.get(key, value) for key, value in form.options.items()})
        for name, form in model.conditions.items()
    }
    return loaded.with_card(model=model.replace(conditions=conditions)) if options else loaded


def _write(out: Path, pipeline: Pipeline, layout: str) -> Path:
    """Returns the file or folder that holds the weights."""
    if layout == "ours":
        pipeline.save_pretrained(out)
        return out if out.suffix == ".safetensors" else out / EXPORT_FILE
    model, weights = pipeline.to("cpu").model, pipeline.exported_weights()
    if layout == "original":
        model.card = weights.card
        export_original(out, model.card, model)
    else:
        writer = export_diffusers if layout == "diffusers" else export_onnx
        require_empty(out, folder=True)
        with folder_written_whole(out) as scratch:
            writer(scratch, weights.card, model, pipeline.autoencoder)
            card = weights.card.replace(vae_decoder=pipeline.autoencoder.decoder_fingerprint())
            write_card_file(scratch, card, pipeline.origin)
            write_readme_for(layout, scratch, weights)
    return out


def export(config: ExportConfig) -> str:
    if not config.push_to_hub:
        config.refuse_idle(["private"], "without --push-to-hub")
        if config.out is None:
            raise UserError("--out is required.")
    elif config.layout == "original" or (config.out and config.out.suffix == ".safetensors"):
        raise UserError("--push-to-hub uploads a folder, and this export would be one file.")
    loaded = _with_defaults(load_weights(config.ckpt, config), config)
    loaded = _with_condition_options(loaded, config.condition_options)
    pipeline = Pipeline(loaded, PipelineConfig(vae=config.vae, vae_precision="fp32"))
    done = []
    with tempfile.TemporaryDirectory() as scratch:
        out = config.out or Path(scratch, "export")
        path = _write(out, pipeline, config.layout)
        if config.out:
            done.append(f"Wrote {path}")
        if config.push_to_hub:
            done.append(f"Uploaded {upload(out, config.push_to_hub, config.private, pipeline.origin)}")
    return f"{'. '.join(done)}: {loaded.card.model.description}, {loaded.kind} weights"
