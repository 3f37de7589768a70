"""A model that is given by name, with no data to take its shape from."""

from typing import Any

from pydantic import PositiveInt

from vca_gen.attention.registry import MixerPattern
from vca_gen.data.autoencoder import SD_CHANNELS, SD_STRIDE, SD_VAES, load_autoencoder, vae_source
from vca_gen.models.config import ModelConfig, ModelName, shape_of
from vca_gen.runtime.limits import ClassCount, ImageSide
from vca_gen.runtime.settings import Settings


class NamedModelConfig(Settings):
    model: ModelName | None = None
    """A name such as DiT-S/2."""
    attention: MixerPattern = "vca"
    """With --model: the mixer."""
    attention_options: dict[str, Any] = {}
    """With --model: its options."""
    image_size: ImageSide | None = None
    """With --model: the images' side, by default 256."""
    vae: str | None = None
    """With --model: ema (the default), mse, a hub id, a folder, or none for pixels."""
    channels: PositiveInt = 3
    """With --model and --vae none: the image's channels."""
    num_classes: ClassCount | None = None
    """With --model: by default 1,000."""

    def named_model(self, name: str) -> ModelConfig:
        size, source = self.image_size or 256, vae_source(self.vae or "ema")
        if source in SD_VAES.values():  # Their shape is known, which spares a download.
            side, channels = size // SD_STRIDE, SD_CHANNELS
        else:
            autoencoder = load_autoencoder(source, self.channels)
            side, channels = autoencoder.latent_side(size), autoencoder.channels
        given: dict[str, Any] = {"attention": self.attention, "attention_options": self.attention_options}
        given |= {"input_size": side, "in_channels": channels, "num_classes": self.num_classes or 1000}
        return ModelConfig.parse(shape_of(name) | given)
