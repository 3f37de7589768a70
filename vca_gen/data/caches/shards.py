"""The files of a latent cache: shards of latents, with crops and further inputs beside them. See docs/files.md."""

import json
import math
import os
import resource
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # zlib's own CRC-32, at eight times its speed.

from vca_gen.models.config import ConditionInput
from vca_gen.runtime.tensor_files import DamagedFile, write_tensors

_DTYPES = {"I32": "<i4", "I64": "<i8", "F64": "<f8", "F32": "<f4", "U8": "u1"}
_LONGEST_HEADER = 2**16
# Opening is slow on a network file system, so a file stays open for as long as its `RowFile` lives.
_KEPT_OPEN: weakref.WeakKeyDictionary["RowFile", IO[bytes]] = weakref.WeakKeyDictionary()


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def _beside(shard: Path, kind: str) -> Path:
    return shard.with_name(shard.name.replace("shard", kind))


def _checksum(columns: dict[str, np.ndarray], rows_shape: list[int]) -> int:
    checksum = crc32(repr(rows_shape).encode())
    for name, values in sorted(columns.items()):
        checksum = crc32(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes(), checksum)
    return checksum


def _write_rows(path: Path, name: str, rows: Tensor, columns: dict[str, np.ndarray]) -> None:
    """`rows` is (examples, views, channels, height, width). Each view gets a checksum of its own."""
    rows = rows.contiguous()
    checksums = [crc32(view.data) for view in rows.flatten(0, 1).numpy()]
    columns = columns | {"row_crc32": np.array(checksums, np.uint32).view(np.int32).reshape(rows.shape[:2])}
    tensors = {name: rows} | {name: torch.from_numpy(values) for name, values in columns.items()}
    write_tensors(path, tensors, {"crc32": str(_checksum(columns, list(rows.shape)))})


def write_shard(path: Path, moments: Tensor, labels: np.ndarray, sources: np.ndarray, digests: np.ndarray) -> None:
    """`moments` is (rows, 2 flips, 2C, h, w). A row's source is its image's place in the listing of the images."""
    means, spreads = moments.contiguous().double().chunk(2, dim=2)
    sums = [values.sum((0, 1, 3, 4)) for values in (means, means.square() + spreads.square())]
    columns: dict[str, np.ndarray] = {
        "labels": labels.astype(np.int32),
        "sources": sources.astype(np.int64),
        "source_digests": digests.astype(np.int64),
        "channel_sums": torch.stack(sums).numpy(),
    }
    _write_rows(path, "moments", moments, columns)


def write_crops(shard: Path, pixels: Tensor, digests: np.ndarray) -> None:
    """`pixels` is uint8 (rows, channels, height, width): the unflipped crops behind one shard's rows."""
    _write_rows(_beside(shard, "crops"), "pixels", pixels[:, None], {"source_digests": digests})


def write_inputs(shard: Path, name: str, rows: Tensor, digests: np.ndarray, value_digests: np.ndarray) -> None:
    """`rows` is (rows, 2 flips, ...): one condition of a shard's rows, as the model takes it."""
    columns = {"source_digests": digests, "value_digests": value_digests}
    _write_rows(_beside(shard, f"condition-{name}"), "values", rows, columns)


def input_shape(form: ConditionInput, latent_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one stored value: (channels, height, width) for a picture, and (size,) for a vector."""
    return (form.size, *latent_shape[1:]) if form.is_picture else (form.size,)


def damaged(path: Path, how: str) -> DamagedFile:
    return DamagedFile(f"{path} is damaged: {how}. Run the same vca-gen encode command to mend it.")


def _may_keep_another_open() -> bool:
    """Whether half of the process's descriptors would still be free.

    The usual soft limit of 1,024 is too low for ImageNet's shards, so it is raised as needed, up to the hard limit.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if len(_KEPT_OPEN) >= soft // 2 and soft < hard:
        soft = min(2 * soft, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return len(_KEPT_OPEN) < soft // 2


@dataclass(frozen=True, eq=False)
class RowFile:
    """A safetensors file of fixed-size rows, with its small columns held in memory.

    Rows are read straight from the file, since a memory map would count each page touched as the process's memory.
    """

    rows_name: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]]
    views: ClassVar[int]
    counted_column: ClassVar[str] = "source_digests"

    path: Path
    offset: int
    dtype: str
    row_shape: tuple[int, ...]
    columns: dict[str, np.ndarray]
    checksum: int | None
    """The CRC-32 of the columns, which covers the rows too through `row_crc32`. None if the cache has no checksums."""

    @classmethod
    def open(cls, path: Path, checked: bool = True) -> Self:
        try:
            with path.open("rb") as file:
                start = 8 + min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
                header = json.loads(file.read(start - 8))
                recorded, rows, columns = header.pop("__metadata__", {}), header.pop(cls.rows_name), {}
                for name, entry in header.items():
                    file.seek(start + entry["data_offsets"][0])
                    content = file.read(min(np.diff(entry["data_offsets"])[0], os.fstat(file.fileno()).st_size))
                    columns[name] = np.frombuffer(content, _DTYPES[entry["dtype"]]).reshape(entry["shape"])
                (begin, end), size = rows["data_offsets"], np.dtype(_DTYPES[rows["dtype"]]).itemsize
                fits = rows["dtype"] in cls.dtypes and end - begin == size * math.prod(rows["shape"])
                fits &= len(columns[cls.counted_column]) == rows["shape"][0]
                checksum = int(recorded["crc32"]) if checked else None
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged(path, "its header cannot be read") from None
        if not fits or checksum not in (None, _checksum(columns, rows["shape"])):
            raise damaged(path, "its labels or their header fail their checksum")
        return cls(path, start + begin, rows["dtype"], tuple(rows["shape"][2:]), columns, checksum)

    def __len__(self) -> int:
        return len(self.columns[self.counted_column])

    def _fill(self, buffer: memoryview, offset: int) -> int:
        """Reads by position, so that threads and forked processes can share the file. Returns the bytes read."""
        file = _KEPT_OPEN.get(self)
        if file is None:
            file = self.path.open("rb", buffering=0)
            if not _may_keep_another_open():
                with file:
                    return os.preadv(file.fileno(), [buffer], offset)
            _KEPT_OPEN[self] = file
            weakref.finalize(self, file.close)
        return os.preadv(file.fileno(), [buffer], offset)

    def read_into(self, values: np.ndarray, row: int, view: int = 0) -> None:
        """Fills `values`, a contiguous array of `row_shape`, and checks it."""
        buffer, size = values.data, values.nbytes
        if self._fill(buffer, self.offset + (self.views * row + view) * size) != size:
            raise damaged(self.path, "it is cut short")
        if self.checksum is None:
            # No image gives a row of zeros, which is what a lost block of a disk reads as.
            if not (values.any() and np.isfinite(values).all()):
                raise damaged(self.path, f"row {row} is all zeros or not finite")
        elif crc32(buffer) != self.columns["row_crc32"].item(row, view) % 2**32:
            raise damaged(self.path, f"row {row} fails its checksum")

    def read(self, row: int, view: int = 0) -> np.ndarray:
        values = np.empty(self.row_shape, _DTYPES[self.dtype])
        self.read_into(values, row, view)
        return values

    def check_rows(self) -> None:
        for row in range(len(self)):
            for view in range(self.views):
                self.read(row, view)


class _Crops(RowFile):
    rows_name, dtypes, views = "pixels", ("U8",), 1


class _Inputs(RowFile):
    rows_name, dtypes, views = "values", ("F32", "F64"), 2


class Shard(RowFile):
    """Each row is one image's posterior, as (2 x channels, height, width), unflipped and flipped."""

    rows_name, dtypes, views, counted_column = "moments", ("F32",), 2, "labels"

    def open_crops(self, image_shape: tuple[int, ...]) -> RowFile:
        """The file of the uint8 crops, (channels, height, width), that these rows were encoded from."""
        return self._matching(_Crops.open(_beside(self.path, "crops")), image_shape)

    def open_inputs(self, name: str, form: ConditionInput) -> RowFile:
        """The file of one condition of these rows, unflipped and flipped: a picture's latents, or a vector."""
        return self._matching(_Inputs.open(_beside(self.path, f"condition-{name}")), input_shape(form, self.row_shape))

    def _matching(self, found: RowFile, row_shape: tuple[int, ...]) -> RowFile:
        same_images = np.array_equal(found.columns["source_digests"], self.columns["source_digests"])
        if not same_images or found.row_shape != row_shape:
            raise damaged(found.path, f"it does not hold the images of {self.path.name}")
        return found
