"""The autoencoders that --vae names."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from vca_gen.models.autoencoders.base import Autoencoder, PlainPixels, Scaling
from vca_gen.models.autoencoders.diffusers_vae import VAE, ScalingChoice
from vca_gen.models.autoencoders.names import (
    PIXELS,
    SD_CHANNELS,
    SD_STRIDE,
    UNNAMED_VAE,
    is_stable_diffusion,
    vae_source,
)
from vca_gen.runtime.devices import Precision
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.seeds import generator_for

AUTOENCODERS = Registry("autoencoder")
_SAME_LATENTS = 0.1


@dataclass(frozen=True)
class AutoencoderSite:
    """The arguments that an autoencoder's builder is given."""

    source: str
    """What --vae named."""
    image_channels: int
    precision: Precision
    scaling: ScalingChoice
    """The scaling that a model or a cache has recorded for its latents."""


def register_autoencoder(name: str) -> Callable[[Builder], Builder]:
    """A decorator for a class or function that takes (site, options) and gives an `Autoencoder`. It has no options of
    its own, since a cache or a model records only its name.

    Args:
        name: What `--vae` calls it.
    """
    return AUTOENCODERS.register(name, NoOptions)


register_autoencoder(PIXELS)(lambda site, _options: PlainPixels(site.image_channels))


def load_autoencoder(
    name: str, pixel_channels: int = 3, precision: Precision = "auto", scaling: ScalingChoice = "config"
) -> Autoencoder:
    source = vae_source(name)
    if source == UNNAMED_VAE:
        raise UserError(
            "This model was trained with a VAE of its own, which its file does not name. Pass that VAE, in "
            "diffusers' format, as --vae. REPA-E publishes its tuned ones on the hub, such as REPA-E/e2e-sdvae-hf."
        )
    if source not in AUTOENCODERS:
        return VAE(source, precision, scaling)
    autoencoder = AUTOENCODERS[source].create(AutoencoderSite(source, pixel_channels, precision, scaling), options={})
    autoencoder.source = source
    if not hasattr(autoencoder, "scale"):
        autoencoder.shift, autoencoder.scale = [0.0] * autoencoder.channels, [1.0] * autoencoder.channels
    if isinstance(scaling, Scaling) and source != PIXELS and autoencoder.scaling != scaling:
        raise UserError(f"These latents are scaled by channel, and --vae {source} does not follow site.scaling.")
    return autoencoder


def latent_shape(name: str, pixel_channels: int = 3) -> tuple[int, int]:
    """The channels and the stride, with no download where the name tells them."""
    if is_stable_diffusion(vae_source(name)):
        return SD_CHANNELS, SD_STRIDE
    autoencoder = load_autoencoder(name, pixel_channels)
    return autoencoder.channels, autoencoder.stride


def require_same_latents(other: Autoencoder, name: str, fingerprint: str | None, scaling: Scaling | None) -> None:
    """Raises unless `other` encodes a picture nearly as the VAE `name` does, as a copy in half precision would. That
    VAE must still have the encoder of that fingerprint."""
    with suppress(UserError):
        own = load_autoencoder(name, other.image_channels, "fp32", scaling)
        if own.has_encoder(fingerprint) and own.stride == other.stride:
            coarse = torch.rand(1, other.image_channels, 8, 8, generator=generator_for("vae"))
            picture = (255 * F.interpolate(coarse, 8 * own.stride, mode="bilinear")).byte()
            expected = own.means(picture)
            if (other.means(picture) - expected).norm() <= _SAME_LATENTS * expected.norm():
                return
    raise UserError(
        f"--vae {other.source} has another encoder than this model was trained on, so it would decode its latents to "
        f"other pictures. The model's own VAE was {name}."
    )
