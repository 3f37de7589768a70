"""Images that already exist, in a folder or an .npz, as a stream of features."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vca_gen.data import npz
from vca_gen.data.folder import ImageFolder, ReadConfig
from vca_gen.metrics.features import Extractor
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.seeds import generator_for

DEFAULT_SIZE = 256
_BATCH, _WORKERS = 64, 4


class ImageSet:
    """A folder's images get ADM's centre crop at `size`. An .npz's are taken as they are."""

    def __init__(self, path: Path, config: ReadConfig, size: int | None = None, most: int | None = None) -> None:
        self.path = path
        self._folder = None if path.is_file() else ImageFolder(path, config, by_class=False)
        if self._folder is not None:
            self.total, self.size = len(self._folder), size or self._folder.common_size() or DEFAULT_SIZE
        elif shape := npz.image_shape(path):
            self.total, self.size = shape[:2]
        else:
            raise UserError(f"{path} holds no images: it has no {npz.IMAGES}.")
        self.count = min(most or self.total, self.total)

    def describe(self) -> dict[str, Any]:
        source = {"name": str(self.path), "image_size": self.size}
        return (
            source if self._folder is None else source | {"crop": "adm-centre", "listing": self._folder.fingerprint()}
        )

    def _batches(self) -> Iterator[Tensor]:
        folder = self._folder
        if folder is None:
            yield from npz.read_images(self.path, _BATCH, self.count)
            return
        # The first files of class folders would be the first classes only.
        by_class = len(folder.class_names) > 1
        order = torch.randperm(self.total, generator=generator_for("subset")) if by_class else torch.arange(self.total)

        def load(indices: Tensor) -> list[np.ndarray]:
            return [pixels for index in indices.tolist() if (pixels := folder.read(index, self.size, 3)) is not None]

        for images in filter(None, prefetch(load, order[: self.count].sort().values.split(_BATCH), _WORKERS)):
            yield torch.from_numpy(np.stack(images))

    def features(self, extractor: Extractor) -> Iterator[dict[str, Tensor]]:
        with tqdm(total=self.count, desc=f"reading {self.path.name}", unit=" images", delay=1, leave=False) as bar:
            for batch in self._batches():
                yield extractor(batch)
                bar.update(len(batch))
