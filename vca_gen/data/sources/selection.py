"""Some of a container's images, chosen by their digests."""

from collections.abc import Callable
from typing import IO

import numpy as np

from vca_gen.data.sources.base import ImageSource


class SelectedImages(ImageSource):
    """The images of `whole` at `places`, under the classes that the caller then sets."""

    def __init__(self, whole: ImageSource, places: list[int]) -> None:
        super().__init__(whole.root, whole.config)
        self._whole, self._places = whole, places
        self.files, self.decoding = [whole.files[place] for place in places], whole.decoding

    def opener(self, index: int) -> Callable[[], IO[bytes]]:
        return self._whole.opener(self._places[index])

    @property
    def digests(self) -> np.ndarray:
        return self._whole.digests[self._places]

    def listing(self) -> str:
        return f"{len(self)} of {self._whole.listing()}"
