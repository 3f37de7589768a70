"""Our weight file: safetensors with a JSON header. A checkpoint and an export differ in their groups of tensors."""

import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import require_known_version, write_json
from vca_gen.runtime.storage.fingerprints import sha256_of
from vca_gen.runtime.storage.tensor_files import DamagedFile, checksum_of, open_tensors, write_tensors
from vca_gen.weights.card import LoadedWeights, ModelCard, WeightsKind, is_stale
from vca_gen.weights.migrations import upgrade, with_current_names

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT_VERSION = 5
EXPORT_FILE, BEST_FILE = "model.safetensors", "best.safetensors"
CARD_FILE = "vca-gen.json"
"""In a folder of another tool's layout: what that layout has no place for."""
_HEADER, _HEADER_CHECKSUM = "vca_gen", "vca_gen_crc32"


def write_weights(
    path: Path,
    card: ModelCard,
    groups: Mapping[str, Mapping[str, Tensor]],
    training: dict[str, Any] | None = None,
    companions: Mapping[str, str] | None = None,
    origin: str | None = None,
) -> None:
    """Writes groups of tensors and the model card to one safetensors file, with checksums.

    `companions` holds the SHA-256 of files that belong with this one, by their paths from its folder. `origin` tells
    the run that these weights come from, wherever its folder is now.
    """
    copies = {
        group: {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        for group, tensors in groups.items()
    }
    checksums = {group: checksum_of(tensors) for group, tensors in copies.items()}
    header = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "card": card.model_dump(mode="json"),
            "crc32": checksums,
            "training": training,
            "companions": companions or {},
            "origin": origin,
        }
    )
    flat = {f"{group}.{name}": tensor for group, tensors in copies.items() for name, tensor in tensors.items()}
    write_tensors(path, flat, {_HEADER: header, _HEADER_CHECKSUM: str(zlib.crc32(header.encode()))})


def write_card_file(folder: Path, card: ModelCard, origin: str) -> None:
    # The other tool draws in its own way, so the scores do not hold there.
    fields = card.without_paths().replace(scoring={}).model_dump(mode="json")
    fields["scores"] = {name: value for name, value in card.scores.items() if name == "is_copying"}
    write_json(folder / CARD_FILE, {"format_version": FORMAT_VERSION, "origin": origin, "card": fields})


def origin_in(metadata: Mapping[str, str]) -> str | None:
    """The origin that the metadata of one of our weight files records."""
    return json.loads(metadata.get(_HEADER, "{}")).get("origin")


def is_native(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    with open_tensors(path) as file:
        return not {_HEADER, _HEADER_CHECKSUM}.isdisjoint(file.metadata() or {})


def _follow_the_run(training: dict[str, Any], folder: Path) -> None:
    """Updates the paths of inputs that have moved together with the run's `folder`, or inside it."""
    if (earlier := training.get("folder")) in (None, str(folder)):
        return
    for settings in (training["settings"], training["data"]["reading"]):
        for name, value in settings.items():
            if isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value):
                with suppress(ValueError):  # It lies on another drive.
                    moved = os.path.normpath(folder / os.path.relpath(value, earlier))
                    settings[name] = moved if os.path.exists(moved) else value


def read_header(path: Path) -> dict[str, Any]:
    with open_tensors(path) as file:
        metadata = file.metadata() or {}
    if metadata.get(_HEADER_CHECKSUM) != str(zlib.crc32(metadata.get(_HEADER, "?").encode())):
        raise DamagedFile(f"{path} is damaged: its header fails its checksum.")
    header = json.loads(metadata[_HEADER])
    require_known_version(header["format_version"], FORMAT_VERSION, path)
    upgrade(path, header)
    if header["training"]:
        _follow_the_run(header["training"], path.resolve().parent.parent)
    return header


def read_group(path: Path, header: dict[str, Any], group: str) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        names = [name for name in file.keys() if name.startswith(f"{group}.")]  # noqa: SIM118 (not a dict)
        tensors = {name.removeprefix(f"{group}."): file.get_tensor(name) for name in names}
    if checksum_of(tensors, with_layout=header["checksums_cover_layout"]) != header["crc32"][group]:
        raise DamagedFile(f"{path} is damaged: its {group} tensors fail their checksum.")
    return with_current_names(header, group, tensors)


def read_native(path: Path, kind: WeightsKind | None) -> LoadedWeights:
    """Without a `kind`, it gives the EMA, unless that is stale or the file is an export of the raw weights."""
    header = read_header(path)
    card, groups, origin = ModelCard.parse(header["card"]), header["crc32"], header["origin"]
    if kind == "raw" and "raw" not in groups:
        raise UserError(f"{path} holds only the EMA weights. Use a training checkpoint for --weights raw.")
    if "ema" not in groups:
        kind = "raw"
    elif kind is None:
        kind = "raw" if "raw" in groups and is_stale(card.ema_initial_share) else "ema"
    if card.vae.startswith("./") and (path.parent / card.vae).is_dir():
        for name, digest in header["companions"].items():
            if not (path.parent / name).is_file() or sha256_of(path.parent / name) != digest:
                raise DamagedFile(f"{path.parent / name} is missing or damaged. Copy or export the model again.")
        card = card.replace(vae=str((path.parent / card.vae).resolve()))
    return LoadedWeights(card, read_group(path, header, kind), path, kind, recorded_origin=origin)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition(".")[0])


def checkpoints_in(folder: Path, ending: str = "safetensors") -> list[Path]:
    """The folder's checkpoint files, oldest first."""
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
