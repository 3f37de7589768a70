"""Finds what tools have left among a set's pictures: their own folders beside the classes, and placeholders."""

import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vca_gen.data.survey.parts import Inventory, Part, some_of
from vca_gen.runtime.storage.outputs import is_own

_SIZES_READ, _FEWEST_PLACEHOLDERS = 64, 10
# The factor by which a stray picture's side or aspect ratio lies outside those of nearly all others.
_FAR_OFF = 2.8


class StrayFolders:
    """Sets each top folder against a typical class."""

    def __init__(self, files: Inventory) -> None:
        self.files, by_top = files, files.by_top
        self._usual_size = statistics.median_low(len(by_top[top]) for top in files.tops)
        self._usual_depth = statistics.median_low(files.paths[own[0]].count("/") for top, own in by_top.items() if top)
        common = [index for index, top in enumerate(files.tops) if 4 * len(by_top[top]) > self._usual_size]
        self._usual_shapes = self._shapes(common)

    def _shapes(self, indices: Sequence[int]) -> np.ndarray:
        """(pictures, 2): for some of them, the short side, and the long side over it."""
        sides = filter(None, map(self.files.source.sides, some_of(indices, _SIZES_READ)))
        return np.array([(min(each), max(each) / min(each)) for each in sides]).reshape(-1, 2)

    def _are_ours(self, indices: Sequence[int]) -> bool:
        source = self.files.source
        return all(is_own(source.root / source.files[index], "picture") for index in some_of(indices))

    def _has_other_shapes(self, part: Part) -> bool:
        sides, ratios = self._shapes(part.indices).T
        if not (len(sides) and len(self._usual_shapes)):
            return False
        (least_side, _), (largest_side, largest_ratio) = np.quantile(self._usual_shapes, [0.02, 0.98], axis=0)
        is_far_off = (sides * _FAR_OFF <= least_side) | (ratios >= largest_ratio * _FAR_OFF)
        if len(part.indices) <= 2:  # Any more may be a rare class from a better camera.
            is_far_off |= sides >= largest_side * _FAR_OFF
        return bool(is_far_off.all())

    def finding(self, part: Part) -> str | None:
        """Why a top folder is no class, if it is not."""
        another = next(indices for indices in self.files.by_top.values() if indices is not part.indices)
        if self._are_ours(part.indices) and not self._are_ours(another):
            return "were drawn by vca-gen"
        depth = min(self.files.paths[index].count("/") for index in part.indices)
        if 2 * len(part.indices) <= self._usual_size and depth >= self._usual_depth + 2:
            return "are few, and lie far deeper in folders than the pictures of the other classes"
        if 4 * len(part.indices) <= self._usual_size and self._has_other_shapes(part):
            return "are few, and unlike the pictures of the other classes in size or shape"
        return None


def placeholders(files: Inventory) -> list[int]:
    """The copies of one flat picture among photographs, which a download has left for those that were gone."""
    digests = files.source.digests
    counts = Counter(digests.tolist())
    ((digest, count),) = counts.most_common(1)
    if count < max(_FEWEST_PLACEHOLDERS, len(digests) // 100) or 2 * len(counts) < len(digests):
        return []

    def is_flat(index: int) -> bool:
        return bool((look := files.look(index)) and look.is_flat)

    copies, others = np.flatnonzero(digests == digest).tolist(), np.flatnonzero(digests != digest).tolist()
    return copies if is_flat(copies[0]) and not any(map(is_flat, some_of(others))) else []
