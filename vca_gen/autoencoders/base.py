"""What is asked of any autoencoder, and the one that leaves pixels as they are."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vca_gen.autoencoders.names import PIXELS
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import digest_of
from vca_gen.runtime.registry import digests_behind
from vca_gen.runtime.tensor_files import read_foreign_file


class Scaling(NamedTuple):
    shift: list[float]
    scale: list[float]

    @classmethod
    def normalising(cls, mean: Any, deviation: Any, channels: int, where: object) -> "Scaling":
        mean, deviation = (torch.as_tensor(each, dtype=torch.float64).flatten() for each in (mean, deviation))
        if not (
            len(mean) == len(deviation) == channels and (mean + deviation).isfinite().all() and deviation.min() > 0
        ):
            raise UserError(f"{where} must give a mean and a positive deviation for each of {channels} channels.")
        return cls(mean.tolist(), deviation.reciprocal().tolist())

    def times(self, factor: float) -> "Scaling":
        return Scaling(self.shift, [factor * each for each in self.scale])


def read_scaling(path: Path, channels: int) -> Scaling:
    """From LightningDiT's latents_stats.pt, or from the file of the same purpose that comes with REPA-E's VAEs."""
    content = read_foreign_file(path)
    content = content if isinstance(content, dict) else {}
    if {"latents_bias", "latents_scale"} <= content.keys():
        return Scaling.normalising(content["latents_bias"], 1 / content["latents_scale"], channels, path)
    return Scaling.normalising(content.get("mean", []), content.get("std", []), channels, path)


class Autoencoder:
    """Turns uint8 images into the normalised latents that a model sees, and back.

    A subclass sets `stride`, `channels` and `image_channels`, and writes `moments` and `decode`, which must follow
    their input to its device.
    """

    source: str
    """What `load_autoencoder` takes to give it again."""
    stride: int
    channels: int
    image_channels: int = 3
    shift: list[float]
    scale: list[float]
    """For each channel: a model sees (latent - shift) * scale."""
    scaling: Scaling | None = None
    """Those two, where they are not simply the VAE's `shift_factor` and `scaling_factor`."""

    def __new__(cls, *_: Any, **__: Any) -> "Autoencoder":
        # In the first release, `Autoencoder(channels)` was the one for plain pixels.
        return super().__new__(PlainPixels if cls is Autoencoder else cls)

    def fingerprint(self) -> str:
        """Equal for two autoencoders whose latents are the same. By default it is of the plugin's source."""
        return f"encoder {digest_of([self.source, digests_behind([f'autoencoder {self.source}'])])[:12]}"

    def has_encoder(self, fingerprint: str | None) -> bool:
        """Whether latents of that fingerprint came from this encoder, however they are scaled now. None may have."""
        return fingerprint in (None, self.fingerprint())

    def describe(self) -> dict[str, str]:
        """All that its decoded images depend on."""
        return {"source": self.source}

    def moments(self, images: Tensor) -> Tensor:
        """From uint8 (batch, channels, height, width) to the posterior's mean and then its standard deviation, joined
        along the channels. An autoencoder that draws nothing gives a deviation of zero."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """From (batch, channels, height / stride, width / stride) to uint8 images."""
        raise NotImplementedError

    def latent_side(self, image_size: int) -> int:
        if image_size % self.stride:
            raise UserError(f"--image-size {image_size} must be a multiple of the VAE's stride, {self.stride}.")
        return image_size // self.stride


class PlainPixels(Autoencoder):
    """No VAE: the model sees pixels in [-1, 1]."""

    source, stride = PIXELS, 1

    def __init__(self, channels: int) -> None:
        self.channels = self.image_channels = channels
        self.shift, self.scale = [0.0] * channels, [1.0] * channels

    def fingerprint(self) -> str:
        return f"pixels in {self.channels} channel(s)"

    def moments(self, images: Tensor) -> Tensor:
        return torch.cat([images / 127.5 - 1, torch.zeros_like(images, dtype=torch.float32)], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        return to_bytes(latents)


def to_bytes(images: Tensor) -> Tensor:
    """From [-1, 1], rounding half up as the original samplers do."""
    return (127.5 * images + 128).clamp(0, 255).to(torch.uint8)
