"""Our weight file: safetensors with a JSON header. A checkpoint and an export differ in their groups of tensors."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from vca_gen.data.images import FULL_RANGE
from vca_gen.data.labels.classes import is_imagenet
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import require_known_version
from vca_gen.runtime.storage.fingerprints import digest_of, sha256_of
from vca_gen.runtime.storage.tensor_files import DamagedFile, checksum_of, open_tensors, write_tensors
from vca_gen.weights.card import HYPERPARAMETERS, LoadedWeights, ModelCard, WeightsKind, is_stale

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT_VERSION = 4
EXPORT_FILE, BEST_FILE = "model.safetensors", "best.safetensors"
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

    `companions` holds the SHA-256 of files that belong with this one, by their paths from its folder. `origin` is
    that of the weights that an export was made from.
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


def is_native(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    with open_tensors(path) as file:
        return not {_HEADER, _HEADER_CHECKSUM}.isdisjoint(file.metadata() or {})


def _first_version_is_whole(path: Path, header: dict[str, Any]) -> bool:
    """Whether the tensors' names and shapes agree across the groups of a version 1 checkpoint.

    That version's checksums leave out names and shapes.
    """
    if not header["training"]:
        return True  # An export has one group, which is checked when the model is built.
    with open_tensors(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        layout = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
    raw = {name.removeprefix("raw."): entry for name, entry in layout.items() if name.startswith("raw.")}
    expected = {f"{group}.{name}": entry for name, entry in raw.items() for group in ("raw", "ema")}
    for name, entry in raw.items():
        state = f"optimizer.{name}"
        if f"{state}.step" in layout or f"{state}.exp_avg" in layout:
            expected |= {f"{state}.exp_avg": entry, f"{state}.exp_avg_sq": entry, f"{state}.step": ("F32", [])}
    counters = {"guard.skipped", "guard.streak", "guard.loss_scale", "guard.clean_steps"}
    return {name: entry for name, entry in layout.items() if name not in counters} == expected


def _spell_out_earlier_defaults(card: dict[str, Any], training: dict[str, Any]) -> None:
    """Records in a checkpoint from before version 4 what its run did by default, so that it goes on in that way."""
    settings, identity = training["settings"], training["identity"]
    card["hyperparameters"] = {name: settings[name] for name in HYPERPARAMETERS if name in settings}
    card["ema_initial_share"] = 0.0 if identity["ema_warmup"] else identity["ema_decay"] ** card["step"]
    earlier: dict[str, Any] = {"flip": True, "white_level": FULL_RANGE, "literal_labels": True}
    if "image" in card["model"].get("conditions", {}):
        earlier |= {"condition_white_level": FULL_RANGE, "condition_orientation": "upright"}
    if is_imagenet(card["class_names"]) and "exif_rotate" in identity:
        earlier["exif_rotate"] = identity["exif_rotate"]
    training["settings"] = earlier | settings


def _upgrade(header: dict[str, Any]) -> None:
    """Turns a header of any earlier version into the current form, in place. Nothing further in knows of versions."""
    header["checksums_cover_layout"] = header["format_version"] > 1
    header.setdefault("companions", {})
    header.setdefault("origin", None)
    if header["format_version"] == 1:
        # Folder names sorted as text never put 10 after 9, so such names are placeholders.
        names = header["card"]["class_names"]
        header["card"]["named_classes"] = len(names) <= 10 or names != [str(index) for index in range(len(names))]
    if header["training"]:
        # A run that recorded no speed-ups took the plain one, if it was on a CPU.
        absent = {"start": None, "seen": None, "monitors": {}, "path": {"device": "cpu", "path": {}}}
        header["training"] = absent | header["training"]
        if header["format_version"] < 4:
            _spell_out_earlier_defaults(header["card"], header["training"])


def read_header(path: Path) -> dict[str, Any]:
    with open_tensors(path) as file:
        metadata = file.metadata() or {}
    if metadata.get(_HEADER_CHECKSUM) != str(zlib.crc32(metadata.get(_HEADER, "?").encode())):
        raise DamagedFile(f"{path} is damaged: its header fails its checksum.")
    header = json.loads(metadata[_HEADER])
    require_known_version(header["format_version"], FORMAT_VERSION, path)
    if header["format_version"] == 1 and not _first_version_is_whole(path, header):
        raise DamagedFile(f"{path} is damaged: the names or shapes of its tensors do not agree.")
    _upgrade(header)
    return header


def read_group(path: Path, header: dict[str, Any], group: str) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        names = [name for name in file.keys() if name.startswith(f"{group}.")]  # noqa: SIM118 (not a dict)
        tensors = {name.removeprefix(f"{group}."): file.get_tensor(name) for name in names}
    if checksum_of(tensors, with_layout=header["checksums_cover_layout"]) != header["crc32"][group]:
        raise DamagedFile(f"{path} is damaged: its {group} tensors fail their checksum.")
    return tensors


def origin_of_run(checkpoints: Path, identity: Mapping[str, Any]) -> str:
    return digest_of([str(checkpoints.resolve()), identity])[:16]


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
    if training := header["training"]:
        origin = origin_of_run(path.resolve().parent, training["identity"])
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
