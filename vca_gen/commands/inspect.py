"""`vca-gen inspect`: a model's costs, and its contrast maps."""

from pathlib import Path
from typing import Annotated

import torch
from pydantic import BeforeValidator, Field

from vca_gen.commands.contrast_maps import contrast_layers, draw_contrast_maps
from vca_gen.commands.named_model import NamedModelConfig
from vca_gen.data.images import open_image, to_array
from vca_gen.data.labels.classes import ClassIndex, class_index
from vca_gen.diffusion.guidance import Share
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.building import empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import claim_picture, picture_format
from vca_gen.runtime.settings.base import UserPath, as_items
from vca_gen.runtime.storage.outputs import Outputs
from vca_gen.runtime.tables import markdown_table
from vca_gen.sampling.pipeline import Pipeline, PipelineConfig
from vca_gen.weights.loading import load_weights


class InspectConfig(SamplerConfig, NamedModelConfig, PipelineConfig):
    """The settings of `vca-gen inspect`."""

    ckpt: str | None = None
    """A trained model. Without it, --model is counted."""
    maps: bool | None = None
    """Draw the contrast maps. Any of the flags that follow implies it."""
    image: UserPath | None = None
    """Draw them over this image. By default one is generated."""
    class_labels: str | None = None
    """The class, by name or index. By default the first, or for --image no class."""
    blocks: Annotated[list[int], BeforeValidator(as_items)] | None = None
    """Counted from 0. By default the first, the middle and the last."""
    noise_levels: Annotated[list[Share], BeforeValidator(as_items), Field(min_length=1)] = [0.2, 0.6]
    """From 0, clean, to 1, pure noise."""
    out: UserPath = Path("maps.png")
    """The picture."""
    cfg_scale: float | None = None
    """The guidance of the generated image. By default the model's own, or else 4 if it can be guided."""
    seed: int = 0
    """The seed of the generated image and of the noise."""


def _costs(config: ModelConfig) -> str:
    model = empty_model(config)
    total, work = parameter_count(model), multiply_adds(config)
    mixers = sum(parameter_count(block.get_submodule("attn")) for block in getattr(model, "blocks", ()))
    rows = [
        ("backbone", config.backbone),
        ("attention", config.attention if mixers else "its own"),
        (
            "input",
            f"{config.in_channels} x {config.input_size[0]} x {config.input_size[1]}, {config.num_classes} classes",
        ),
        ("tokens", f"{config.grid[0]} x {config.grid[1]}"),
        ("parameters", f"{total:,} ({total / 1e6:.1f} M), with the frozen position table"),
        ("of them in mixers", f"{mixers:,}"),
        ("multiply-adds", f"{work:,} ({work / 1e9:.1f} G) for one image"),
    ]
    return markdown_table(["model", config.title], rows)


def _draw(pipeline: Pipeline, config: InspectConfig) -> None:
    channels = pipeline.autoencoder.image_channels
    card = pipeline.card
    layers = contrast_layers(pipeline.model, config.blocks)
    label: int = class_index(config.class_labels or ClassIndex(card.trained_classes()[0]), card.class_names)
    if config.image:
        image = torch.from_numpy(to_array(open_image(config.image), card.image_size, channels))
        if config.class_labels is None and card.model.null_class:
            label = card.model.num_classes
    else:
        request = pipeline.request([ClassIndex(label)], config, config.cfg_scale, config.seed, batch_size=1)
        image = pipeline.generator(request).images([0])[0]
    draw_contrast_maps(pipeline, image, label, layers, config.noise_levels, config.seed, config.out)


def run_inspect(config: InspectConfig) -> str | None:
    implied = not all(map(config.is_open, ("image", "class_labels", "blocks", "noise_levels", "out")))
    draws = implied if config.maps is None else config.maps
    if config.ckpt is None:
        if draws:
            raise UserError("Contrast maps need a trained model. Give --ckpt.")
        if config.model is None:
            raise UserError("Give --ckpt for a trained model, or a name such as --model DiT-S/2.")
        return _costs(config.named_model(config.model))
    loaded = load_weights(config.ckpt, config)
    print(_costs(loaded.card.model))
    if not draws:
        return None
    picture_format(config.out)
    with Outputs([config.image, config.ckpt]) as outputs:
        config = config.replace(
            out=claim_picture(outputs, config.out, "maps", loaded.origin, not config.is_open("out"))
        )
        _draw(Pipeline(loaded, config), config)
    return f"Wrote {config.out}"
