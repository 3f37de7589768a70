"""Groups of near-duplicates, such as one picture saved twice or the shots of a burst."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from vca_gen.data.likeness.search import ALIKE_RATIO, in_chunks, nearest_pictures
from vca_gen.runtime.progress import progress

_NEIGHBOURS, _LONGEST_CHAIN = 8, 6
# Below this ratio two pictures are one, saved in two ways.
_VERSION_RATIO = 0.25


def groups_of(
    thumbnails: Tensor, wanted: Sequence[int], device: torch.device, ratio: float = ALIKE_RATIO
) -> np.ndarray:
    """A group's number for each of the uint8 (pictures, channels, height, width). Pictures that are alike, or are
    linked by a short chain of such, share one. Only the groups of the `wanted` pictures are complete."""
    groups, searched, queries = DisjointSet(range(len(thumbnails))), set(), list(wanted)
    for _ in range(_LONGEST_CHAIN):
        if not queries:
            break
        chunks = progress(list(in_chunks(thumbnails)), desc="looking for near-duplicates")
        found = nearest_pictures(thumbnails[queries], chunks, device, _NEIGHBOURS)
        rows, columns = (found.ratios < ratio).nonzero(as_tuple=True)
        partners = found.places[rows, columns].tolist()
        for row, partner in zip(rows.tolist(), partners, strict=True):
            groups.merge(queries[row], partner)
        searched.update(queries)
        queries = sorted(set(partners) - searched)
    return np.array([groups[index] for index in range(len(thumbnails))])


def first_versions(thumbnails: Tensor, device: torch.device) -> Tensor:
    """True for each picture that is not just another version of an earlier one, as at another JPEG quality."""
    groups = groups_of(thumbnails, range(len(thumbnails)), device, _VERSION_RATIO)
    is_first = torch.zeros(len(thumbnails), dtype=torch.bool)
    is_first[np.unique(groups, return_index=True)[1]] = True
    return is_first
