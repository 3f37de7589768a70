"""Finished work of an evaluation, in files of numbered images, so that a restart fills only the gaps."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load
from torch import Tensor

from vca_gen.runtime.files import digest_of, write_json
from vca_gen.runtime.tensor_files import is_whole, write_tensors


class FeatureStore:
    """Its folder is named by all that the images and features depend on, so other settings' work never mixes in."""

    def __init__(self, root: Path, settings: dict[str, Any], count: int) -> None:
        self.folder, self._settings, self.count = root / digest_of(settings)[:20], settings, count

    def _pieces(self) -> list[tuple[range, Path]]:
        paths = [path for path in sorted(self.folder.glob("[0-9]*-[0-9]*.safetensors")) if is_whole(path)]
        return [(range(*map(int, path.stem.split("-"))), path) for path in paths]

    def gaps(self, batch_size: int) -> list[range]:
        """The images still to make, in batches."""
        write_json(self.folder / "settings.json", self._settings)
        batches, done = [], 0
        for span in [*(span for span, _ in self._pieces()), range(self.count, self.count)]:
            end = min(span.start, self.count)
            batches += [range(start, min(start + batch_size, end)) for start in range(done, end, batch_size)]
            done = max(done, span.stop)
        return batches

    def put(self, span: range, tensors: dict[str, Tensor]) -> None:
        path = self.folder / f"{span.start:09d}-{span.stop:09d}.safetensors"
        write_tensors(path, {name: tensor.cpu() for name, tensor in tensors.items()})

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """Images 0 to count - 1, each once and in order."""
        done = 0
        for span, path in self._pieces():
            if span.start <= done < (stop := min(span.stop, self.count)):
                yield {
                    name: rows[done - span.start : stop - span.start] for name, rows in load(path.read_bytes()).items()
                }
                done = stop
        if done != self.count:
            raise FileNotFoundError(f"{self.folder} lacks image {done}. Every process must see this same folder.")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # Other settings' work may still be there.
            self.folder.parent.rmdir()
