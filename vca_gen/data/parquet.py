"""Hugging Face's parquet shards: a column of encoded images, and one of labels."""

import io
import json
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vca_gen.data.classes import imagenet_classes
from vca_gen.data.images import open_image
from vca_gen.data.label_files import LABEL_COLUMNS, Labelling, column_among, labelling_of
from vca_gen.data.source import ImageSource, ReadConfig
from vca_gen.runtime.content import digest_array, digest_bytes, remembered
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.progress import Progress

# A row can be read only with its whole group. A set of up to this size is held in memory for training.
MOST_HELD_BYTES = 2**30
_GROUPS_KEPT = 4


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Download it again.") from None


def _encoded(path: Path, file: Any, group: int) -> list[bytes]:
    kinds = {field.name: str(field.type) for field in file.schema_arrow}
    columns = [name for name, kind in kinds.items() if kind.endswith("binary") or kind.startswith("struct<bytes:")]
    if not (column := column_among(columns, ("image", "img")) or next(iter(columns), None)):
        raise UserError(f"{path} has no column of encoded images. It has {', '.join(kinds)}.")
    cells = file.read_row_group(group, [column], use_threads=False)[column].to_pylist()
    return [(cell["bytes"] if isinstance(cell, dict) else cell) or b"" for cell in cells]


def _digests(path: Path) -> dict[str, np.ndarray]:
    with _reading(path) as file:
        digests = [digest_bytes(cell) for group in range(file.num_row_groups) for cell in _encoded(path, file, group)]
    return {"digests": np.array(digests, np.int64)}


def _labels(path: Path, file: Any) -> tuple[list[Any], list[str] | None]:
    """And the class names that the shard's metadata gives."""
    if not (column := column_among(file.schema_arrow.names, LABEL_COLUMNS)):
        raise UserError(f"{path} has no column such as label. It has {', '.join(file.schema_arrow.names)}.")
    features = (
        json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    return file.read([column])[column].to_pylist(), features.get(column, {}).get("names")


class ParquetImages(ImageSource):
    reads_at_random = False

    def __init__(self, root: Path, shards: Sequence[Path], config: ReadConfig, by_class: bool = True) -> None:
        super().__init__(root, config)
        self._shards, self.files, self._groups = shards, [], []
        values: list[Any] = []
        sizes, all_names = [0], set()
        for path in Progress(shards, desc="opening shards", delay=2, leave=False):
            with _reading(path) as file:
                self.files += [f"{path.name}, row {row}" for row in range(file.metadata.num_rows)]
                self._groups += [(path, group) for group in range(file.num_row_groups)]
                sizes += [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                own, names = _labels(path, file) if by_class else ([0] * file.metadata.num_rows, None)
                values += own
                all_names.add(tuple(names or ()))
        if not self.files or len(all_names) > 1:
            raise UserError(f"{root} holds {'shards whose classes differ' if self.files else 'no images'}.")
        self.labels, self.class_names, self.named_classes = self._named(
            labelling_of(values, self.files, root), list(all_names.pop())
        )
        self._starts, self._lock, self._most_kept = np.cumsum(sizes), threading.Lock(), _GROUPS_KEPT
        self._kept: OrderedDict[int, list[bytes]] = OrderedDict()

    def _named(self, found: Labelling, names: list[str]) -> Labelling:
        if not names:
            return found
        if len(found.class_names) > len(names):
            raise UserError(f"{self.root} has a label beyond its {len(names)} class names.")
        # The hub's ImageNet spells its classes out, in the order of the synsets.
        is_imagenet = len(names) == 1000 and names[0].startswith("tench")
        return Labelling(found.labels, list(imagenet_classes()) if is_imagenet else names, True)

    def expect_any_order(self) -> None:
        if sum(path.stat().st_size for path in self._shards) > MOST_HELD_BYTES:
            raise UserError(
                f"{self.root} is parquet, which at this size can be read only in order. Run vca-gen encode on it "
                "first, and use that cache."
            )
        self._most_kept = len(self._groups)
        for number in range(len(self._groups)):  # Now, so that forked workers share one copy.
            self._group(number)

    def _group(self, number: int) -> list[bytes]:
        with self._lock:
            if number not in self._kept:
                path, group = self._groups[number]
                with _reading(path) as file:
                    self._kept[number] = _encoded(path, file, group)
            self._kept.move_to_end(number)
            if len(self._kept) > self._most_kept:
                self._kept.popitem(last=False)
            return self._kept[number]

    def open(self, index: int) -> Image.Image:
        number = int(self._starts.searchsorted(index, side="right")) - 1
        content = self._group(number)[index - self._starts[number]]
        return open_image(self.root / self.files[index], self.config.exif_rotate, lambda: io.BytesIO(content))

    @property
    def digests(self) -> np.ndarray:
        shards = Progress(self._shards, desc="fingerprinting shards", delay=2, leave=False)
        return np.concatenate([remembered(path, _digests)["digests"] for path in shards])

    def fingerprint(self) -> str:
        return f"{len(self)} rows, {digest_array(self.labels)[:12]}"
