"""The pictures that a run was trained on, as a later job reopens them."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from vca_gen.data.description import CHOOSING_PICTURES, DataDescription
from vca_gen.data.likeness.pictures import Pictures, Shapes
from vca_gen.data.sources.base import ImageSource
from vca_gen.runtime.errors import UserError
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import newest_whole, read_header


class RunPictures(NamedTuple):
    """A run's folder, its pictures, and its stored settings."""

    run: Path
    source: ImageSource
    held_out_digests: list[int]
    settings: dict[str, Any]
    are_as_trained: bool
    """False where a user has asked for another split, or other columns."""

    @classmethod
    def open(cls, run: Path, changes: dict[str, Any], most: float = math.inf) -> Self:
        """Raises if the pictures are gone or changed, or are more than `most`. `changes` are as
        `DataDescription.pictures` takes them."""
        if not run_checkpoints(run):
            raise UserError(f"{run} has no checkpoint that says what it was trained on.")
        header = newest_whole(run_checkpoints(run), read_header)
        training, count = header["training"], sum(map(sum, header["card"].get("class_counts", {}).values()))
        if count > most:
            raise UserError(f"The run has {count:,} pictures, which would take long to read.")
        data = DataDescription.parse(training["data"])
        source, held_out = data.pictures(changes), data.held_out.digests if data.held_out else []
        is_same = all(changes[name] == data.reading.get(name) for name in changes.keys() & CHOOSING_PICTURES)
        return cls(run, source, held_out, training["settings"], is_same)

    def whole(self, shapes: Shapes) -> Pictures:
        """All of them, cropped to the `shapes`."""
        source = self.source
        return Pictures.of_source(source, shapes.sorted_by_size(len(source), source.all_sides), shapes.is_grey)

    def parts(self, shapes: Shapes) -> tuple[Pictures, Pictures]:
        """Those that were trained on, and those that --val-share held out."""
        source, whole = self.source, self.whole(shapes)
        # A run that was split at random may have trained on one of two equal files.
        also_trained_on = Counter(source.digests.tolist()) - Counter(self.held_out_digests)
        is_held_out = torch.from_numpy(~np.isin(source.digests, list(also_trained_on)))[whole.indices]
        return whole.only(~is_held_out), whole.only(is_held_out)
