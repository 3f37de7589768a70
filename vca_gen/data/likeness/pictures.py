"""Real pictures as they are compared with samples: cropped as the model draws, and each known by a digest."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.buckets import misfits_of
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.images import FULL_RANGE, Decoding
from vca_gen.data.sources.base import ImageSource
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.seeds import derive_seed, generator_for
from vca_gen.runtime.settings.image_size import ImageSize, sides_of

Batches = Iterator[tuple[Tensor, Tensor]]
"""uint8 (batch, channels, height, width) pictures, each batch with its pictures' numbers in their set."""
_BATCH, _READERS = 64, 4


class Shapes(NamedTuple):
    """The sizes at which samples are drawn, and so those to which real images are cropped."""

    drawn: tuple[ImageSize, ...]
    buckets: tuple[ImageSize, ...] = ()
    """Where there are any, each real image goes to the nearest, and is left out unless that one is drawn."""
    is_grey: bool = False
    """Whether the samples have one channel, so that real images lose their colour too."""

    @property
    def common_square(self) -> int | None:
        """Where several are drawn, the side of the square that all of them hold."""
        return min(side for size in self.drawn for side in sides_of(size)) if len(self.drawn) > 1 else None

    def sorted_by_size(
        self, count: int, sides: Callable[[], Sequence[tuple[int, int] | None]]
    ) -> dict[ImageSize, Tensor]:
        """For each size that is drawn, true for those of `count` images that are read at it."""
        if not self.buckets:
            return {self.drawn[0]: torch.ones(count, dtype=torch.bool)}
        nearest = torch.from_numpy(misfits_of(sides(), list(map(sides_of, self.buckets))).argmin(1))
        return {size: nearest == self.buckets.index(size) for size in self.drawn}


@dataclass(frozen=True)
class Pictures:
    """Some pictures of a set. `labels` and `digests` cover the whole set, by its own numbering."""

    indices: Tensor
    labels: Tensor
    digests: np.ndarray
    read: Callable[[Tensor], Batches]
    """Yields the pictures with those numbers, but for broken ones that the user asked to skip."""
    name_of: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.indices)

    def only(self, chosen: Tensor) -> Self:
        """Those that `chosen` picks, as a mask or by their places among these."""
        return replace(self, indices=self.indices[chosen])

    @property
    def own_labels(self) -> Tensor:
        return self.labels[self.indices]

    @property
    def own_digests(self) -> np.ndarray:
        return self.digests[self.indices.numpy()]

    def in_turns(self) -> Self:
        """The same pictures in a seeded order, of which any first part has each class, and has it in its share."""
        if not len(self):
            return self
        shuffled = self.only(torch.randperm(len(self), generator=generator_for("turns")))
        by_class = shuffled.only(shuffled.own_labels.argsort(stable=True))
        counts = by_class.own_labels.unique(return_counts=True)[1]
        return by_class.only(torch.cat([torch.arange(count) / count for count in counts.tolist()]).argsort(stable=True))

    @classmethod
    def of_source(cls, source: ImageSource, by_size: Mapping[ImageSize, Tensor], is_grey: bool) -> Self:
        """`by_size` is as `Shapes.sorted_by_size` gives it."""

        def read(indices: Tensor) -> Batches:
            for size, has_it in by_size.items():
                crop = partial(source.read, size=size, channels=1 if is_grey else 3)
                yield from _in_batches(crop, indices[has_it[indices]])

        indices = torch.stack(list(by_size.values())).any(0).nonzero()[:, 0]
        digests = _as_read(source.digests, *source.decoding)
        return cls(indices, torch.tensor(source.labels).long(), digests, read, source.files.__getitem__)

    @classmethod
    def of_dataset(cls, examples: Dataset, images_folder: Path | None, decode: Callable[[Tensor], Tensor]) -> Self:
        """The pictures behind the examples. `images_folder` is where a cache's are now, and `decode` makes them from
        the latents where they cannot be found."""
        parts = examples.by_shape
        starts = list(itertools.accumulate(map(len, parts), initial=0))
        has_pictures = examples.vae == PIXELS or all(part.has_images(images_folder) for part in parts)

        def read_part(part: Dataset, indices: Tensor) -> Batches:
            if part.autoencoder:
                yield from _in_batches(lambda index: (part.read(index, False) or [None])[0], indices)
            elif has_pictures and part.vae != PIXELS:
                yield from _in_batches(lambda index: part.images_of([index], [False])[0].numpy(), indices)
            elif len(indices):
                for batch in indices.split(_BATCH):
                    yield decode(part.read_batch(batch.tolist(), [False] * len(batch))[0].chunk(2, dim=1)[0]), batch

        def read(indices: Tensor) -> Batches:
            for part, start in zip(parts, starts, strict=False):
                inside = indices[(indices >= start) & (indices < start + len(part))]
                yield from ((images, own + start) for images, own in read_part(part, inside - start))

        def name_of(index: int) -> str:
            number = int(np.searchsorted(starts, index, side="right")) - 1
            if not parts[number].decodes_files(with_images=has_pictures and examples.vae != PIXELS):
                return f"image {index}"
            source, place = parts[number].file_of(index - starts[number])
            return source.files[place]

        digests = examples.picture_digests() if has_pictures else None
        if digests is None:
            digests = numbered_digests([examples.fingerprint[CONTENT], len(examples)], len(examples))
        else:
            digests = _as_read(digests, *map(examples.fingerprint.get, Decoding._fields))
        return cls(
            torch.arange(len(examples)), torch.cat([part.read_labels() for part in parts]), digests, read, name_of
        )


def _as_read(
    digests: np.ndarray, exif_rotate: bool | None, white_level: int | None, colour_profiles: bool | None
) -> np.ndarray:
    """The digests of pictures, from those of their files and the settings that change what is read from them."""
    return digests ^ derive_seed(str(exif_rotate), white_level or FULL_RANGE, int(bool(colour_profiles)))


def numbered_digests(identity: object, count: int) -> np.ndarray:
    """Stand-ins for the digests of a set that has no file for each picture."""
    return derive_seed(str(identity)) + np.arange(count)


def _in_batches(read: Callable[[int], np.ndarray | None], indices: Tensor) -> Batches:
    def load(batch: Tensor) -> dict[int, np.ndarray]:
        return {index: pixels for index in batch.tolist() if (pixels := read(index)) is not None}

    for images in filter(None, prefetch(load, indices.split(_BATCH), _READERS)):
        yield torch.from_numpy(np.stack(list(images.values()))), torch.tensor(list(images))
