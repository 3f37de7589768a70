"""--fill-to: the samples that bring each class of a run's set up to one size, without any copy of its pictures."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from vca_gen.sampling.copy_filter import CopyFilter

# Each search reads the whole set, so it takes many samples at a time.
_SAMPLES_A_SEARCH, _SECONDS_AT_RISK, _MOST_ROUNDS = 1024, 30, 8
Draw = Callable[[Sequence[int], int], Iterable[Tensor]]
"""From labels and the number of a draw, which must change the noise, to batches of uint8 samples."""


def _gathered(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """The batches, joined for as long as a killed job can afford to lose them."""
    waiting, since = [], time.monotonic()
    for batch in batches:
        waiting.append(batch.cpu())
        if time.monotonic() - since > _SECONDS_AT_RISK:
            yield torch.cat(waiting)
            waiting, since = [], time.monotonic()
    if waiting:
        yield torch.cat(waiting)


def new_samples(lacking: Counter[int], draw: Draw, copies: CopyFilter, made: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Yields labels with their samples, and counts each off from `lacking`. A copy is drawn again from other noise, a
    few times, so what is left in `lacking` at the end are classes that the model mostly copies. `made` is the
    number of samples that a stopped job has left, whose noise is not used again."""
    draws = itertools.count(made * 2**20)
    for attempt in range(_MOST_ROUNDS):
        # Later rounds draw more than is lacking, or a class that is half copies would seldom be completed.
        labels = list(lacking.elements()) * (1 + min(attempt, 2))
        for start in range(0, len(labels), _SAMPLES_A_SEARCH):
            part = [label for label in labels[start : start + _SAMPLES_A_SEARCH] if lacking[label]]
            if not part:
                continue
            searched = (zip(each, copies.are_new(each), strict=True) for each in _gathered(draw(part, next(draws))))
            for label, (image, is_new) in zip(part, itertools.chain.from_iterable(searched), strict=True):
                if is_new and lacking[label]:
                    lacking[label] -= 1
                    yield label, image
