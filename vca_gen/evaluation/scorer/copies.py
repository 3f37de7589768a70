"""Whether samples copy training pictures more often than real pictures resemble each other by chance."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.special import bdtrc
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.likeness.pictures import Pictures
from vca_gen.data.likeness.search import COPY_RATIO, Matches, nearest_pictures, shifts_tried, with_channels
from vca_gen.data.likeness.store import ThumbnailStore
from vca_gen.evaluation.scorer.samples import Samples, labels_in_exact_shares
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.sampling.grid import draw_grid

PAIRS_SHOWN = 16
ENOUGH_OF_A_CLASS = 8
"""The samples of a class or a bucket from which it can be told whether that one copies."""
ROUNDS_OF_EXTRAS = 2
"""How often to ask `CopyFinder.extra_labels`."""
_MOST_REAL, _FEWEST_REAL_OF_A_CLASS = 1024, 10
# Each test accuses a model that does not copy this often, at most.
_FALSE_ALARMS = 0.005
# Fresh real pictures also repeat training pictures exactly, about this often in public sets.
_LEAST_CHANCE = 0.005
# A near miss has a ratio of up to this many times a match's.
_NEAR_MISS = 1.25


class Copies(NamedTuple):
    """What the search found among some samples."""

    total: int
    share: float
    """The share of them that match a training picture."""
    real_share: float
    """That share of real pictures. A training picture does not match its own versions."""
    is_copying: bool
    """Whether their matches are more than chance."""
    real_are_held_out: bool
    """Otherwise the real pictures are training pictures, which are compared with the others."""


class CopyReport(NamedTuple):
    """The copies among all of some samples, and among those of each class and of each bucket."""

    whole: Copies
    by_class: dict[int, Copies]
    by_size: dict[ImageSize, Copies]
    matches: Matches

    @property
    def is_copying_anywhere(self) -> bool:
        return any(each.is_copying for each in (self.whole, *self.by_class.values(), *self.by_size.values()))


def _upper_share(hits: Tensor) -> float:
    """The share of true values, plus its standard error."""
    found = int(hits.sum())
    return min(1.0, (found + math.sqrt(found + 1)) / len(hits)) if len(hits) else 0.0


def _in_place(matches: Matches, below: float, least: float = 0) -> Tensor:
    return (matches.is_in_place & (matches.ratios >= least) & (matches.ratios < below)).any(1)


def _tests(samples: Matches, real: Matches) -> list[tuple[Tensor, float]]:
    """For each kind of match: which samples have one, and the share that chance explains.

    Real pictures that match each other when shifted, as overlapping crops do, excuse as many samples. But a set's
    duplicates and bursts also match in place, and would hide any copying. Chance gives more near misses than matches,
    and those give few, so a match in place is excused only as far as there are near misses, or shifted matches.
    """
    ours, theirs = (each.is_copy & ~_in_place(each, COPY_RATIO) for each in (samples, real))
    tests = [(ours, _upper_share(theirs))]
    of_one_shift = _upper_share(theirs) / len(shifts_tried(*real.images.shape[2:]))
    for ratio in (COPY_RATIO, COPY_RATIO / 2):
        near_misses = _in_place(real, _NEAR_MISS * ratio, least=ratio)
        chance = min(
            _upper_share(_in_place(real, ratio) | real.has_an_equal), 2 * _upper_share(near_misses) + of_one_shift
        )
        tests.append((_in_place(samples, ratio), chance))
    return tests


class CopyFinder:
    """Searches all of the `training` pictures for those that samples copy.

    Chance is measured on `held_out` pictures, or without them on training pictures, each left out of its own search.
    """

    def __init__(
        self, training: Pictures, store: ThumbnailStore, device: torch.device, held_out: Pictures | None = None
    ) -> None:
        self.training, self.store, self.held_out, self._device = training, store, held_out, device
        real = training if held_out is None else held_out
        self._real = real.only(torch.randperm(len(real), generator=generator_for("copies"))[:_MOST_REAL])
        self._real_by_channels: dict[int, tuple[Matches, Tensor]] = {}

    def search(self, thumbnails: Tensor, leaves_itself_out: bool = False) -> Matches:
        """The matches of uint8 (samples, channels, height, width). Grey ones are compared in grey, since a grey model
        may have learned from photographs in colour."""
        if (thumbnails == thumbnails[:, :1]).all():
            thumbnails = thumbnails[:, :1]
        chunks = self.store.chunks(self.training)
        return nearest_pictures(thumbnails, chunks, self._device, leaves_itself_out=leaves_itself_out)

    def of_real_pictures(self, channels: int) -> tuple[Matches, Tensor]:
        """The matches of the real pictures that measure chance, and those pictures' labels."""
        if channels not in self._real_by_channels:
            rows = self.store.rows(self._real)
            matches = self.search(with_channels(rows["thumbnails"], channels), self.held_out is None)
            if self.held_out is None:  # The search sees equal files only once.
                digests, counts = np.unique(self.training.own_digests, return_counts=True)
                is_repeated = np.isin(self._real.digests[rows["indices"].numpy()], digests[counts > 1])
                matches = matches._replace(has_an_equal=matches.has_an_equal | torch.from_numpy(is_repeated))
            self._real_by_channels[channels] = matches, self._real.labels[rows["indices"]]
        return self._real_by_channels[channels]

    def _judge(self, samples: Matches, label: int | None = None, trials: int = 1) -> Copies:
        """`label` is the samples' class, whose pictures may be more alike than the rest. `trials` is the number of such
        groups that are judged, among which one false alarm is then as rare as in a single test."""
        real, labels = self.of_real_pictures(samples.images.shape[1])
        tests, count = _tests(samples, real), len(samples.ratios)
        if label is not None and (labels == label).sum() >= _FEWEST_REAL_OF_A_CLASS:
            own = _tests(samples, real.only(labels == label))
            tests = [(hits, max(chance, of_class)) for (hits, chance), (_, of_class) in zip(tests, own, strict=True)]
        odds = [bdtrc(int(hits.sum()) - 1, count, min(1, chance + _LEAST_CHANCE)) for hits, chance in tests]
        is_copying = bool(min(odds) < _FALSE_ALARMS / trials)
        of_real = real.is_copy & ~real.is_version if self.held_out is None else real.is_copy
        return Copies(
            count, samples.share_of_copies, of_real.double().mean().item(), is_copying, self.held_out is not None
        )

    def report(self, samples: Samples, has_its_labels: bool) -> CopyReport:
        """`has_its_labels` says that the samples' classes are numbered as the training pictures' are."""
        matches, sizes = self.search(samples.thumbnails), self.store.shapes.drawn
        labels, by_class, by_size = samples.labels.unique().tolist(), {}, {}
        for label in labels if len(labels) > 1 else ():
            by_class[label] = self._judge(
                matches.only(samples.labels == label), label if has_its_labels else None, len(labels)
            )
        for place in samples.sizes.unique().tolist() if len(sizes) > 1 else ():
            by_size[sizes[place]] = self._judge(matches.only(samples.sizes == place), trials=len(sizes))
        return CopyReport(self._judge(matches.only(~samples.is_extra)), by_class, by_size, matches)

    def extra_labels(self, samples: Samples, examples: Mapping[ImageSize, Sequence[int]]) -> dict[ImageSize, list[int]]:
        """The labels to draw next at each size, so that no class or bucket goes unjudged. `examples` counts each
        size's training pictures by class.

        Among many classes each first gets only a few samples. A second call then fills those that showed a copy.
        """
        sizes = self.store.shapes.drawn
        counts = torch.tensor([examples[size] for size in sizes])
        classes, drawn = counts.sum(0).nonzero()[:, 0], samples.labels.bincount(minlength=counts.shape[1])
        fewest = max(1, min(ENOUGH_OF_A_CLASS, 2 * int((~samples.is_extra).sum()) // len(classes)))
        wanted = torch.zeros_like(drawn).index_fill_(0, classes, fewest)
        unsure = samples.only(drawn[samples.labels] < ENOUGH_OF_A_CLASS)
        if len(unsure.labels) and (drawn >= wanted).all():
            wanted[unsure.labels[self.search(unsure.thumbnails).is_copy]] = ENOUGH_OF_A_CLASS
        labels: dict[ImageSize, list[int]] = defaultdict(list)
        for label in (wanted > drawn).nonzero()[:, 0].tolist():
            labels[sizes[int(counts[:, label].argmax())]] += [label] * int(wanted[label] - drawn[label])
        for place, size in enumerate(sizes if len(sizes) > 1 else ()):
            lacking = ENOUGH_OF_A_CLASS - int((samples.sizes == place).sum()) - len(labels.get(size, []))
            if lacking > 0:
                labels[size] += labels_in_exact_shares(lacking, examples[size]).tolist()
        return dict(labels)


def nearest_samples(matches: Matches) -> list[int]:
    """The numbers of the samples that are nearest to training pictures, the nearest first."""
    return matches.ratios[:, 0].argsort(stable=True)[:PAIRS_SHOWN].tolist()


def closest_pairs(thumbnails: Tensor, matches: Matches, training: Pictures) -> Image.Image:
    """A grid of those samples, each beside its training picture."""
    images, captions = [], []
    for index in nearest_samples(matches):
        images += [to_pil(thumbnails[index]), to_pil(matches.images[index])]
        name = training.name_of(int(matches.places[index, 0]))
        captions += [f"sample {index}, ratio {matches.ratios[index, 0]:.2f}", name]
    return draw_grid(images, captions, 8)
