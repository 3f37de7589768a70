"""Picks the autoencoder that --vae names. A new kind is a subclass of `Autoencoder`, and an entry here."""

from vca_gen.data.codec import Autoencoder, PlainPixels
from vca_gen.data.kl_vae import VAE, ScalingChoice
from vca_gen.data.vae_names import (
    PIXELS,
    SD_CHANNELS,
    SD_SCALE,
    SD_STRIDE,
    SD_VAES,
    UNNAMED_VAE,
    is_stable_diffusion,
    vae_source,
)
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.precision import Precision

__all__ = [
    "PIXELS", "SD_CHANNELS", "SD_SCALE", "SD_STRIDE", "SD_VAES", "VAE", "Autoencoder", "latent_shape",
    "load_autoencoder", "vae_source",
]  # fmt: skip


def load_autoencoder(
    name: str, pixel_channels: int = 3, precision: Precision = "auto", scaling: ScalingChoice = "config"
) -> Autoencoder:
    source = vae_source(name)
    if source == UNNAMED_VAE:
        raise UserError(
            "This model was trained with a VAE of its own, which is not in diffusers' format in its file. Pass that "
            "VAE as --vae. REPA-E publishes its tuned ones on the hub, such as REPA-E/e2e-sdvae-hf."
        )
    return PlainPixels(pixel_channels) if source == PIXELS else VAE(source, precision, scaling)


def latent_shape(name: str, pixel_channels: int = 3) -> tuple[int, int]:
    """The channels and the stride, with no download where the name tells them."""
    if is_stable_diffusion(vae_source(name)):
        return SD_CHANNELS, SD_STRIDE
    autoencoder = load_autoencoder(name, pixel_channels)
    return autoencoder.channels, autoencoder.stride
