"""Writes one set of weights, without the training state, for use elsewhere."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import atomic_write
from vca_gen.weights.card import ModelCard, WeightsKind
from vca_gen.weights.native import EXPORT_FILE, is_native, read_header, write_weights


def export_weights(out: Path, card: ModelCard, tensors: Mapping[str, Tensor], kind: WeightsKind) -> Path:
    """To a .safetensors file, or else to a folder, which also takes along a VAE that came from a local folder."""
    path = out if out.suffix == ".safetensors" else out / EXPORT_FILE
    if path.exists() and (not is_native(path) or read_header(path)["training"]):
        raise UserError(f"{path} exists and is not an export, so it is left alone. Choose another --out.")
    if path != out and (out.suffix in (".pt", ".pth", ".bin", ".ckpt") or (out / "checkpoints").exists()):
        raise UserError(f"An export is a .safetensors file or a folder of its own, and {out} would be neither.")
    vae = Path(card.vae)
    if vae.is_absolute() and not vae.is_dir():
        raise UserError(f"The model's VAE folder {vae} is gone. Say where it is now with --vae.")
    if path != out and vae.is_absolute():
        if (out / "vae").exists() and not path.exists() and (out / "vae").resolve() != vae:
            raise UserError(f"{out / 'vae'} is not part of an export, so it is left alone. Choose another --out.")
        for file in (*vae.glob("config.json"), *vae.glob("diffusion_pytorch_model*")):
            with atomic_write(out / "vae" / file.name) as scratch:
                shutil.copyfile(file, scratch)
        card = card.replace(vae="./vae")
    write_weights(path, card, {kind: tensors})
    return path
