"""Finds the labels of a tree of images that does not keep its classes as folders."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vca_gen.data.label_files import Labelling, NoLabelColumn, labelling_of, labels_from, rows_of
from vca_gen.data.members import Members
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import user_path

log = logging.getLogger(__name__)
NO_LABELS = "none"
_STANDARD_FILES = ("dataset.json", "metadata.csv", "metadata.jsonl")
_LABEL_FILE = re.compile(r"[^/]*\.(csv|tsv|jsonl)|[^/]*(label|class|annotation|ground_truth)[^/]*\.(txt|json)", re.I)


def _from_file(content: bytes, where: Path, images: Sequence[str]) -> Labelling:
    rows = rows_of(content, where.suffix.lower(), where)
    return Labelling(np.zeros(len(images), int), ["0"], False) if rows is None else labels_from(rows, images, where)


def _from_sidecars(members: Members, images: Sequence[str], sidecars: set[str]) -> Labelling:
    """WebDataset's way: the files of one sample share their name up to its first dot."""
    values = []
    for image in images:
        folder, name = os.path.split(image)
        if (sidecar := os.path.join(folder, f"{name.partition('.')[0]}.cls")) not in sidecars:
            raise UserError(f"{members.root / image} has no .cls file beside it, as the other images have.")
        values.append(members.read(sidecar).decode(errors="replace"))
    return labelling_of(values, images, members.root)


def stated_labels(
    members: Members, images: Sequence[str], others: Sequence[str], asked: str | None
) -> Labelling | None:
    """From --labels, a standard file or .cls files. None where the folders are to say."""
    if asked:
        path = user_path(asked)
        if asked.lower() != NO_LABELS and not path.is_file():
            raise UserError(f"The label file {path} does not exist.")
        return None if asked.lower() == NO_LABELS else _from_file(path.read_bytes(), path, images)
    flat = not any("/" in image for image in images)
    for name in (name for name in _STANDARD_FILES if name in others):
        try:
            return _from_file(members.read(name), members.root / name, images)
        except NoLabelColumn as error:
            if flat:
                raise UserError(f"{error} To go without labels, pass --labels none.") from None
    if sidecars := {name for name in others if name.endswith(".cls")}:
        return _from_sidecars(members, images, sidecars)
    for name in filter(_LABEL_FILE.fullmatch, others):
        if flat:
            raise UserError(
                f"{members.root / name} may hold these images' labels. Pass it as --labels (or --val-labels), or pass "
                "--labels none to take them as one class."
            )
        log.warning("The classes come from the folders, not from %s. --labels would read it.", members.root / name)
    return None
