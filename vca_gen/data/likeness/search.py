"""The search for each picture's nearest pictures in a set, by their pixels.

A picture's ratio is its distance to a near picture, over its distance to the set's other pictures of its kind (Gu et
al., arXiv 2310.02664; Carlini et al., arXiv 2301.13188). Distances are the root mean square of the differences between
thumbnails, in grey levels.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.runtime.devices import tf32

THUMBNAIL_SIDE = 32
COPY_RATIO, ALIKE_RATIO = 0.4, 0.5
"""A picture is a copy of another below the first ratio, and like it below the second."""
_QUERIES_A_STRIP = 1024
# So many neighbours' distances are kept for each query, and the one at the second place is the ratio's usual divisor.
_NEIGHBOURS, _USUAL_NEIGHBOUR = 64, 12
# Pictures within the first distance are one picture saved twice, and within the second they are equal.
_DUPLICATE_LEVELS, _ROUNDING_LEVELS = 3.0, 0.5
# Neighbours this close, with the next one twice as far, are versions of one picture, as at several JPEG qualities.
_VERSION_LEVELS = 24.0
# A picture is like another only if it has that one's detail too: their difference is under this share of its contrast.
# Otherwise its ratio is squeezed into the range above the second figure.
_SHARE_OF_CONTRAST, _RATIO_OF_STRANGERS = 0.6, 0.625
# A match is in place unless a shift takes away more than this share of its distance.
_GAIN_OF_A_SHIFT = 0.1
_LUMA = (0.299, 0.587, 0.114)


def thumbnails(images: Tensor, square: int | None = None, side: int = THUMBNAIL_SIDE) -> Tensor:
    """uint8 (batch, channels, height, width) on the CPU, averaged down to at most `side` each way.

    With `square`, they are the thumbnails of the centre squares, as if those had that side.
    """
    height, width = images.shape[2:]
    if square:
        short = min(height, width)
        images = images.narrow(2, (height - short) // 2, short).narrow(3, (width - short) // 2, short)
        height = width = square
    return F.adaptive_avg_pool2d(images.cpu().float(), (min(height, side), min(width, side))).round().byte()


def with_channels(images: Tensor, channels: int) -> Tensor:
    if images.shape[1] > channels:
        return (images * torch.tensor(_LUMA)[:, None, None]).sum(1, keepdim=True).round().byte()
    return images.expand(-1, channels, -1, -1)


def _vectors(images: Tensor) -> Tensor:
    return images.flatten(1).float().sub_(128)


def shifts_tried(height: int, width: int) -> list[tuple[int, ...]]:
    """Each shift, down and across, of up to a sixteenth of a side."""
    return list(itertools.product(*(range(-(side // 16), side // 16 + 1) for side in (height, width))))


def _distances_under_shifts(queries: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """Two (queries, neighbours): the distance as they lie, and the least under any shift, where the two overlap.

    `queries` is (queries, channels, height, width), and `images` has each one's neighbours as its second axis.
    """
    ours, theirs = queries[:, None].float(), images.float()
    height, width = queries.shape[2:]
    errors = {}
    for down, across in shifts_tried(height, width):
        rows, columns = height - abs(down), width - abs(across)
        moved = ours.narrow(3, max(0, down), rows).narrow(4, max(0, across), columns)
        fixed = theirs.narrow(3, max(0, -down), rows).narrow(4, max(0, -across), columns)
        errors[down, across] = (moved - fixed).square_().mean((2, 3, 4))
    return errors[0, 0].sqrt(), torch.stack(list(errors.values())).amin(0).sqrt()


def _divisors(distances: Tensor) -> Tensor:
    """Each query's distance to other pictures than its nearest, from its sorted (queries, neighbours). It passes over
    that one's versions and the shots of its burst, which would otherwise hide a copy."""
    found = distances.isfinite().sum(1, keepdim=True)
    usual = distances.gather(1, (found // 4).clamp(1, _USUAL_NEIGHBOUR))[:, 0]
    nearer, further = distances[:, :-1], distances[:, 1:]
    is_last_version = (nearer <= _VERSION_LEVELS) & (further > 2 * nearer) & further.isfinite()
    divisors = torch.maximum(usual, further.where(is_last_version, 0).amax(1))
    # Where every neighbour is a duplicate, a copy is a picture that is as close as they are to each other.
    return divisors.nan_to_num(posinf=0).clamp(min=3 * _DUPLICATE_LEVELS)


class Matches(NamedTuple):
    """Each query's nearest pictures of the set. The first three are (queries, neighbours), with the nearest first."""

    ratios: Tensor
    """They are never low for a picture whose detail the query lacks."""
    places: Tensor
    """Their numbers in the set."""
    is_in_place: Tensor
    """Whether the match needs no shift."""
    images: Tensor
    """The thumbnail of the nearest, mirrored where that brings it nearer."""
    is_version: Tensor
    """Whether the nearest is just the query saved again."""
    has_an_equal: Tensor
    """For a query that is left out of its own search: whether an equal picture was left out with it."""

    @property
    def is_copy(self) -> Tensor:
        return self.ratios[:, 0] < COPY_RATIO

    @property
    def share_of_copies(self) -> float:
        return self.is_copy.double().mean().item()

    def only(self, chosen: Tensor) -> "Matches":
        return Matches(*(each[chosen] for each in self))


class _Search:
    """The nearest pictures so far. The first `kept` also keep their thumbnails, to be tried shifted at the end."""

    def __init__(self, queries: Tensor, kept: int, leaves_itself_out: bool) -> None:
        self._queries, self._kept, self._leaves_itself_out = queries, kept, leaves_itself_out
        count, device = len(queries), queries.device
        self._distances = torch.full((count, _NEIGHBOURS), torch.inf, device=device)
        self._places = torch.zeros(count, kept, dtype=torch.long, device=device)
        self._left_out = torch.zeros(count, dtype=torch.long, device=device)
        self._images = torch.zeros(count, kept, *queries.shape[1:], dtype=torch.uint8, device=device)

    def merge(self, views: Tensor, vectors: Tensor, places: Tensor) -> None:
        """Takes new pictures, as (2 flips, pictures, channels, height, width), and as a vector for each view."""
        with tf32(False):
            both = torch.cdist(_vectors(self._queries), vectors) / vectors.shape[1] ** 0.5
        distances, flips = both.unflatten(1, (2, -1)).min(1)
        if self._leaves_itself_out:
            self._left_out += (distances <= _ROUNDING_LEVELS).sum(1)
            distances.masked_fill_(distances <= _ROUNDING_LEVELS, torch.inf)
        nearest = torch.cat([self._distances, distances], dim=1).topk(_NEIGHBOURS, largest=False)
        self._distances, order = nearest.values, nearest.indices[:, : self._kept]
        is_new, each = order >= _NEIGHBOURS, torch.arange(len(order), device=order.device)[:, None]
        old, new = order.clamp(max=self._kept - 1), (order - _NEIGHBOURS).clamp(min=0)
        self._places = torch.where(is_new, places[new], self._places[each, old])
        self._images = torch.where(is_new[..., None, None, None], views[flips[each, new], new], self._images[each, old])

    def matches(self) -> Matches:
        in_place, shifted = _distances_under_shifts(self._queries, self._images)
        contrast = self._images.float().flatten(3).var(3, correction=0).mean(2).sqrt()
        has_the_detail = shifted <= (_SHARE_OF_CONTRAST * contrast).clamp(min=_ROUNDING_LEVELS)
        is_found = self._distances[:, : self._kept].isfinite()
        ratios = shifted / _divisors(self._distances)[:, None]
        of_strangers = _RATIO_OF_STRANGERS + (1 - _RATIO_OF_STRANGERS) * ratios
        ratios = ratios.where(has_the_detail, of_strangers).clamp(max=1).where(is_found, 1)
        ratios, order = ratios.sort(dim=1, stable=True)
        is_in_place = shifted >= (1 - _GAIN_OF_A_SHIFT) * in_place
        nearest = self._images[torch.arange(len(order), device=order.device), order[:, 0]]
        is_version = self._distances[:, 0] <= _DUPLICATE_LEVELS
        found = (
            ratios,
            self._places.gather(1, order),
            is_in_place.gather(1, order),
            nearest,
            is_version,
            self._left_out > 1,
        )
        return Matches(*(each.cpu() for each in found))


def nearest_pictures(
    queries: Tensor,
    chunks: Iterable[tuple[Tensor, Tensor]],
    device: torch.device,
    neighbours: int = 3,
    leaves_itself_out: bool = False,
) -> Matches:
    """Searches a set, and its mirror images. The time follows the set's size, and the memory the number of queries.

    Args:
        queries: uint8 thumbnails, as (pictures, channels, height, width).
        chunks: The set's thumbnails, each chunk with its pictures' numbers. They lose their colour for grey queries.
        neighbours: How many matches each query gets.
        leaves_itself_out: Whether the queries are of the set, and must find neither themselves nor an equal picture.
    """
    strips = [_Search(strip.to(device), neighbours, leaves_itself_out) for strip in queries.split(_QUERIES_A_STRIP)]
    for images, places in chunks:
        images = with_channels(images, queries.shape[1]).to(device)
        views = torch.stack([images, images.flip(-1)])
        vectors = _vectors(views.flatten(0, 1))
        for strip in strips:
            strip.merge(views, vectors, places.to(device))
    return Matches(*map(torch.cat, zip(*(strip.matches() for strip in strips), strict=True)))


def in_chunks(images: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Thumbnails that are all in memory, as `nearest_pictures` takes a set."""
    return zip(images.split(2048), torch.arange(len(images)).split(2048), strict=True)
