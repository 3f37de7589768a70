"""Which examples a step sees: one endless stream of shuffled epochs, cut into global batches."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from vca_gen.runtime.seeds import derive_seed, generator_for


@functools.lru_cache(maxsize=12)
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


@functools.lru_cache(maxsize=2)
def _turns(counts: tuple[int, ...], seed: int, number: int) -> tuple[Tensor, Tensor]:
    """For each step of one round: its bucket, and how many earlier steps of the round had that bucket."""
    order = torch.randperm(sum(counts), generator=generator_for(seed, "buckets", number))
    buckets, earlier = torch.empty_like(order), torch.empty_like(order)
    for bucket, steps in enumerate(order.split(list(counts))):
        buckets[steps], earlier[steps.sort().values] = bucket, torch.arange(len(steps))
    return buckets, earlier


def bucket_turn(counts: Sequence[int], seed: int, step: int) -> tuple[int, int]:
    """The bucket of a step, and how many earlier steps had it. `counts` holds the buckets' numbers of examples.

    Steps come in shuffled rounds that give a bucket one step for each example, so every example is seen equally often.
    """
    if len(counts) == 1:
        return 0, step
    number, place = divmod(step, sum(counts))
    bucket, earlier = (int(each[place]) for each in _turns(tuple(counts), seed, number))
    return bucket, number * counts[bucket] + earlier


def step_examples(counts: Sequence[int], batch_size: int, seed: int, step: int) -> tuple[int, Tensor]:
    """A step's bucket, and the indices of its examples in that bucket."""
    bucket, turn = bucket_turn(counts, seed, step)
    return bucket, batch_indices(counts[bucket], batch_size, derive_seed(seed, bucket) if bucket else seed, turn)
