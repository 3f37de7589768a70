"""Finds images that copy a training image, by the ratio of pixel distances of Gu et al. (arXiv 2310.02664)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.runtime.devices import tf32
from vca_gen.runtime.fingerprints import digest_bytes

COPY_RATIO, THUMBNAIL_SIDE = 1 / 3, 32
_NEIGHBOURS, _QUERIES_A_STRIP = 4, 1024
# Training images this close, as the root mean square of their grey levels, are one picture saved twice.
_DUPLICATE_LEVELS = 3.0


def thumbnails(images: Tensor) -> Tensor:
    """uint8 (batch, channels, height, width) as RGB, averaged down to at most `THUMBNAIL_SIDE` on each side."""
    sides = [min(side, THUMBNAIL_SIDE) for side in images.shape[2:]]
    return F.adaptive_avg_pool2d(images.float(), (sides[0], sides[1])).round().byte().expand(-1, 3, -1, -1).contiguous()


def _identities(images: Tensor) -> Tensor:
    """A digest of each image that is the same for its mirror image."""
    pairs = zip(images.numpy(), images.flip(-1).numpy(), strict=True)
    return torch.tensor([digest_bytes(min(one.tobytes(), other.tobytes())) for one, other in pairs], dtype=torch.int64)


def _vectors(images: Tensor) -> Tensor:
    return images.flatten(1).float().sub_(128)


class Matches(NamedTuple):
    """Each query's nearest training image."""

    ratios: Tensor
    """The distance to it, over the distance to the next training image that is no duplicate of it."""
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
        leaves_itself_out: Whether the queries are training images, which must not find themselves.
    """

    def __init__(self, queries: Tensor, device: torch.device, leaves_itself_out: bool = False) -> None:
        self._queries, self._streamed = queries.to(device), 0
        self._own = _identities(queries).to(device) if leaves_itself_out else None
        self._seen: set[int] = set()
        self._distances = torch.full((len(queries), _NEIGHBOURS), torch.inf, device=device)
        self._places = torch.zeros(len(queries), _NEIGHBOURS, dtype=torch.long, device=device)
        self._images = torch.zeros(len(queries), _NEIGHBOURS, *queries.shape[1:], dtype=torch.uint8, device=device)

    def add(self, images: Tensor) -> None:
        """Takes the next thumbnails of the training set."""
        identities, fresh = _identities(images), []
        for index, identity in enumerate(identities.tolist()):
            if identity not in self._seen:
                fresh.append(index)
                self._seen.add(identity)
        device, first = self._queries.device, self._streamed
        self._streamed += len(images)
        if not fresh:
            return
        views = torch.stack([images[fresh], images[fresh].flip(-1)]).to(device)
        places, identities = first + torch.tensor(fresh, device=device), identities[fresh].to(device)
        vectors = _vectors(views.flatten(0, 1))
        lengths = vectors.square().sum(1)
        for start in range(0, len(self._queries), _QUERIES_A_STRIP):
            rows = slice(start, start + _QUERIES_A_STRIP)
            with tf32(False):  # A query's own length is the same for all of its candidates, so it is left out.
                both = torch.addmm(lengths, _vectors(self._queries[rows]), vectors.T, alpha=-2)
            distances, flips = both.unflatten(1, (2, -1)).min(1)
            if self._own is not None:
                distances.masked_fill_(self._own[rows, None] == identities, torch.inf)
            nearest = distances.topk(min(_NEIGHBOURS, len(fresh)), largest=False)
            for distance, column in zip(nearest.values.T, nearest.indices.T, strict=True):
                worst, slots = self._distances[rows].max(1)
                better = (distance < worst).nonzero()[:, 0]
                at, column = (start + better, slots[better]), column[better]
                self._distances[at], self._places[at] = distance[better], places[column]
                self._images[at] = views[flips[better, column], column]

    def _matches_of(self, rows: slice) -> Matches:
        images, found = self._images[rows], self._distances[rows].isfinite()
        vectors, each = images.flatten(2).float(), torch.arange(len(images), device=images.device)
        distances = (vectors - self._queries[rows].flatten(1)[:, None]).norm(dim=2).where(found, torch.inf)
        if self._own is not None:  # A query's own duplicates are left out with it.
            distances = distances.where(distances > _DUPLICATE_LEVELS * vectors.shape[2] ** 0.5, torch.inf)
        least, nearest = distances.min(1)
        levels = (vectors - vectors[each, nearest][:, None]).square().mean(2).sqrt()
        second = distances.where(levels > _DUPLICATE_LEVELS, torch.inf).min(1).values
        # Where all that were kept are duplicates, a copy is an image that is as close as they are to each other.
        second = second.where(second.isfinite(), _DUPLICATE_LEVELS * vectors.shape[2] ** 0.5 / COPY_RATIO)
        return Matches(
            (least / second).nan_to_num(posinf=1).cpu(),
            self._places[rows][each, nearest].cpu(),
            images[each, nearest].cpu(),
        )

    def matches(self) -> Matches:
        starts = range(0, len(self._queries), _QUERIES_A_STRIP)
        strips = [self._matches_of(slice(start, start + _QUERIES_A_STRIP)) for start in starts]
        return Matches(*map(torch.cat, zip(*strips, strict=True)))
