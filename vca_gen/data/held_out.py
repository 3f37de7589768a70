"""--val-share: which of a set's pictures are held out. The choice does not depend on a run's seed."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.dataset import Dataset
from vca_gen.data.images import BrokenImage, to_array
from vca_gen.data.likeness.groups import groups_of
from vca_gen.data.likeness.search import THUMBNAIL_SIDE, thumbnails
from vca_gen.models.autoencoders.base import to_bytes
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.image_size import sides_of

# In a larger set only equal files are grouped, since the search would take longer than many runs.
_MOST_PICTURES_SEARCHED = 100_000
_BATCH, _READERS = 64, 4
# Latents lie within about this many times the range of pixels.
_RANGE_OF_LATENTS = 3


def _shuffled(count: int) -> np.ndarray:
    return torch.randperm(count, generator=generator_for("val share")).numpy()


def at_random(count: int, share: float) -> np.ndarray:
    """True for the examples that a run holds out if its checkpoint records no split by class."""
    return _shuffled(count).argsort() < round(share * count)


def _thumbnails(whole: Dataset) -> Tensor:
    """Of each example's centre square. Where a cache's pictures are gone, its latents stand in for them."""
    has_images = all(part.has_images(None) for part in whole.by_shape)
    sizes = (sides_of(part.image_size) if has_images else part.shape[1:] for part in whole.by_shape)
    side = min(THUMBNAIL_SIDE, *(min(each) for each in sizes))

    def of_a_file(part: Dataset, index: int) -> np.ndarray:
        source, place = part.file_of(index)
        with suppress(BrokenImage):  # Training reports it.
            return to_array(source.open(place, 2 * side), side, part.picture_channels)
        return np.zeros((part.picture_channels, side, side), np.uint8)

    def load(job: tuple[Dataset, list[int]]) -> Tensor:
        part, indices = job
        if has_images and part.decodes_files(with_images=True):
            return torch.from_numpy(np.stack([of_a_file(part, index) for index in indices]))
        if has_images:
            return thumbnails(part.images_of(indices, [False] * len(indices)), side)
        means = part.read_batch(indices, [False] * len(indices))[0].chunk(2, dim=1)[0]
        return thumbnails(to_bytes(means if part.vae == PIXELS else means[:, :4] / _RANGE_OF_LATENTS), side)

    jobs = [(part, batch.tolist()) for part in whole.by_shape for batch in torch.arange(len(part)).split(_BATCH)]
    return torch.cat(list(progress(prefetch(load, jobs, _READERS), total=len(jobs), desc="choosing held-out pictures")))


def _quotas(counts: np.ndarray, total: int) -> np.ndarray:
    """Shares `total` out between classes of those sizes, by the largest remainder. Each keeps a picture to train on."""
    exact = counts * total / counts.sum()
    quotas = np.minimum(exact.astype(int), (counts - 1).clip(min=0))
    by_remainder = np.argsort(quotas - exact, kind="stable")
    quotas[by_remainder[(quotas < counts - 1)[by_remainder]][: total - quotas.sum()]] += 1
    return quotas


def _whole_groups(candidates: list[int], groups: np.ndarray, labels: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Takes the candidates' groups in turn until each class has its quota. A group may take a class a little past
    that, but one that is a large part of its class stays."""
    counts, taken = np.bincount(labels), np.zeros_like(quotas)
    most = np.maximum(quotas, np.minimum(counts // 2, 2 * quotas + 8))
    members = defaultdict(list)
    for index in np.flatnonzero(np.isin(groups, groups[candidates])).tolist():
        members[groups[index]].append(index)
    is_held_out = np.zeros(len(labels), bool)
    for index in candidates:
        classes, added = np.unique(labels[members[groups[index]]], return_counts=True)
        is_wanted = taken[labels[index]] < quotas[labels[index]] and not is_held_out[index]
        if is_wanted and (taken[classes] + added <= most[classes]).all():
            is_held_out[members[groups[index]]] = True
            taken[classes] += added
    return is_held_out


def by_class_and_group(whole: Dataset, share: float, device: torch.device) -> np.ndarray:
    """True for about that share of each class, in whole groups of near-duplicates. No class is held out entirely, so
    a set whose classes have one picture each gets none."""
    count, total = len(whole), round(share * len(whole))
    if not 0 < total < count:
        raise UserError(f"--val-share {share:g} of {count:,} examples is {total}. Both parts need at least one.")
    labels = torch.cat([part.read_labels() for part in whole.by_shape]).numpy()
    quotas, candidates = _quotas(np.bincount(labels), total), []
    still_wanted = np.where(quotas, quotas + quotas // 4 + 4, 0)  # Some candidates' groups will be too large.
    for index in _shuffled(count).tolist():
        if still_wanted[labels[index]]:
            still_wanted[labels[index]] -= 1
            candidates.append(index)

    digests = whole.picture_digests()
    files = np.arange(count) if digests is None else np.unique(digests, return_inverse=True)[1]
    if candidates and count <= _MOST_PICTURES_SEARCHED:
        one_of_each_file = np.unique(files, return_index=True)[1]
        groups = groups_of(_thumbnails(whole)[one_of_each_file], np.unique(files[candidates]).tolist(), device)[files]
        if (is_held_out := _whole_groups(candidates, groups, labels, quotas)).any():
            return is_held_out
    # Where every class is one large group, the held-out loss still has a use. Scores leave out near-duplicates.
    return _whole_groups(candidates, files, labels, quotas)
