"""Hugging Face's parquet shards: a column of encoded images, and one of labels."""

import bisect
import functools
import io
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from vca_gen.data.labels.columns import LABEL_COLUMNS, SPLIT_COLUMNS, asked_column, column_among
from vca_gen.data.labels.decision import Catalogue, decide_classes, is_label_file
from vca_gen.data.labels.files import LabelTable
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.names import folded
from vca_gen.runtime.storage.file_digests import remembered
from vca_gen.runtime.storage.fingerprints import digest_array, digest_bytes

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


def _picture_columns(file: Any) -> list[str]:
    kinds = {field.name: str(field.type) for field in file.schema_arrow}
    return [name for name, kind in kinds.items() if kind.endswith("binary") or re.match(r"struct<.*bytes:", kind)]


def holds_pictures(file: IO[bytes]) -> bool:
    from pyarrow.parquet import ParquetFile

    return bool(_picture_columns(ParquetFile(file)))


def _image_column(path: Path, file: Any, asked: str | None) -> str:
    columns = _picture_columns(file)
    if not columns:
        raise UserError(
            f"{path} has no column of encoded images. It has {', '.join(file.schema_arrow.names)}. If it lists image "
            "files, pass their folder, with this file as --labels."
        )
    if asked:
        return asked_column(columns, asked, "--image-column", path)
    if (named := column_among(columns, ("image", "img"))) or len(columns) == 1:
        return named or columns[0]
    raise UserError(f"{path} has images in the columns {', '.join(columns)}. Name one with --image-column.")


def _is_path(cell: Any) -> bool:
    return isinstance(cell, dict) and not cell["bytes"] and bool(cell.get("path"))


def holds_paths(path: Path) -> bool:
    """Whether a shard's images are the paths of files, as datasets writes them unless it embeds them."""
    with suppress(UserError), _reading(path) as file:
        for batch in file.iter_batches(1, columns=_picture_columns(file)[:1]):
            return batch.num_columns > 0 and _is_path(batch[0][0].as_py())
    return False


def _bytes_of(cell: Any, shard: Path) -> bytes:
    if not _is_path(cell):
        content = cell["bytes"] if isinstance(cell, dict) else cell
        return content or b""
    for folder in (shard.parent, shard.parent.parent, Path()):
        if (file := folder / cell["path"]).is_file():
            return file.read_bytes()
    raise UserError(f"{shard} holds paths in place of images, and {cell['path']} is not there or beside it.")


def _encoded(path: Path, file: Any, group: int, column: str) -> list[bytes]:
    cells = file.read_row_group(group, [column], use_threads=False)[column].to_pylist()
    return [_bytes_of(cell, path) for cell in cells]


def _read_group(path: Path, group: int, column: str) -> list[bytes]:
    with _reading(path) as file:
        return _encoded(path, file, group, column)


def _packed_names(shards: Sequence[Path], column: str) -> list[str] | None:
    """The file names that the images were packed under, if the shards keep them."""
    paths = []
    for shard in shards:
        with _reading(shard) as file:
            if "path:" not in str(file.schema_arrow.field(column).type):
                return None
            paths += file.read([f"{column}.path"])[column].flatten()[0].to_pylist()
    return [os.path.basename(str(path)) for path in paths]


def _digests(path: Path, column: str) -> dict[str, np.ndarray]:
    with _reading(path) as file:
        groups = (_encoded(path, file, group, column) for group in range(file.num_row_groups))
        return {"digests": np.array([digest_bytes(cell) for group in groups for cell in group], np.int64)}


def _class_lists(file: Any) -> dict[str, list[str]]:
    """The class names of each column that the shard's metadata marks as a ClassLabel."""
    recorded = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = recorded.get("info", {}).get("features", {})
    return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}


def _label_columns(file: Any, asked: str | None) -> list[str]:
    """The columns that may hold classes, splits or conditions."""
    pictures = _picture_columns(file)
    columns = [name for name in file.schema_arrow.names if name not in pictures]
    # A label that is a picture, such as a mask, leaves no other column to be taken for the class.
    if column_among(pictures, LABEL_COLUMNS) and not asked:
        return [name for name in columns if name in _class_lists(file) or folded(name) in SPLIT_COLUMNS]
    return columns


class _Columns(Mapping[str, list[Any]]):
    """The shards' columns, each read when it is first asked for."""

    def __init__(self, shards: Sequence[Path], names: list[str]) -> None:
        self._shards, self._names = shards, names
        self._read: dict[str, list[Any]] = {}

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._read:
            self._read[name] = []
            for path in self._shards:
                with _reading(path) as file:
                    self._read[name] += file.read([name])[name].to_pylist()
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class ParquetImages(ImageSource):
    """The rows of parquet shards, in the shards' order."""

    reads_at_random = False

    def __init__(
        self, root: Path, shards: Sequence[Path], config: ReadConfig, by_class: bool, labels: str | None
    ) -> None:
        super().__init__(root, config)
        self._shards = shards
        self._groups: list[tuple[Path, int]] = []
        self._starts = [0]
        rows, schemas = [], []
        for path in progress(shards, desc="opening shards"):
            with _reading(path) as file:
                rows += [f"{path.name}, row {row}" for row in range(file.metadata.num_rows)]
                for group in range(file.num_row_groups):
                    self._groups.append((path, group))
                    self._starts.append(self._starts[-1] + file.metadata.row_group(group).num_rows)
                self._column = _image_column(path, file, None if is_label_file(labels) else config.image_column)
                fields = _label_columns(file, config.label_column)
                class_lists = _class_lists(file) if by_class else {}
                schemas.append((self._column, sorted(fields), class_lists))
        if not rows:
            raise UserError(f"{root} holds no images.")
        if any(schema != schemas[0] for schema in schemas):
            raise UserError(f"{root} holds shards whose columns or classes differ.")
        names = _packed_names(shards, self._column) if is_label_file(labels) else None
        table = LabelTable(root, _Columns(shards, fields), class_lists=class_lists)
        decision = decide_classes(Catalogue(root, names or rows, lambda: table), config, labels, by_class)
        self._rows, self.origin = np.array(decision.chosen), decision.origin
        self.files = [rows[row] for row in decision.chosen]
        self.labels, self.class_names, self.named_classes = decision.labelling
        self.column, self.mixed_splits = decision.column, decision.mixed_splits
        self._read_group = functools.lru_cache(_GROUPS_KEPT)(_read_group)
        self._lock = threading.Lock()  # Threads that want the same group would each read it.

    def expect_any_order(self) -> None:
        if sum(path.stat().st_size for path in self._shards) > MOST_HELD_BYTES:
            raise UserError(
                f"{self.root} is parquet, which at this size can be read only in order. Run vca-gen encode on it "
                "first, and use that cache."
            )
        self._read_group = functools.cache(_read_group)
        for path, group in self._groups:  # Read here, so that forked workers share one copy.
            self._read_group(path, group, self._column)

    def opener(self, index: int) -> Callable[[], IO[bytes]]:
        """The row is read at once, since a damaged shard is no broken image that could be skipped."""
        row = self._rows[index]
        number = bisect.bisect_right(self._starts, row) - 1
        with self._lock:
            images = self._read_group(*self._groups[number], self._column)
        return functools.partial(io.BytesIO, images[row - self._starts[number]])

    @property
    def digests(self) -> np.ndarray:
        shards = progress(self._shards, desc="fingerprinting shards")
        read = functools.partial(_digests, column=self._column)
        # The files that a shard only names can change while it does not.
        found = [read(path) if holds_paths(path) else remembered(path, read, kind=self._column) for path in shards]
        return np.concatenate([each["digests"] for each in found])[self._rows]

    def listing(self) -> str:
        return f"{len(self)} rows, {digest_array(self.labels)[:12]}"
