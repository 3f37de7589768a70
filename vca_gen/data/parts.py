"""--val-share: a seeded share of a dataset that is held out, and the rest."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.buckets import Buckets
from vca_gen.data.dataset import Dataset
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import generator_for


class Part(Dataset):
    """A subset of another dataset, chosen by index."""

    def __init__(self, whole: Dataset, indices: np.ndarray) -> None:
        self.whole, self._indices = whole, indices
        self.describe_as(whole)
        self.digests = None if whole.digests is None else whole.digests[indices]

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        return self.whole.read_first(self._indices, index, flip)

    def read_batch(self, indices: list[int], flips: list[bool]) -> tuple[Tensor, Tensor]:
        if self.whole.decodes_files(with_images=False):  # A broken file is replaced by the next one of this part.
            return super().read_batch(indices, flips)
        return self.whole.read_batch(self._indices[indices].tolist(), flips)

    def read_conditions(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        return self.whole.read_conditions(self._indices[indices].tolist(), flips)

    def decodes_files(self, with_images: bool) -> bool:
        return self.whole.decodes_files(with_images)

    def find_images(self, folder: Path | None) -> None:
        self.whole.find_images(folder)

    def images_of(self, indices: list[int], flips: list[bool], rows: Tensor) -> Tensor:
        return self.whole.images_of(self._indices[indices].tolist(), flips, rows)


def _part_of(whole: Dataset, indices: np.ndarray) -> Dataset:
    if not isinstance(whole, Buckets):
        return Part(whole, indices)
    parts = []
    for bucket in whole.buckets:
        parts.append(Part(bucket, indices[(indices >= 0) & (indices < len(bucket))]))
        indices = indices - len(bucket)
    return Buckets([part for part in parts if len(part)], whole.budget)


def split(whole: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """The part to train on, and the held-out one. They do not depend on a run's seed."""
    count = round(share * len(whole))
    if not 0 < count < len(whole):
        raise UserError(f"--val-share {share:g} of {len(whole):,} examples is {count}. Both parts need at least one.")
    order = torch.randperm(len(whole), generator=generator_for("val share")).numpy()
    return _part_of(whole, np.sort(order[count:])), _part_of(whole, np.sort(order[:count]))
