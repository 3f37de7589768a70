"""A model that is given by name, with no data to take its shape from."""

from typing import Any

from pydantic import PositiveInt

from vca_gen.attention.registry import MixerPattern
from vca_gen.models.autoencoders.registry import latent_shape
from vca_gen.models.config import TRANSFORMER, ModelConfig, ModelName, model_changes, shape_of
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.runtime.settings.limits import ClassCount


class NamedModelConfig(Settings):
    """The settings that specify an untrained model by name, with the shape that data would otherwise give."""

    model: ModelName | None = None
    """A name such as DiT-S/2."""
    attention: MixerPattern | None = None
    """With --model: the mixer, by default vca."""
    attention_options: dict[str, Any] = {}
    """With --model: its options."""
    model_options: dict[str, Any] = {}
    """With --model: changes to its size and its block."""
    backbone: str | None = None
    """With --model: a plugin's backbone."""
    backbone_options: dict[str, Any] = {}
    """With --model: its options."""
    image_size: ImageSize | None = None
    """With --model: the images' size, by default 256."""
    vae: str | None = None
    """With --model: ema (the default), mse, a hub id, a folder, or none for pixels."""
    channels: PositiveInt = 3
    """With --model and --vae none: the image's channels."""
    num_classes: ClassCount | None = None
    """With --model: by default 1,000."""

    def named_model(self, name: str) -> ModelConfig:
        channels, stride = latent_shape(self.vae or "ema", self.channels)
        sides = [side // stride for side in sides_of(self.image_size or 256)]
        given = {
            "attention": self.attention or "vca",
            "attention_options": self.attention_options,
            "input_size": sides,
            "in_channels": channels,
            "num_classes": self.num_classes or 1000,
            "backbone": self.backbone or TRANSFORMER,
            "backbone_options": self.backbone_options,
        }
        return ModelConfig.parse(shape_of(name) | model_changes(self.model_options) | given)
