"""Writes one set of weights, without the training state, for use elsewhere."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import atomic_write, read_json_object
from vca_gen.runtime.storage.fingerprints import sha256_of
from vca_gen.runtime.storage.outputs import check_output, is_run_folder, require_same_model
from vca_gen.runtime.storage.tensor_files import DamagedFile, checksum_of, open_tensors, read_tensors
from vca_gen.weights.card import IN_MEMORY, LoadedWeights, ModelCard
from vca_gen.weights.native import BEST_FILE, EXPORT_FILE, read_header, write_weights


def _vae_files(folder: Path) -> list[Path]:
    """A VAE folder's config and weight files. Pickles beside safetensors are left out, as they are never loaded."""
    weights = list(folder.glob("diffusion_pytorch_model*.safetensors*")) or folder.glob("diffusion_pytorch_model*")
    return [*folder.glob("config.json"), *weights]


def shareable_bytes(path: Path) -> bytes:
    """The content of a VAE's file, without the paths that diffusers or another tool has noted in it."""
    if path.name == "config.json":
        config = read_json_object(path)
        config.pop("_name_or_path", None)
        # No setting of a layer has a slash, and a note may have a path anywhere in its text.
        settings = {key: each for key, each in config.items() if not re.search(r"/|\\\\", json.dumps(each))}
        return json.dumps(settings, indent=2).encode()
    if path.suffix == ".safetensors":
        with open_tensors(path) as file:
            has_notes = (file.metadata() or {}).keys() - {"format"}
        if has_notes:
            return safetensors.torch.save(read_tensors(path), {"format": "pt"})
    return path.read_bytes()


def _copy_vae(source: Path, target: Path, replaces_own: bool) -> None:
    contents = {file.name: shareable_bytes(file) for file in _vae_files(source)}
    # Equal files are what an interrupted export of this same model left.
    others = [old for old in target.glob("[!.]*") if old.is_dir() or old.read_bytes() != contents.get(old.name)]
    if others and not replaces_own:
        raise UserError(f"{target} is not part of an export, so it is left alone. Choose another --out.")
    for old in set(others) & set(_vae_files(target)):
        old.unlink()
    for name, content in contents.items():
        with atomic_write(target / name) as scratch:
            scratch.write_bytes(content)


def require_folder_name(out: Path) -> None:
    """Raises for a name such as model.onnx, which promises a file of a format that a folder would not have."""
    if re.fullmatch(r"\.([a-z]{2,}\d?|h5)", out.suffix, re.I) and not out.is_dir():
        raise UserError(
            f"An export is a .safetensors file or a folder of its own, and --out {out} would be neither. Name "
            "a folder, or choose another tool's format with --layout."
        )


def require_empty(out: Path, folder: bool) -> None:
    """Another tool's layout has no place for our mark, so it replaces nothing."""
    check_output(out, "--out", folder=folder)
    if folder:
        require_folder_name(out)
    if any(out.iterdir()) if out.is_dir() else out.exists():
        raise UserError(f"{out} exists, and is left alone. Delete it, or choose another --out.")


def _is_of_the_same_loop(header: dict[str, Any], weights: LoadedWeights) -> bool:
    """Whether a model in memory has the architecture and the classes of an export that came from no run."""
    card, own = header["card"], weights.card.without_paths()
    if weights.path != IN_MEMORY or card["step"] is not None or "raw" not in header["crc32"]:
        return False
    return card["class_names"] == own.class_names and ModelCard.parse(card).model == own.model


def _earlier_export(path: Path, weights: LoadedWeights) -> dict[str, Any] | None:
    """The header of the export that would be replaced. Raises unless it came from the same model."""
    if not (path.exists() and path.stat().st_size):
        return None
    header = None
    with suppress(DamagedFile):
        header = read_header(path)
    if header is None or header["training"]:
        raise UserError(f"{path} exists and is not a whole export, so it is left alone. Choose another --out.")
    checksum = checksum_of({name: each.cpu().contiguous() for name, each in weights.tensors.items()})
    if checksum not in header["crc32"].values() and not _is_of_the_same_loop(header, weights):
        require_same_model(header["origin"], weights.origin, path, "--out")
    return header


def export_weights(out: Path, weights: LoadedWeights) -> Path:
    """Writes an export and returns its weight file's path.

    `out` is a .safetensors file or a folder. A VAE that came from a local folder is copied beside the weights.
    """
    is_folder = out.suffix != ".safetensors"
    path = out / EXPORT_FILE if is_folder else out
    check_output(path, "--out")
    earlier = _earlier_export(path, weights)
    if is_folder:
        require_folder_name(out)
        if is_run_folder(out) or (out / "checkpoints").exists():
            raise UserError(f"An export is a .safetensors file or a folder of its own, and {out} would be neither.")
    is_among_checkpoints = path.resolve().parent.name == "checkpoints" and is_run_folder(path.resolve().parents[1])
    if is_among_checkpoints or (path.name == BEST_FILE and is_run_folder(path.parent)):
        raise UserError(f"{path} would be among a run's checkpoints. Choose another --out.")
    card, vae = weights.card.without_paths(), Path(weights.card.vae)
    companions = {}
    if vae.is_absolute():
        if not vae.is_dir():
            raise UserError(f"The model's VAE folder {vae} is gone. Say where it is now with --vae.")
        copy = path.with_name("vae" if is_folder else f"{path.stem}-vae")
        card = card.replace(vae=f"./{copy.name}")
        if copy.resolve() != vae:
            _copy_vae(vae, copy, replaces_own=earlier is not None and earlier["card"]["vae"] == card.vae)
        companions = {f"{copy.name}/{file.name}": sha256_of(file) for file in _vae_files(copy)}
    write_weights(path, card, {weights.kind: weights.tensors}, companions=companions, origin=weights.origin)
    return path
