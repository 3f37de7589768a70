"""The files of a latent cache: shards of latents, with crops and further inputs beside them. See docs/files.md."""

import functools
import json
import math
import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # zlib's own CRC-32, at eight times its speed.

from vca_gen.runtime.tensor_files import DamagedFile, write_tensors

_DTYPES = {"I32": "<i4", "I64": "<i8", "F64": "<f8", "F32": "<f4", "U8": "u1"}
_LONGEST_HEADER = 2**16


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def crops_path(folder: Path, index: int) -> Path:
    return folder / f"crops-{index:05d}.safetensors"


def input_path(shard: Path, name: str) -> Path:
    return shard.with_name(shard.name.replace("shard", f"condition-{name}"))


def _checksum(columns: dict[str, np.ndarray], rows_shape: list[int]) -> int:
    checksum = crc32(repr(rows_shape).encode())
    for name, values in sorted(columns.items()):
        checksum = crc32(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes(), checksum)
    return checksum


def _write_rows(path: Path, name: str, rows: Tensor, columns: dict[str, np.ndarray]) -> None:
    """`rows` is (examples, views, channels, height, width). Each view gets a checksum of its own."""
    checksums = [crc32(view.data) for view in rows.flatten(0, 1).numpy()]
    columns = columns | {"row_crc32": np.array(checksums, np.uint32).view(np.int32).reshape(rows.shape[:2])}
    tensors = {name: rows} | {name: torch.from_numpy(values) for name, values in columns.items()}
    write_tensors(path, tensors, {"crc32": str(_checksum(columns, list(rows.shape)))})


def write_shard(path: Path, moments: Tensor, labels: np.ndarray, sources: np.ndarray, digests: np.ndarray) -> None:
    """`moments` is (rows, 2 flips, 2C, h, w). A row's source is its image's place in the listing of the images."""
    moments = moments.contiguous()
    means, spreads = moments.double().chunk(2, dim=2)
    sums = [values.sum((0, 1, 3, 4)) for values in (means, means.square() + spreads.square())]
    columns: dict[str, np.ndarray] = {
        "labels": labels.astype(np.int32),
        "sources": sources.astype(np.int64),
        "source_digests": digests.astype(np.int64),
        "channel_sums": torch.stack(sums).numpy(),
    }
    _write_rows(path, "moments", moments, columns)


def write_crops(path: Path, pixels: Tensor, digests: np.ndarray) -> None:
    """`pixels` is uint8 (rows, channels, height, width): the unflipped crops behind one shard's rows."""
    _write_rows(path, "pixels", pixels.contiguous()[:, None], {"source_digests": digests.astype(np.int64)})


def write_inputs(path: Path, rows: Tensor, digests: np.ndarray, value_digests: np.ndarray) -> None:
    """`rows` is (rows, 2 flips, ...): one condition of a shard's rows, as the model takes it."""
    _write_rows(path, "values", rows.float().contiguous(), {"source_digests": digests, "value_digests": value_digests})


def damaged(path: Path, how: str) -> DamagedFile:
    return DamagedFile(f"{path} is damaged: {how}. Run the same vca-gen encode command to mend it.")


@functools.cache
def _file_opener() -> Callable[["_RowFile"], IO[bytes]]:
    """A function that opens a file of rows and keeps it open, since opening is slow on a network file system.

    The usual limit of 1,024 descriptors is too low for ImageNet's shards, so it is raised. Half stay free.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, 8192))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return functools.lru_cache(limit // 2)(lambda rows: rows.path.open("rb", buffering=0))


@dataclass(frozen=True, eq=False)
class _RowFile:
    """A safetensors file of fixed-size rows, with its small columns held in memory.

    Rows are read straight from the file, since a memory map would count each page touched as the process's memory.
    """

    rows_name: ClassVar[str]
    dtype: ClassVar[str]
    views: ClassVar[int]
    counted_column: ClassVar[str]

    path: Path
    offset: int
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
                (begin, end), size = rows["data_offsets"], np.dtype(_DTYPES[cls.dtype]).itemsize
                fits = rows["dtype"] == cls.dtype and end - begin == size * math.prod(rows["shape"])
                fits &= len(columns[cls.counted_column]) == rows["shape"][0]
                checksum = int(recorded["crc32"]) if checked else None
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged(path, "its header cannot be read") from None
        if not fits or checksum not in (None, _checksum(columns, rows["shape"])):
            raise damaged(path, "its labels or their header fail their checksum")
        return cls(path, start + begin, tuple(rows["shape"][2:]), columns, checksum)

    def __len__(self) -> int:
        return len(self.columns[self.counted_column])

    def read_into(self, values: np.ndarray, row: int, view: int = 0) -> None:
        """Fills `values`, a contiguous array of `row_shape`, and checks it."""
        file, offset = _file_opener()(self), self.offset + (self.views * row + view) * values.nbytes
        if os.preadv(file.fileno(), [values.data], offset) != values.nbytes:
            raise damaged(self.path, "it is cut short")
        if self.checksum is None:
            # No image gives a row of zeros, which is what a lost block of a disk reads as.
            if not (values.any() and np.isfinite(values).all()):
                raise damaged(self.path, f"row {row} is all zeros or not finite")
        elif crc32(values.data) != self.columns["row_crc32"].item(row, view) % 2**32:
            raise damaged(self.path, f"row {row} fails its checksum")

    def check_rows(self) -> None:
        values = np.empty(self.row_shape, _DTYPES[self.dtype])
        for row in range(len(self)):
            for view in range(self.views):
                self.read_into(values, row, view)


class Shard(_RowFile):
    """Each row is one image's posterior, as (2 x channels, height, width), unflipped and flipped."""

    rows_name, dtype, views, counted_column = "moments", "F32", 2, "labels"

    def read(self, row: int, flip: bool) -> np.ndarray:
        self.read_into(values := np.empty(self.row_shape, np.float32), row, int(flip))
        return values


class _BesideShard(_RowFile):
    """A file with one row for each row of a shard."""

    counted_column = "source_digests"

    @classmethod
    def _open_matching(cls, path: Path, shard: Shard, row_shape: tuple[int, ...]) -> Self:
        found = cls.open(path)
        same_images = np.array_equal(found.columns["source_digests"], shard.columns["source_digests"])
        if not same_images or found.row_shape != row_shape:
            raise damaged(path, f"it does not hold the images of {shard.path.name}")
        return found


class Crops(_BesideShard):
    """Each row is the uint8 crop, as (channels, height, width), that the same row of a shard was encoded from."""

    rows_name, dtype, views = "pixels", "U8", 1

    @classmethod
    def open_beside(cls, shard: Shard, image_shape: tuple[int, ...]) -> Self:
        return cls._open_matching(shard.path.with_name(shard.path.name.replace("shard", "crops")), shard, image_shape)


class InputRows(_BesideShard):
    """Each row is one condition of the same row of a shard, unflipped and flipped: a picture's latents, or a vector."""

    rows_name, dtype, views = "values", "F32", 2

    @classmethod
    def open_beside(cls, shard: Shard, name: str, form: Any) -> Self:
        row_shape = (form.size, *shard.row_shape[1:]) if form.is_picture else (form.size,)
        return cls._open_matching(input_path(shard.path, name), shard, row_shape)
