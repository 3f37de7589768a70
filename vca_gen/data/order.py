"""Which examples a step sees: one endless stream of shuffled epochs, cut into global batches."""

import functools

import torch
from torch import Tensor

from vca_gen.runtime.seeds import generator_for


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=generator_for(seed, "order", epoch))


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> Tensor:
    """The indices of a step's examples, for steps counted from 0.

    A batch runs on into the next epoch, so a small set repeats within it.
    """
    start, stop = step * batch_size, (step + 1) * batch_size
    epochs = range(start // count, (stop - 1) // count + 1)
    return torch.cat(
        [_shuffled(count, seed, epoch)[max(0, start - epoch * count) : stop - epoch * count] for epoch in epochs]
    )
