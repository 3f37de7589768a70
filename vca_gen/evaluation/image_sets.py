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
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.containers import holds_images, open_images
from vca_gen.metrics.features import Extractor
from vca_gen.runtime.content import digest_array
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.image_size import ImageSize, sides_of
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.progress import Progress
from vca_gen.runtime.seeds import generator_for

log = logging.getLogger(__name__)
DEFAULT_SIZE = 256
_BATCH, _WORKERS = 64, 4
_MOST_PIXELS_A_BATCH = 64 * 1024 * 1024


class ImageSet:
    """Existing images, in a container or an .npz, with ADM's centre crop at `size`.

    `most` limits them to a seeded random subset, which is the same for a folder as for an .npz.
    """

    def __init__(self, path: Path, config: ReadConfig, size: ImageSize | None = None, most: int | None = None) -> None:
        self.path = path
        self._folder = open_images(path, config, by_class=False) if holds_images(path) else None
        if self._folder is not None:
            self.total, self.size = len(self._folder), size or self._folder.common_size() or DEFAULT_SIZE
        elif shape := npz.image_shape(path):
            self.total, self.size = shape[0], size or min(shape[1:3])
            self._stored_pixels = shape[1] * shape[2]
        else:
            raise UserError(f"{path} holds no images: it has no {npz.IMAGES}.")
        self.count = min(most or self.total, self.total)
        log.info(
            "%s has %s images. %s are read at %s px, without their classes.",
            path,
            f"{self.total:,}",
            f"{self.count:,}",
            self.size,
        )

    def describe(self) -> dict[str, Any]:
        source = {"name": str(self.path), "image_size": self.size}
        if self._folder is None:
            return source
        folder = self._folder
        return source | {"crop": "adm-centre", "listing": folder.fingerprint(), "content": digest_array(folder.digests)}

    def _cropped(self, batch: Tensor) -> Tensor:
        if batch.shape[2:] == sides_of(self.size):
            return batch
        return torch.from_numpy(np.stack([to_array(to_pil(image).convert("RGB"), self.size, 3) for image in batch]))

    def _batches(self) -> Iterator[Tensor]:
        # The first images of a set that is sorted by class would be the first classes only.
        chosen = torch.zeros(self.total, dtype=torch.bool)
        chosen[torch.randperm(self.total, generator=generator_for("subset"))[: self.count]] = True
        folder = self._folder
        if folder is None:
            size = max(1, min(_BATCH, _MOST_PIXELS_A_BATCH // self._stored_pixels))
            for batch, wanted in zip(npz.read_images(self.path, size, self.total), chosen.split(size), strict=True):
                if wanted.any():
                    yield self._cropped(batch[wanted])
            return

        def load(indices: Tensor) -> list[np.ndarray]:
            return [pixels for index in indices.tolist() if (pixels := folder.read(index, self.size, 3)) is not None]

        for images in filter(None, prefetch(load, chosen.nonzero()[:, 0].split(_BATCH), _WORKERS)):
            yield torch.from_numpy(np.stack(images))

    def features(self, extractor: Extractor) -> Iterator[dict[str, Tensor]]:
        with Progress(total=self.count, desc=f"reading {self.path.name}", unit=" images", delay=1, leave=False) as bar:
            for batch in self._batches():
                yield extractor(batch)
                bar.update(len(batch))
