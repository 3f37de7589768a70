"""The autoencoder interface, and the identity autoencoder for models that work in pixels."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import digests_behind
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.tensor_files import read_foreign_file

_PIXELS_A_BATCH_ON_A_CPU = 2 * 256 * 256


class Scaling(NamedTuple):
    """The per-channel normalisation of latents: a model sees (latent - shift) * scale."""

    shift: list[float]
    scale: list[float]

    @classmethod
    def normalising(cls, mean: Any, deviation: Any, channels: int, where: object) -> "Scaling":
        mean, deviation = (torch.as_tensor(each, dtype=torch.float64).flatten() for each in (mean, deviation))
        is_usable = len(mean) == len(deviation) == channels and (mean + deviation).isfinite().all()
        if not is_usable or deviation.min() <= 0:
            raise UserError(f"{where} must give a mean and a positive deviation for each of {channels} channels.")
        return cls(mean.tolist(), deviation.reciprocal().tolist())

    def times(self, factor: float) -> "Scaling":
        return Scaling(self.shift, [factor * each for each in self.scale])


def read_scaling(path: Path, channels: int) -> Scaling:
    """Reads the latents' scaling from LightningDiT's latents_stats.pt, or from its counterpart for REPA-E's VAEs."""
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
    """The name that `load_autoencoder` takes to load it again."""
    stride: int
    channels: int
    image_channels: int = 3
    is_approximate: bool = False
    """Whether it only imitates another VAE, and so serves for looking at pictures and for nothing else."""
    shift: list[float]
    scale: list[float]
    """For each channel: a model sees (latent - shift) * scale."""
    scaling: Scaling | None = None
    """`shift` and `scale` together, or None where they are just the VAE's `shift_factor` and `scaling_factor`."""

    def fingerprint(self) -> str:
        """A string shared by autoencoders that give the same latents. By default it hashes the plugin's source."""
        return f"encoder {digest_of([self.source, digests_behind([f'autoencoder {self.source}'])])[:12]}"

    def decoder_fingerprint(self) -> str | None:
        """A string that changes with the decoder's weights and layers. None where they are unknown."""
        return None

    def has_encoder(self, fingerprint: str | None) -> bool:
        """Whether latents with that fingerprint came from this encoder, however they are scaled now. True for None."""
        return fingerprint in (None, self.fingerprint())

    def describe(self) -> dict[str, str]:
        """Everything that the decoded images depend on, for an evaluation's protocol."""
        return {"source": self.source}

    def moments(self, images: Tensor) -> Tensor:
        """Encodes uint8 (batch, channels, height, width) images to their latents' posterior.

        It is (batch, 2 x latent channels, height / stride, width / stride): the mean and then the standard deviation,
        which is zero for a deterministic encoder.
        """
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """From (batch, channels, height / stride, width / stride) to uint8 images."""
        raise NotImplementedError

    def means(self, images: Tensor) -> Tensor:
        """The means of the images' posteriors, as (batch, latent channels, height / stride, width / stride)."""
        return self.moments(images).chunk(2, dim=1)[0]

    def batch_size(self, image_size: ImageSize, device: torch.device, most: int) -> int:
        """The images to encode or decode at a time, for a job on a CPU to report its progress every few seconds."""
        if device.type != "cpu" or self.source == PIXELS:
            return most
        return max(1, min(most, _PIXELS_A_BATCH_ON_A_CPU // math.prod(sides_of(image_size))))

    def latent_side(self, image_size: int) -> int:
        if image_size % self.stride:
            raise UserError(f"--image-size {image_size} must be a multiple of the VAE's stride, {self.stride}.")
        return image_size // self.stride

    def latent_shape(self, image_size: ImageSize) -> tuple[int, int, int]:
        """The channels, height and width of an image's latents."""
        height, width = map(self.latent_side, sides_of(image_size))
        return self.channels, height, width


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
