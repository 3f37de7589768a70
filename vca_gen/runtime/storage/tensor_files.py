"""Files of tensors. Other people's are read without running any code in them."""

import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.storage.files import atomic_write, require_utf8
from vca_gen.runtime.storage.plain_data import PLAIN_DATA


class DamagedFile(UserError):
    """A file of tensors that is truncated, corrupt or not in the expected format."""


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as scratch:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, scratch, metadata)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    require_utf8(path)
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise DamagedFile(f"{path} is damaged or is not a safetensors file ({error}).") from None


def checksum_of(tensors: Mapping[str, torch.Tensor], with_layout: bool = True) -> int:
    """A CRC-32 of the values and, with `with_layout`, each tensor's name, dtype and shape. Format version 1 has none of
    the layout."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        if with_layout:
            checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def write_checked_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes them with a checksum that also covers the file's name."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_tensors(path, tensors, {"crc32": f"{path.stem} {checksum_of(tensors)}"})


def read_checked_tensors(path: Path) -> dict[str, torch.Tensor]:
    """What `write_checked_tensors` wrote, as copies that keep no hold on the file."""
    with open_tensors(path) as file:
        recorded = file.metadata() or {}
    tensors = {name: tensor.clone() for name, tensor in read_tensors(path).items()}
    if recorded.get("crc32") != f"{path.stem} {checksum_of(tensors)}":
        raise DamagedFile(f"{path} is damaged: it fails its checksum. The same command again does its work afresh.")
    return tensors


def read_foreign_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return read_tensors(path)
    try:
        with torch.serialization.safe_globals(PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        blocked = str(error).partition("GLOBAL ")[2].partition(" ")[0]
        reason = f"it holds a {blocked}, which is unsafe to unpickle" if blocked else "it is not a file of tensors"
        if "Unsupported operand" in str(error):
            reason += " in pickle's protocol 2, which is the one that torch reads safely"
        raise UserError(f"Refusing {path}: {reason}. Save the bare state_dict where you trust the file.") from None
    except (RuntimeError, EOFError, KeyError, IndexError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged or is not a PyTorch file ({first_line(error)}).") from None
