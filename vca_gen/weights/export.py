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
    vae = Path(card.vae)
    if path != out and vae.is_absolute() and vae.is_dir():
        for file in (*vae.glob("config.json"), *vae.glob("diffusion_pytorch_model*")):
            with atomic_write(out / "vae" / file.name) as scratch:
                shutil.copyfile(file, scratch)
        card = card.replace(vae="./vae")
    write_weights(path, card, {kind: tensors})
    return path
