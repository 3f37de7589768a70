"""Finished work of an evaluation, in files of numbered images, so that a restart fills only the gaps."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.runtime.progress import progress
from vca_gen.runtime.storage.files import remove_partial_files, write_json
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.runtime.storage.tensor_files import DamagedFile, read_checked_tensors, write_checked_tensors

log = logging.getLogger(__name__)


class FeatureStore:
    """The features of an evaluation's finished batches, on disk.

    The folder is named by a hash of all that the images and features depend on, so other settings' work never mixes in.
    """

    def __init__(self, root: Path, settings: dict[str, Any], count: int) -> None:
        self.folder, self._settings, self.count = root / digest_of(settings)[:20], settings, count

    def _pieces(self) -> list[tuple[range, Path]]:
        paths = sorted(self.folder.glob(f"{'[0-9]' * 9}-{'[0-9]' * 9}.safetensors"))
        return [(range(*map(int, path.stem.split("-"))), path) for path in paths]

    def finished(self) -> int:
        """The number of images that are stored, unchecked."""
        return sum(len(span) for span, _ in self._pieces())

    def gaps(self, batch_size: int) -> list[range]:
        """The images still to make, in batches."""
        write_json(self.folder / "settings.json", self._settings)
        remove_partial_files(self.folder)
        for span, path in progress(self._pieces(), desc="checking earlier work"):
            try:
                read_checked_tensors(path)
            except DamagedFile:
                log.warning("%s is damaged, so its %d images are drawn again.", path, len(span))
                path.unlink()
        batches, done = [], 0
        for span in [*(span for span, _ in self._pieces()), range(self.count, self.count)]:
            end = min(span.start, self.count)
            batches += [range(start, min(start + batch_size, end)) for start in range(done, end, batch_size)]
            done = max(done, span.stop)
        return batches

    def put(self, span: range, tensors: dict[str, Tensor]) -> None:
        write_checked_tensors(self.folder / f"{span.start:09d}-{span.stop:09d}.safetensors", tensors)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """Images 0 to count - 1, each once and in order."""
        done = 0
        for span, path in self._pieces():
            if span.start <= done < (stop := min(span.stop, self.count)):
                yield {
                    name: rows[done - span.start : stop - span.start]
                    for name, rows in read_checked_tensors(path).items()
                }
                done = stop
        if done != self.count:
            raise FileNotFoundError(f"{self.folder} lacks image {done}. Every process must see this same folder.")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # Other settings' work may still be there.
            self.folder.parent.rmdir()
