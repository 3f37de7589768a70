"""Images that already exist, in a folder or an .npz, as a stream of features."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.images import to_array, to_pil
from vca_gen.data.sources import npz
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.containers import holds_images, open_images
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.fingerprints import digest_array
from vca_gen.runtime.image_size import ImageSize, sides_of, size_of
from vca_gen.runtime.outputs import is_own
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import generator_for
from vca_gen.sampling.sample_folder import recorded_classes

log = logging.getLogger(__name__)
DEFAULT_SIZE = 256
_BATCH, _WORKERS = 64, 4
_MOST_PIXELS_A_BATCH = 64 * 1024 * 1024


class ImageSet:
    """Existing images, in a container or an .npz, with ADM's centre crop at `size`.

    `most` limits them to a seeded random subset, which is the same for a folder as for an .npz. With `by_class`
    it also reads their classes, from `labels`, which is as --labels, or else from the set itself.
    """

    def __init__(
        self,
        path: Path,
        config: ReadConfig,
        size: ImageSize | None = None,
        most: int | None = None,
        by_class: bool = False,
        labels: str | None = None,
    ) -> None:
        self.path, self._recorded = path, recorded_classes(path)
        reads_classes = by_class and not self._recorded
        self._folder = open_images(path, config, reads_classes, labels) if holds_images(path) else None
        if self._folder is not None:
            self.total, self.size = len(self._folder), size or self._size_of_files(self._folder)
        elif shape := npz.image_shape(path):
            self.total, self._stored_pixels = shape[0], shape[1] * shape[2]
            self.size = size or self._size_for(shape[1], shape[2], is_own(path, "samples"))
        else:
            raise UserError(f"{path} holds no images: it has no {npz.IMAGES}.")
        self.count = min(most or self.total, self.total)
        self.labels = torch.zeros(self.total, dtype=torch.long)
        self.class_names, self.named_classes = ["0"], False
        if by_class:
            self._read_classes()
        log.info(
            "%s has %s images. %s are read at %s px, %s.",
            path,
            f"{self.total:,}",
            f"{self.count:,}",
            self.size,
            f"in {len(self.class_names):,} class(es)" if by_class else "without their classes",
        )

    def _size_for(self, height: int, width: int, are_our_samples: bool) -> ImageSize:
        """Our own samples keep their shape. Other images are cropped to a square, as ADM's protocol has it."""
        if height != width and not are_our_samples:
            log.warning("%s is cropped to squares. --image-size %dx%d would keep its shape.", self.path, height, width)
        return size_of(height, width) if are_our_samples else min(height, width)

    def _size_of_files(self, folder: ImageSource) -> ImageSize:
        shapes = {folder.sides(index) for index in range(0, len(folder), len(folder) // 32 + 1)} - {None}
        if len(shapes) == 1 and (sides := shapes.pop()):
            return self._size_for(*sides, bool(self._recorded))
        return folder.common_size() or DEFAULT_SIZE

    @property
    def knows_every_class(self) -> bool:
        """False where the classes are inferred from the labels, so that the last ones are missing if none was drawn."""
        return self._folder is not None and not self._recorded

    def _read_classes(self) -> None:
        folder = self._folder
        if folder is None:
            labels = npz.read_arrays(self.path, ("arr_1",)).get("arr_1")
            if labels is None or labels.shape != (self.total,) or labels.dtype.kind not in "iu" or labels.min() < 0:
                raise UserError(f"--by-class needs a class index for each image of {self.path}, in arr_1.")
            self.labels = torch.from_numpy(labels.astype(np.int64))
            self.class_names = [str(index) for index in range(int(labels.max()) + 1)]
        elif self._recorded:
            if strays := [name for name in folder.files if name not in self._recorded]:
                raise UserError(f"The class of {self.path / strays[0]} is not recorded.")
            names = dict(self._recorded.values())
            self.labels = torch.tensor([self._recorded[name][0] for name in folder.files])
            # No real class has an empty name, so one that was never drawn matches none.
            self.class_names = [names.get(index, "") for index in range(max(names) + 1)]
            self.named_classes = any(name != str(index) for index, name in names.items())
        else:
            self.labels = torch.as_tensor(folder.labels)
            self.class_names, self.named_classes = folder.class_names, folder.named_classes

    def name_of(self, index: int) -> str:
        return f"image {index}" if self._folder is None else self._folder.files[index]

    def describe(self) -> dict[str, Any]:
        source = {"name": str(self.path), "image_size": self.size}
        if self._folder is None:
            return source
        folder = self._folder
        return source | {"crop": "adm-centre", "listing": folder.listing(), "content": digest_array(folder.digests)}

    def _cropped(self, batch: Tensor) -> Tensor:
        if batch.shape[2:] == sides_of(self.size):
            return batch
        return torch.from_numpy(np.stack([to_array(to_pil(image).convert("RGB"), self.size, 3) for image in batch]))

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        # The first images of a set that is sorted by class would be the first classes only.
        chosen = torch.zeros(self.total, dtype=torch.bool)
        chosen[torch.randperm(self.total, generator=generator_for("subset"))[: self.count]] = True
        folder = self._folder
        if folder is None:
            size = max(1, min(_BATCH, _MOST_PIXELS_A_BATCH // self._stored_pixels))
            spans = torch.arange(self.total).split(size)
            for batch, span in zip(npz.read_images(self.path, size, self.total), spans, strict=True):
                if (wanted := chosen[span]).any():
                    yield self._cropped(batch[wanted]), span[wanted]
            return

        def load(indices: Tensor) -> dict[int, np.ndarray]:
            read = {index: folder.read(index, self.size, 3) for index in indices.tolist()}
            return {index: pixels for index, pixels in read.items() if pixels is not None}

        for images in filter(None, prefetch(load, chosen.nonzero()[:, 0].split(_BATCH), _WORKERS)):
            yield torch.from_numpy(np.stack(list(images.values()))), torch.tensor(list(images))

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields uint8 (batch, channels, height, width) crops, and their indices in the set."""
        with progress(total=self.count, desc=f"reading {self.path.name}", unit=" images") as bar:
            for images, indices in self._batches():
                yield images, indices
                bar.update(len(images))

    def features(self, extractor: Extractor) -> Iterator[dict[str, Tensor]]:
        return (extractor(images) | {"labels": self.labels[indices]} for images, indices in self.batches())
