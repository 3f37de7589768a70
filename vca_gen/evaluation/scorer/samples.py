"""What is kept of a model's samples for their score, and the classes to draw them in."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Samples(NamedTuple):
    """What is kept of a model's samples. Each tensor has a row for each."""

    features: Tensor
    detail: Tensor
    thumbnails: Tensor
    labels: Tensor
    sizes: Tensor
    """Its place in `Shapes.drawn`."""
    is_extra: Tensor
    """Whether it was drawn only so that its class or bucket has enough. It then counts for that one alone."""

    @classmethod
    def joined(cls, parts: Iterable["Samples"]) -> "Samples":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def only(self, chosen: Tensor) -> "Samples":
        return Samples(*(each[chosen] for each in self))


def labels_in_exact_shares(count: int, examples: Sequence[int]) -> Tensor:
    """`count` labels, in order, with each class in the share that it has of the `examples`."""
    ends = torch.tensor(examples, dtype=torch.float64).cumsum(0) * count / sum(examples)
    return torch.searchsorted(ends, torch.arange(count, dtype=torch.float64) + 0.5, right=True)
