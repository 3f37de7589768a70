"""Writes one set of weights, without the training state, for use elsewhere."""

import filecmp
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.files import atomic_write
from vca_gen.runtime.fingerprints import sha256_of
from vca_gen.runtime.outputs import check_output, is_run_folder
from vca_gen.runtime.tensor_files import DamagedFile
from vca_gen.weights.card import ModelCard, WeightsKind
from vca_gen.weights.model_card import write_model_card
from vca_gen.weights.native import EXPORT_FILE, read_header, write_weights


def _vae_files(folder: Path) -> list[Path]:
    """A VAE folder's config and weight files. Pickles beside safetensors are left out, as they are never loaded."""
    weights = list(folder.glob("diffusion_pytorch_model*.safetensors*")) or folder.glob("diffusion_pytorch_model*")
    return [*folder.glob("config.json"), *weights]


def _copy_vae(source: Path, target: Path, replaces_own: bool) -> None:
    # Equal files are what an interrupted export of this same model left.
    others = [
        old
        for old in target.glob("[!.]*")
        if not ((source / old.name).is_file() and filecmp.cmp(old, source / old.name, shallow=False))
    ]
    if others and not replaces_own:
        raise UserError(f"{target} is not part of an export, so it is left alone. Choose another --out.")
    for old in set(others) & set(_vae_files(target)):
        old.unlink()
    for file in _vae_files(source):
        with atomic_write(target / file.name) as scratch:
            shutil.copyfile(file, scratch)


def export_weights(out: Path, card: ModelCard, tensors: Mapping[str, Tensor], kind: WeightsKind) -> Path:
    """Writes an export and returns its weight file's path.

    `out` is a .safetensors file or a folder. A folder also gets a copy of a VAE that came from a local folder.
    """
    path = out if out.suffix == ".safetensors" else out / EXPORT_FILE
    check_output(path, "--out")
    header = None
    if path.exists() and path.stat().st_size:
        with suppress(DamagedFile):
            header = read_header(path)
        if header is None or header["training"]:
            raise UserError(f"{path} exists and is not a whole export, so it is left alone. Choose another --out.")
    is_run = is_run_folder(out) or (out / "checkpoints").exists()
    if path != out and (out.suffix in (".pt", ".pth", ".bin", ".ckpt") or is_run):
        raise UserError(f"An export is a .safetensors file or a folder of its own, and {out} would be neither.")
    if path.resolve().parent.name == "checkpoints" and is_run_folder(path.resolve().parents[1]):
        raise UserError(f"{path} would be among a run's checkpoints. Choose another --out.")
    vae, companions = Path(card.vae), {}
    if vae.is_absolute() and not vae.is_dir():
        raise UserError(f"The model's VAE folder {vae} is gone. Say where it is now with --vae.")
    if path != out and vae.is_absolute():
        if (out / "vae").resolve() != vae:
            _copy_vae(vae, out / "vae", replaces_own=header is not None and header["card"]["vae"] == "./vae")
        companions = {f"vae/{file.name}": sha256_of(file) for file in _vae_files(out / "vae")}
        card = card.replace(vae="./vae")
    write_weights(path, card, {kind: tensors}, companions=companions)
    if path != out:
        with side_job("model card"):
            write_model_card(out, card, kind, sum(tensor.numel() for tensor in tensors.values()))
    return path
