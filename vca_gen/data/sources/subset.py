"""Some of a container's images, such as those of one bucket."""

import numpy as np
from PIL import Image

from vca_gen.data.sources.base import ImageSource
from vca_gen.runtime.content import digest_array


class Subset(ImageSource):
    """The images of `whole` at `indices`, with all of its classes."""

    def __init__(self, whole: ImageSource, indices: np.ndarray) -> None:
        super().__init__(whole.root, whole.config)
        self._whole, self._indices, self.reads_at_random = whole, indices, whole.reads_at_random
        self.files, self.labels = [whole.files[index] for index in indices], whole.labels[indices]
        self.class_names, self.named_classes, self.origin = whole.class_names, whole.named_classes, whole.origin

    def open(self, index: int) -> Image.Image:
        return self._whole.open(int(self._indices[index]))

    @property
    def digests(self) -> np.ndarray:
        return self._whole.digests[self._indices]

    def fingerprint(self) -> str:
        return f"{self._whole.fingerprint()}, of which {len(self)}, {digest_array(self._indices)[:12]}"

    def expect_any_order(self) -> None:
        self._whole.expect_any_order()
