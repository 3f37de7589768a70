"""Finds images that copy a training image, by the ratio of pixel distances of Gu et al. (arXiv 2310.02664).

Distances are the root mean square of the differences between thumbnails, in grey levels.
"""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.runtime.devices import tf32
from vca_gen.runtime.storage.fingerprints import digest_bytes

COPY_RATIO, THUMBNAIL_SIDE = 1 / 3, 32
_QUERIES_A_STRIP = 1024
# So many neighbours' distances are kept for each query. The first few also keep their images, to be tried shifted.
_NEIGHBOURS, _SHIFTED_NEIGHBOURS = 16, 3
# Training images this close are one picture saved twice.
_DUPLICATE_LEVELS = 3.0
# Neighbours this close, with the next one twice as far, are versions of one picture, as at several JPEG qualities.
_VERSION_LEVELS = 24.0


def thumbnails(images: Tensor, square: int | None = None) -> Tensor:
    """uint8 (batch, channels, height, width) as RGB, averaged down to at most `THUMBNAIL_SIDE` on each side.

    With `square`, they are the thumbnails of the centre squares, as if those had that side.
    """
    height, width = images.shape[2:]
    if square:
        side = min(height, width)
        images = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
        height = width = square
    sides = min(height, THUMBNAIL_SIDE), min(width, THUMBNAIL_SIDE)
    return F.adaptive_avg_pool2d(images.float(), sides).round().byte().expand(-1, 3, -1, -1).contiguous()


def _identities(images: Tensor) -> list[int]:
    """A digest of each image that is the same for its mirror image."""
    pairs = zip(images.numpy(), images.flip(-1).numpy(), strict=True)
    return [digest_bytes(min(one.tobytes(), other.tobytes())) for one, other in pairs]


def _vectors(images: Tensor) -> Tensor:
    return images.flatten(1).float().sub_(128)


def _distances_when_aligned(queries: Tensor, images: Tensor) -> Tensor:
    """(queries, neighbours): the least distance under any shift of up to a sixteenth of a side, where the two overlap.

    `queries` is (queries, channels, height, width), and `images` has each one's neighbours as its second axis.
    """
    ours, theirs = queries[:, None].float(), images.float()
    height, width = queries.shape[2:]
    errors = []
    for down, across in itertools.product(*(range(-(side // 16), side // 16 + 1) for side in (height, width))):
        rows, columns = height - abs(down), width - abs(across)
        moved = ours.narrow(3, max(0, down), rows).narrow(4, max(0, across), columns)
        fixed = theirs.narrow(3, max(0, -down), rows).narrow(4, max(0, -across), columns)
        errors.append((moved - fixed).square_().mean((2, 3, 4)))
    return torch.stack(errors).amin(0).sqrt()


def _ratios(distances: Tensor) -> Tensor:
    """Each query's least distance over that of the next other picture, from its sorted (queries, neighbours)."""
    nearer, further = distances[:, :-1], distances[:, 1:]
    is_last_version = (nearer <= _VERSION_LEVELS) & (further > 2 * nearer) & further.isfinite()
    second = torch.maximum(distances[:, 1], further.where(is_last_version, 0).amax(1))
    # Where every neighbour is a duplicate, a copy is an image that is as close as they are to each other.
    all_alike = distances.nan_to_num(posinf=0).amax(1) <= 2 * _DUPLICATE_LEVELS
    second = second.where(second.isfinite() & ~all_alike, _DUPLICATE_LEVELS / COPY_RATIO)
    return (distances[:, 0] / second).nan_to_num(nan=0).clamp(max=1)


class Matches(NamedTuple):
    """Each query's nearest training image."""

    ratios: Tensor
    """The distance to it, over the distance to the next training image that is no version of it."""
    places: Tensor
    """Its place in the stream of training images."""
    images: Tensor
    """Its thumbnail, flipped where that brings it nearer."""

    @property
    def share_of_copies(self) -> float:
        return (self.ratios < COPY_RATIO).double().mean().item()


class NearestImages:
    """Searches a stream of training thumbnails, and their mirror images, for the nearest to each query.

    Its memory follows the number of queries. The stream adds only a digest for each image.

    Args:
        queries: uint8 thumbnails, as (images, channels, height, width).
        leaves_itself_out: Whether the queries are training images, which must find neither themselves nor a duplicate.
    """

    def __init__(self, queries: Tensor, device: torch.device, leaves_itself_out: bool = False) -> None:
        self._queries, self._leaves_itself_out = queries.to(device), leaves_itself_out
        self._streamed = 0
        self._seen: set[int] = set()
        count = len(queries)
        self._distances = torch.full((count, _NEIGHBOURS), torch.inf, device=device)
        self._places = torch.zeros(count, _SHIFTED_NEIGHBOURS, dtype=torch.long, device=device)
        self._images = torch.zeros(count, _SHIFTED_NEIGHBOURS, *queries.shape[1:], dtype=torch.uint8, device=device)

    def _strips(self) -> list[slice]:
        return [slice(start, start + _QUERIES_A_STRIP) for start in range(0, len(self._queries), _QUERIES_A_STRIP)]

    def add(self, images: Tensor) -> None:
        """Takes the next thumbnails of the training set."""
        fresh = []
        for index, identity in enumerate(_identities(images)):
            if identity not in self._seen:
                fresh.append(index)
                self._seen.add(identity)
        device, first = self._queries.device, self._streamed
        self._streamed += len(images)
        if fresh:
            views = torch.stack([images[fresh], images[fresh].flip(-1)]).to(device)
            vectors, places = _vectors(views.flatten(0, 1)), first + torch.tensor(fresh, device=device)
            for rows in self._strips():
                self._merge(rows, views, vectors, places)

    def _merge(self, rows: slice, views: Tensor, vectors: Tensor, places: Tensor) -> None:
        """Merges new images, as (2 flips, images, channels, height, width), into those queries' sorted neighbours."""
        with tf32(False):
            both = torch.cdist(_vectors(self._queries[rows]), vectors) / vectors.shape[1] ** 0.5
        distances, flips = both.unflatten(1, (2, -1)).min(1)
        if self._leaves_itself_out:
            distances.masked_fill_(distances <= _DUPLICATE_LEVELS, torch.inf)
        nearest = torch.cat([self._distances[rows], distances], dim=1).topk(_NEIGHBOURS, largest=False)
        self._distances[rows], order = nearest.values, nearest.indices[:, :_SHIFTED_NEIGHBOURS]
        is_new, each = order >= _NEIGHBOURS, torch.arange(len(order), device=order.device)[:, None]
        old, new = order.clamp(max=_SHIFTED_NEIGHBOURS - 1), (order - _NEIGHBOURS).clamp(min=0)
        self._places[rows] = torch.where(is_new, places[new], self._places[rows][each, old])
        found = views[flips[each, new], new]
        self._images[rows] = torch.where(is_new[..., None, None, None], found, self._images[rows][each, old])

    def _matches_of(self, rows: slice) -> Matches:
        images, (first, rest) = self._images[rows], self._distances[rows].tensor_split([_SHIFTED_NEIGHBOURS], dim=1)
        aligned = _distances_when_aligned(self._queries[rows], images).where(first.isfinite(), torch.inf)
        each, nearest = torch.arange(len(images), device=images.device), aligned.argmin(1)
        ratios = _ratios(torch.cat([aligned, rest], dim=1).sort().values)
        return Matches(ratios.cpu(), self._places[rows][each, nearest].cpu(), images[each, nearest].cpu())

    def matches(self) -> Matches:
        return Matches(*map(torch.cat, zip(*map(self._matches_of, self._strips()), strict=True)))
