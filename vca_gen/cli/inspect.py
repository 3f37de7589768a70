"""vca-gen inspect"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field

from vca_gen.cli.parsing import read_settings
from vca_gen.data.images import open_image, to_array
from vca_gen.data.labels.classes import class_index
from vca_gen.diffusion.sampling import SamplerConfig, Share
from vca_gen.generation.pipeline import Pipeline, PipelineConfig
from vca_gen.inspection.contrast_maps import contrast_layers, draw_contrast_maps
from vca_gen.inspection.named_model import NamedModelConfig
from vca_gen.models.backbone import empty_model
from vca_gen.models.config import ModelConfig
from vca_gen.models.cost import multiply_adds, parameter_count
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.outputs import Outputs
from vca_gen.runtime.pictures import is_own_picture, picture_format
from vca_gen.runtime.settings import Settings, UserPath, as_items
from vca_gen.runtime.tables import markdown_table
from vca_gen.training.config import TrainConfig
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
    cfg_scale: float = 4.0
    """The guidance of the generated image."""
    seed: int = 0
    """The seed of the generated image and of the noise."""


def without_training_only(values: dict[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """Drops the training settings that `settings` lacks, so that a training config can be given to describe a model."""
    passed_over = TrainConfig.model_fields.keys() - settings.model_fields.keys()
    return {name: value for name, value in values.items() if name not in passed_over}


def _costs(config: ModelConfig) -> str:
    model = empty_model(config)
    total, mixers = (
        parameter_count(model),
        sum(parameter_count(block.get_submodule("attn")) for block in getattr(model, "blocks", ())),
    )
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
        ("multiply-adds", f"{(count := multiply_adds(config)):,} ({count / 1e9:.1f} G) for one image"),
    ]
    return markdown_table(["model", config.name], rows)


def _draw(pipeline: Pipeline, config: InspectConfig) -> None:
    channels = pipeline.autoencoder.image_channels  # Opening the VAE also settles the image size.
    card = pipeline.card
    contrast_layers(pipeline.model, config.blocks)
    label = class_index(config.class_labels or 0, card.class_names)
    if config.image:
        image = torch.from_numpy(to_array(open_image(config.image), card.image_size, channels))
        label = card.model.num_classes if config.class_labels is None and card.model.null_class else label
    else:
        pipeline.check(config, [config.cfg_scale])
        image = pipeline.generator(config, config.cfg_scale, config.seed, 1, 1).images([0], [label])[0]
    draw_contrast_maps(pipeline, image, label, config.blocks, config.noise_levels, config.seed, config.out)
    print(f"Wrote {config.out}")


def run(summary: str, arguments: Sequence[str]) -> None:
    values = read_settings("inspect", summary, InspectConfig, arguments, positional="ckpt")
    config = InspectConfig.parse(without_training_only(values, InspectConfig))
    implied = bool(config.model_fields_set & {"image", "class_labels", "blocks", "noise_levels", "out"})
    draws = implied if config.maps is None else config.maps
    if config.ckpt is None:
        if draws:
            raise UserError("Contrast maps need a trained model. Give --ckpt.")
        if config.model is None:
            raise UserError("Give --ckpt for a trained model, or a name such as --model DiT-S/2.")
        print(_costs(config.named_model(config.model)))
        return
    loaded = load_weights(config.ckpt, config)
    print(_costs(loaded.card.model))
    if draws:
        picture_format(config.out)
        with Outputs([config.image, config.ckpt]) as outputs:
            outputs.file(config.out, "--out", "picture of contrast maps", is_own_picture("maps"))
            _draw(Pipeline(loaded, config), config)
