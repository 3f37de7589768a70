"""What has been measured of real pictures, such as their features, kept on disk by each picture's digest."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.likeness.pictures import Batches, Pictures, Shapes
from vca_gen.data.likeness.search import thumbnails
from vca_gen.runtime.progress import progress
from vca_gen.runtime.storage.fingerprints import digest_array, digest_of
from vca_gen.runtime.storage.tensor_files import DamagedFile, read_checked_tensors, write_checked_tensors

REFERENCE_FOLDER = "reference"
"""The folder in a run that holds its stores."""
_ROWS_A_SHARD = 2048
Measure = Callable[[Tensor, np.ndarray], dict[str, Tensor]]
"""From uint8 (batch, channels, height, width) pictures and their digests to tensors with a row for each."""


class PictureStore:
    """One kind of measure of pictures, which is taken once of each. A damaged shard is only measured again.

    Args:
        run: The run in whose folder it is kept. Without one that may be written in, it lasts as long as this object.
        way: All that the measure depends on besides the picture and its `shapes`.
    """

    def __init__(self, run: Path | None, name: str, way: Any, shapes: Shapes, measure: Measure) -> None:
        self.run, self.way, self.shapes = run, way, shapes
        if run is None or not os.access(run, os.W_OK):
            self._scratch = tempfile.TemporaryDirectory(prefix="vca-gen-")
            run = Path(self._scratch.name)
        self.folder, self._measure = run / REFERENCE_FOLDER / f"{name}-{digest_of([way, shapes])[:12]}", measure
        self._unwritten: list[dict[str, Tensor]] = []

    def _shards(self) -> Iterator[dict[str, Tensor]]:
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            try:
                yield read_checked_tensors(path)
            except (DamagedFile, FileNotFoundError):
                with suppress(OSError):
                    path.unlink()

    def lacking(self, pictures: Pictures) -> Tensor:
        """The numbers of those pictures that have not been measured."""
        known = [shard["digests"].numpy().copy() for shard in self._shards()]
        is_known = np.isin(pictures.own_digests, np.concatenate([np.empty(0, np.int64), *known]))
        return pictures.indices[torch.from_numpy(~is_known)]

    def add(self, images: Tensor, digests: np.ndarray) -> None:
        rows = {name: each.cpu() for name, each in self._measure(images, digests).items()}
        self._unwritten.append(rows | {"digests": torch.from_numpy(digests)})
        if sum(len(batch["digests"]) for batch in self._unwritten) >= _ROWS_A_SHARD:
            self.write()

    def write(self) -> None:
        if batches := self._unwritten:
            shard = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
            write_checked_tensors(self.folder / f"{digest_array(shard['digests'].numpy())}.safetensors", shard)
            self._unwritten = []

    def stream(self, pictures: Pictures) -> Iterator[dict[str, Tensor]]:
        """Yields the rows of those pictures a shard at a time, with their `indices`. Equal files come once."""
        digests, places = np.unique(pictures.own_digests, return_index=True)
        is_due = np.ones(len(digests), bool)
        for shard in self._shards() if len(digests) else ():
            stored, rows = np.unique(shard.pop("digests").numpy(), return_index=True)
            found = np.searchsorted(digests, stored).clip(max=len(digests) - 1)
            is_wanted = (digests[found] == stored) & is_due[found]
            found, rows = found[is_wanted], rows[is_wanted]
            is_due[found] = False
            if len(rows):
                yield {name: each[rows] for name, each in shard.items()} | {"indices": pictures.indices[places[found]]}

    def rows(self, pictures: Pictures) -> dict[str, Tensor]:
        """A row for each of the pictures that can be read, in their order, with their `indices`."""
        fill([(self, pictures)])
        shards = list(self.stream(pictures))
        if not shards:
            return {"indices": pictures.indices[:0]}
        found = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}
        row_of = {digest: row for row, digest in enumerate(pictures.digests[found["indices"].numpy()].tolist())}
        rows = torch.tensor([row_of.get(digest, -1) for digest in pictures.own_digests.tolist()])
        return {name: each[rows[rows >= 0]] for name, each in found.items()} | {"indices": pictures.indices[rows >= 0]}


def _fill_from_one_set(wishes: Sequence[tuple[PictureStore, Pictures]]) -> None:
    whole, lacking = wishes[0][1], [store.lacking(pictures) for store, pictures in wishes]
    to_read = torch.cat(lacking).unique()
    if not len(to_read):
        return
    masks = [torch.zeros(len(whole.digests), dtype=torch.bool).index_fill_(0, own, True) for own in lacking]
    with progress(total=len(to_read), desc="measuring real pictures", unit=" pictures") as bar:
        for images, indices in whole.read(to_read):
            for (store, _), is_lacking in zip(wishes, masks, strict=True):
                if (wanted := is_lacking[indices]).any():
                    store.add(images[wanted], whole.digests[indices[wanted].numpy()])
            bar.update(len(images))
    for store, _ in wishes:
        store.write()


def fill(wishes: Sequence[tuple[PictureStore, Pictures]]) -> None:
    """Measures what each store lacks of its pictures. A picture that several stores want is read once."""
    for read in dict.fromkeys(pictures.read for _, pictures in wishes):
        _fill_from_one_set([wish for wish in wishes if wish[1].read == read])


class ThumbnailStore(PictureStore):
    """The thumbnails by which copies are found."""

    def __init__(self, run: Path | None, shapes: Shapes) -> None:
        super().__init__(
            run, "thumbnails", None, shapes, lambda images, _: {"thumbnails": thumbnails(images, shapes.common_square)}
        )

    def chunks(self, pictures: Pictures) -> Batches:
        """The pictures as `nearest_pictures` takes a set."""
        fill([(self, pictures)])
        with progress(total=len(pictures), desc="looking for copies", unit=" pictures") as bar:
            for shard in self.stream(pictures):
                yield shard["thumbnails"], shard["indices"]
                bar.update(len(shard["indices"]))
