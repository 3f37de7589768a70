"""Our weight file: safetensors with a JSON header. A checkpoint and an export differ in their groups of tensors."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import require_known_version
from vca_gen.runtime.tensor_files import DamagedFile, opened, write_tensors
from vca_gen.weights.card import LoadedWeights, ModelCard, WeightsKind

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT_VERSION = 1
EXPORT_FILE = "model.safetensors"
_HEADER, _HEADER_CHECKSUM = "vca_gen", "vca_gen_crc32"


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def write_weights(
    path: Path, card: ModelCard, groups: Mapping[str, Mapping[str, Tensor]], training: dict[str, Any] | None = None
) -> None:
    copies = {
        group: {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        for group, tensors in groups.items()
    }
    checksums = {group: _checksum(tensors) for group, tensors in copies.items()}
    header = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "card": card.model_dump(mode="json"),
            "crc32": checksums,
            "training": training,
        }
    )
    flat = {f"{group}.{name}": tensor for group, tensors in copies.items() for name, tensor in tensors.items()}
    write_tensors(path, flat, {_HEADER: header, _HEADER_CHECKSUM: str(zlib.crc32(header.encode()))})


def is_native(path: Path) -> bool:
    with opened(path) as file:
        return _HEADER in (file.metadata() or {})


def read_header(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        metadata = file.metadata() or {}
    try:
        header = json.loads(metadata[_HEADER])
        require_known_version(header["format_version"], FORMAT_VERSION, path)
        whole = metadata[_HEADER_CHECKSUM] == str(zlib.crc32(metadata[_HEADER].encode()))
    except (KeyError, json.JSONDecodeError):
        whole = False
    if not whole:
        raise DamagedFile(f"{path} is damaged: its header fails its checksum.")
    return header


def read_group(path: Path, header: dict[str, Any], group: str) -> dict[str, Tensor]:
    with opened(path) as file:
        names = [name for name in file.keys() if name.startswith(f"{group}.")]  # noqa: SIM118 (not a dict)
        tensors = {name.removeprefix(f"{group}."): file.get_tensor(name) for name in names}
    if _checksum(tensors) != header["crc32"][group]:
        raise DamagedFile(f"{path} is damaged: its {group} tensors fail their checksum.")
    return tensors


def read_native(path: Path, kind: WeightsKind) -> LoadedWeights:
    header = read_header(path)
    if kind not in header["crc32"]:
        # An export holds one set, which is the default whichever it is.
        if kind == "raw":
            raise UserError(f"{path} holds only the EMA weights. Use a training checkpoint for --weights raw.")
        kind = "raw"
    card = ModelCard.parse(header["card"])
    if (path.parent / "vae").is_dir() and card.vae == "./vae":
        card = card.replace(vae=str((path.parent / "vae").resolve()))
    return LoadedWeights(card, read_group(path, header, kind), path, kind)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition(".")[0])


def checkpoints_in(folder: Path, ending: str = "safetensors") -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob(f"*.{ending}") if re.fullmatch(rf"\d+(\.rolling)?\.{ending}", path.name)]
    return sorted(found, key=step_of)


def newest_whole(checkpoints: list[Path], read: Callable[[Path], T]) -> T:
    for path in reversed(checkpoints):
        try:
            return read(path)
        except DamagedFile as error:
            log.warning("%s Falling back to the checkpoint before it.", error)
    raise UserError(
        f"Every checkpoint in {checkpoints[0].parent} is damaged. Restore one, or start another run folder."
    )
