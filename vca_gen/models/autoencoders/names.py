"""What --vae may name, and all that is known of a VAE from its name alone."""

from vca_gen.runtime.storage.files import user_path

PIXELS = "none"
# A model card's placeholder for a VAE that the model needs, and that only the user can name.
UNNAMED_VAE = "not named"
SD_VAES = {"ema": "stabilityai/sd-vae-ft-ema", "mse": "stabilityai/sd-vae-ft-mse"}
TINY_VAE = "madebyollin/taesd"
SD_SCALE, SD_STRIDE, SD_CHANNELS = 0.18215, 8, 4


def vae_source(name: str) -> str:
    """Resolves --vae to `none`, a hub id, or a folder, made absolute so that it opens from any working directory."""
    if name.lower() == PIXELS:
        return PIXELS
    if name.lower() == "tiny":
        return TINY_VAE
    folder = user_path(name)
    return SD_VAES.get(name.lower()) or (str(folder.resolve()) if folder.is_dir() else name)


def is_stable_diffusion(*sources: str) -> bool:
    """Whether every source is one of Stable Diffusion's two VAEs, which share an encoder and so a latent space."""
    return set(sources) <= set(SD_VAES.values())


def usual_vae(channels: int) -> tuple[str, int]:
    """The VAE source and stride to assume for a weight file that names no VAE."""
    return (PIXELS, 1) if channels in (1, 3) else (SD_VAES["ema"], SD_STRIDE)
