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
    is_shown = torch.ones(len(thumbnails), dtype=torch.bool)
    for _ in range(_LONGEST_CHAIN):
        if not queries:
            break
        chunks = [
            (images[is_shown[own]], own[is_shown[own]]) for images, own in in_chunks(thumbnails) if is_shown[own].any()
        ]
        found = nearest_pictures(
            thumbnails[queries], progress(chunks, desc="looking for near-duplicates"), device, _NEIGHBOURS
        )
        rows, columns = (found.ratios < ratio).nonzero(as_tuple=True)
        pairs = zip(rows.tolist(), found.places[rows, columns].tolist(), strict=True)
        joined = {partner for row, partner in pairs if groups.merge(queries[row], partner)}
        searched.update(queries)
        # From now on one picture stands for a group's searched ones, or a long burst would fill every list of matches.
        is_shown[sorted(searched)] = False
        is_shown[sorted({groups[index] for index in searched})] = True
        queries = sorted((joined - searched) | {groups[index] for index in joined})
    return np.array([groups[index] for index in range(len(thumbnails))])


def first_versions(thumbnails: Tensor, device: torch.device) -> Tensor:
    """True for each picture that is not just another version of an earlier one, as at another JPEG quality."""
    groups = groups_of(thumbnails, range(len(thumbnails)), device, _VERSION_RATIO)
    is_first = torch.zeros(len(thumbnails), dtype=torch.bool)
    is_first[np.unique(groups, return_index=True)[1]] = True
    return is_first
