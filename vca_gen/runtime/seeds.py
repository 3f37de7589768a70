"""All randomness is a function of a seed and a few counters, so no generator's state is ever saved."""

import functools
import hashlib

import torch
from torch import Tensor


def derive_seed(*parts: int | str) -> int:
    """A 62-bit seed hashed from the parts. They are hashed since the CPU generator uses only a seed's low 32 bits."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def generator_for(*parts: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*parts))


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
