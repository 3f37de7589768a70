"""The fields that a folder or an archive holds beside its images: a standard label file, or a sidecar for each."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from vca_gen.data.labels.decision import Catalogue
from vca_gen.data.labels.files import LabelTable, read_table
from vca_gen.data.labels.layouts import is_split, sample_key, shared_folder, split_named_by, top_folders
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.members import Members
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress

_STANDARD_FILES = ("dataset.json", "metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
_LABEL_FILE = re.compile(r".*\.(csv|tsv|jsonl)|.*(label|class|annotation|ground_truth).*\.(txt|json)", re.I)


def _sidecars(members: Members, images: Sequence[str], others: Collection[str], ending: str) -> list[bytes]:
    contents = []
    for image in progress(images, desc=f"reading {ending} files", unit=" files"):
        names = (os.path.splitext(image)[0] + ending, sample_key(image) + ending)
        if (name := next((name for name in names if name in others), None)) is None:
            raise UserError(f"{members.root / image} has no {ending} file beside it, as the other images have.")
        contents.append(members.read(name))
    return contents


def _json_fields(members: Members, images: Sequence[str], others: Collection[str]) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = defaultdict(lambda: [None] * len(images))
    for index, content in enumerate(_sidecars(members, images, others, ".json")):
        try:
            record = dict(json.loads(content))
        except (ValueError, TypeError):
            raise UserError(f"The .json file beside {members.root / images[index]} is not a JSON object.") from None
        for key, value in record.items():
            fields[key][index] = value
    return dict(fields)


def catalogue_of(members: Members, images: Sequence[str], others: Collection[str], config: ReadConfig) -> Catalogue:
    """The `Catalogue` of a folder or archive. `images` and `others` name its image files and its other files."""
    # A label file lies in the folder that holds all of the images, or above it.
    shared = shared_folder(images).split("/")[:-1]
    folders = ["".join(f"{part}/" for part in shared[:depth]) for depth in range(len(shared) + 1)]
    if config.split:
        inside = top_folders([name.removeprefix(folders[-1]) for name in images])
        folders += [f"{folders[-1]}{name}/" for name in inside if name == config.split or is_split(name, config.split)]
    beside = [name for name in others if name[: name.rfind("/") + 1] in folders]
    known = set(others)

    def read_file(name: str) -> LabelTable:
        return read_table(members.read(name), members.root / name, images, config.image_column)

    def table() -> LabelTable | None:
        name = next((name for each in _STANDARD_FILES for name in beside if os.path.basename(name) == each), None)
        return read_file(name) if name else None

    def has_json(image: str) -> bool:
        return sample_key(image) + ".json" in known

    def sidecars(has_class_folders: bool) -> LabelTable | None:
        asks_for_json = config.label_column not in (None, "cls") and any(map(has_json, images))
        if not asks_for_json and any(name.endswith(".cls") for name in others):
            labels = [content.decode(errors="replace") for content in _sidecars(members, images, known, ".cls")]
            return LabelTable(members.root, {"cls": labels})
        if not has_class_folders and all(map(has_json, images[:: len(images) // 8 + 1])):
            return LabelTable(members.root / "*.json", _json_fields(members, images, known), beats_folders=False)
        return None

    tables = [name for name in beside if _LABEL_FILE.fullmatch(os.path.basename(name)) and "submission" not in name]
    possible = min(tables, key=lambda name: split_named_by(name) != (config.split or "train"), default=None)
    return Catalogue(
        members.root, images, table, sidecars, known, members.tops_are_archives, possible, read_file, members.excluded
    )
