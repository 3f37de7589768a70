"""Images that already exist, in a folder or an .npz, cropped as samples are drawn."""

import functools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.images import to_array, to_pil
from vca_gen.data.likeness.pictures import Batches, Pictures, Shapes, numbered_digests
from vca_gen.data.sources import npz
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.containers import holds_images, open_images
from vca_gen.data.survey.examples import require_only_examples
from vca_gen.data.survey.sizes import Survey
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.image_size import ImageSize, sides_of, size_of
from vca_gen.runtime.settings.limits import MOST_CLASSES
from vca_gen.runtime.storage.fingerprints import digest_array, sha256_of
from vca_gen.runtime.storage.outputs import is_own
from vca_gen.sampling.sample_folder import recorded_classes

log = logging.getLogger(__name__)
_BATCH = 64
_MOST_PIXELS_A_BATCH = 64 * 1024 * 1024


def _cropped(batch: Tensor, size: ImageSize, channels: int) -> Tensor:
    if batch.shape[2:] == sides_of(size) and batch.shape[1] <= channels:
        return batch
    return torch.from_numpy(np.stack([to_array(to_pil(image).convert("RGB"), size, channels) for image in batch]))


class ImageSet:
    """Existing images, in a container or an .npz, with ADM's centre crop at `size`, or at one of its `Shapes`.

    `most` limits them to a seeded random subset, which is the same for a folder as for an .npz. With `by_class`
    it also reads their classes, from `labels`, which is as --labels, or else from the set itself. `images` is
    a path, or a container that is open already.
    """

    def __init__(
        self,
        images: Path | ImageSource,
        config: ReadConfig,
        size: ImageSize | Shapes | None = None,
        most: int | None = None,
        by_class: bool = False,
        labels: str | None = None,
    ) -> None:
        opened = images if isinstance(images, ImageSource) else None
        path = self.path = images.root if isinstance(images, ImageSource) else images
        self._recorded = recorded_classes(path) if opened is None else None
        shapes = None
        if isinstance(size, Shapes):
            shapes, size = size, size.drawn[0]
        self._channels = 1 if shapes and shapes.is_grey else 3
        if opened is None and holds_images(path):
            opened = open_images(path, config, by_class and not self._recorded, labels)
            if not (self._recorded or labels):
                require_only_examples(opened, labels, knows_classes=by_class)
        self._folder = opened
        if self._folder is not None:
            self._folder.require_white_level()
            self.total, self.size = len(self._folder), size or self._size_of_files(self._folder)
        elif shape := npz.image_shape(path):
            self.total, self._stored_sides = shape[0], (shape[1], shape[2])
            self.size = size or self._size_for(shape[1], shape[2], is_own(path, "samples"))
        else:
            raise UserError(f"{path} holds no images: it has no {npz.IMAGES}.")
        self.shapes = shapes or Shapes((self.size,))
        self._wanted = self._choose(self.shapes, most)
        self.counts = {size: int(wanted.sum()) for size, wanted in self._wanted.items() if wanted.any()}
        self.count = sum(self.counts.values())
        if not self.count:
            raise UserError(f"{path} has no image whose shape is nearest to {self.size} px. Change --image-size.")
        self.labels = torch.zeros(self.total, dtype=torch.long)
        self.class_names, self.named_classes = ["0"], False
        if by_class:
            self._read_classes()
        log.info(
            "%s has %s images. %s are read at %s px, %s.",
            path,
            f"{self.total:,}",
            f"{self.count:,}",
            ", ".join(map(str, self.counts)),
            f"in {len(self.class_names):,} class(es)" if by_class else "without their classes",
        )

    def _choose(self, shapes: Shapes, most: int | None) -> dict[ImageSize, Tensor]:
        """For each size that is drawn, true for the images that are read at it."""
        sides = self._folder.all_sides if self._folder is not None else lambda: [self._stored_sides] * self.total
        wanted = shapes.sorted_by_size(self.total, sides)
        # The first images of a set that is sorted by class would be the first classes only.
        in_subset = torch.zeros(self.total, dtype=torch.bool)
        in_subset[torch.randperm(self.total, generator=generator_for("subset"))[:most]] = True
        return {size: each & in_subset for size, each in wanted.items()}

    def _size_for(self, height: int, width: int, are_our_samples: bool) -> ImageSize:
        """Our own samples keep their shape. Other images are cropped to a square, as ADM's protocol has it."""
        if height != width and not are_our_samples:
            log.warning("%s is cropped to squares. --image-size %dx%d would keep its shape.", self.path, height, width)
        return size_of(height, width) if are_our_samples else min(height, width)

    def _size_of_files(self, folder: ImageSource) -> ImageSize:
        shapes = {header.sides(folder.decoding.exif_rotate) for header in folder.sampled_headers().values()}
        if len(shapes) == 1:
            return self._size_for(*shapes.pop(), bool(self._recorded))
        short_sides = set(map(min, shapes))
        return short_sides.pop() if len(short_sides) == 1 else Survey(folder).own_side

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
            if labels.max() >= MOST_CLASSES:
                raise UserError(f"{self.path} has the label {labels.max():,}. The limit is {MOST_CLASSES:,} classes.")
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

    def describe(self) -> dict[str, Any]:
        source: dict[str, Any] = {"name": str(self.path), "image_size": self.size}
        if len(self._wanted) > 1:
            source["shapes"] = list(map(list, self.counts.items()))
        if self._folder is None:
            return source
        folder = self._folder
        return source | {"crop": "adm-centre", "listing": folder.listing(), "content": digest_array(folder.digests)}

    def _read_arrays(self, indices: Tensor) -> Batches:
        at_a_time = max(1, min(_BATCH, _MOST_PIXELS_A_BATCH // math.prod(self._stored_sides)))
        spans = torch.arange(self.total).split(at_a_time)
        is_wanted, size = torch.isin(torch.arange(self.total), indices), next(iter(self.counts))
        for batch, span in zip(npz.read_images(self.path, at_a_time, self.total), spans, strict=True):
            if (wanted := is_wanted[span]).any():
                yield _cropped(batch[wanted], size, self._channels), span[wanted]

    @functools.cached_property
    def pictures(self) -> Pictures:
        """Those of the images that are read."""
        if self._folder is not None:
            return replace(Pictures.of_source(self._folder, self._wanted, self.shapes.is_grey), labels=self.labels)
        digests = numbered_digests(sha256_of(self.path), self.total)
        indices = next(each for each in self._wanted.values() if each.any()).nonzero()[:, 0]
        return Pictures(indices, self.labels, digests, self._read_arrays, "image {}".format)

    def batches(self) -> Batches:
        """Yields uint8 (batch, channels, height, width) crops, and their indices in the set."""
        with progress(total=self.count, desc=f"reading {self.path.name}", unit=" images") as bar:
            for images, indices in self.pictures.read(self.pictures.indices):
                yield images, indices
                bar.update(len(images))
