"""Turns weight files of earlier format versions into today's form as they are read. No other code knows of versions."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.data.dataset import CONTENT
from vca_gen.data.images import FULL_RANGE
from vca_gen.data.labels.classes import is_imagenet
from vca_gen.data.opening import DataConfig
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.tensor_files import DamagedFile, open_tensors
from vca_gen.weights.card import HYPERPARAMETERS, size_in_shape_of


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


def _to_version_2(path: Path, header: dict[str, Any]) -> None:
    if not _first_version_is_whole(path, header):
        raise DamagedFile(f"{path} is damaged: the names or shapes of its tensors do not agree.")
    header["checksums_cover_layout"] = False
    # Folder names sorted as text never put 10 after 9, so such names are placeholders.
    names = header["card"]["class_names"]
    header["card"]["named_classes"] = len(names) <= 10 or names != [str(index) for index in range(len(names))]
    header["caveat"] = (
        f"{path} is of format version 1, which knows its data by file names alone. See that they are the same."
    )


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


def _separate_sampling_shift(card: dict[str, Any]) -> None:
    """Before version 5, a time shift that was for sampling alone stood in the flow, and was only marked as such."""
    if "time_shift" in card.get("sampling", {}):
        card["sampling"]["time_shift"], card["flow"]["time_shift"] = card["flow"]["time_shift"], 1.0


def card_of_a_state_dict(card: dict[str, Any]) -> dict[str, Any]:
    """The card of a plain state dict, which has no version. Only an old one has the same time shift in its flow and
    in its sampling."""
    if card.get("sampling", {}).get("time_shift") == card["flow"].get("time_shift"):
        _separate_sampling_shift(card)
    return card


def _training_to_version_5(path: Path, header: dict[str, Any]) -> None:
    """Gives a checkpoint the origin that its path gave it, a description of its data, and a schedule."""
    training, model = header["training"], header["card"]["model"]
    settings, identity = training["settings"], training["identity"]
    header["origin"] = digest_of([str(path.resolve().parent), identity])[:16]
    reading = {name: settings.pop(name) for name in DataConfig.model_fields if name in settings}
    is_of_the_pictures_alone = not (model.get("conditions") or model.get("buckets"))
    training["data"] = {"reading": reading, "content": identity.get(CONTENT) if is_of_the_pictures_alone else None}
    training["schedule"] = {"length": settings.get("max_steps") or header["card"]["step"]}
    header["names_are_nested"] = True


def upgrade(path: Path, header: dict[str, Any]) -> None:
    """Turns a header of any version into the current form, in place."""
    version, card = header["format_version"], header["card"]
    absent: dict[str, Any] = {
        "companions": {},
        "origin": None,
        "caveat": None,
        "checksums_cover_layout": True,
        "names_are_nested": False,
    }
    header.update(absent | header)
    if version < 2:
        _to_version_2(path, header)
    if version < 4 and header["training"]:
        # A run that recorded no speed-ups had none, if it was on a CPU.
        absent = {"start": None, "seen": None, "monitors": {}, "path": {"device": "cpu", "path": {}}}
        header["training"] = absent | header["training"]
        _spell_out_earlier_defaults(card, header["training"])
    if version < 5:
        sides = card["model"]["input_size"]
        card["image_size"] = size_in_shape_of(card["image_size"], sides if isinstance(sides, list) else [sides] * 2)
        _separate_sampling_shift(card)
        if header["training"]:
            _training_to_version_5(path, header)
    if header["training"] and "colour_profiles" not in header["training"]["identity"]:  # It began without them.
        header["training"]["data"]["reading"].setdefault("colour_profiles", False)


def _nesting(header: dict[str, Any]) -> int:
    """How often the names of an objective's tensors began with `inner.`: once for each term, for a route, and for
    times that were not uniform."""
    identity = header["training"]["identity"]
    terms = ("cosine_weight", "distil", "the weights of align_teacher", "route")
    warps_times = identity.get("time_sampling", "uniform") != "uniform" or identity.get("time_shift", 1) != 1
    has_early_head = bool(header["card"]["model"].get("early_head"))
    return sum(bool(identity.get(name)) for name in terms) + has_early_head + warps_times


def with_current_names(header: dict[str, Any], group: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A group's tensors, with those of the objective and of alignment's projector under today's names."""
    if not header["names_are_nested"] or group not in ("objective", "optimizer"):
        return tensors
    start, depth = "objective." if group == "optimizer" else "", _nesting(header)
    is_aligned = header["training"]["identity"].get("the weights of align_teacher")

    def current(name: str) -> str:
        if is_aligned and name.startswith(f"{start}projector."):
            return f"{start}terms.align.{name.removeprefix(start)}"
        return re.sub(rf"^{re.escape(start)}(inner\.){{0,{depth}}}", start, name)

    return {current(name): tensor for name, tensor in tensors.items()}
