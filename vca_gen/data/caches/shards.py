"""The files of a latent cache: shards of latents, with crops and further inputs beside them. See docs/files.md."""

import functools
import json
import math
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # zlib's own CRC-32, at eight times its speed.

from vca_gen.models.autoencoders.base import PlainPixels, to_bytes
from vca_gen.models.config import ConditionInput
from vca_gen.runtime.storage.tensor_files import DamagedFile, write_tensors

_DTYPES = {"I32": "<i4", "I64": "<i8", "F64": "<f8", "F32": "<f4", "U8": "u1"}
# The tensor of rows in each kind of file, and the types that it may have.
_ROW_TYPES = {"moments": ("F32", "U8"), "pixels": ("U8",), "values": ("F32", "F64", "U8")}
_LONGEST_HEADER = 2**16


def _files_that_can_be_open(most: int) -> int:
    """Found by trying, since no call tells on every system."""
    handles = [os.open(os.devnull, os.O_RDONLY)]
    with suppress(OSError):
        while len(handles) < most:
            handles.append(os.dup(handles[0]))
    for handle in handles:
        os.close(handle)
    return len(handles)


# Opening is slow on a network file system, so files stay open, up to half of the number that a process may have.
_MOST_KEPT_OPEN = _files_that_can_be_open(4096) // 2
_KEPT_OPEN: weakref.WeakSet[FileIO] = weakref.WeakSet()
# Each byte as a model that works in pixels sees it.
_PIXEL_VALUES = PlainPixels(1).means(torch.arange(256, dtype=torch.uint8).view(1, 1, 1, -1)).flatten().numpy()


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


def write_shard(
    path: Path, moments: Tensor, labels: np.ndarray, sources: np.ndarray, digests: np.ndarray, of_pixels: bool = False
) -> None:
    """`moments` is (rows, 2 flips, 2C, h, w). A row's source is its image's place in the listing of the images.

    Where they are `of_pixels`, only each unflipped picture's bytes are stored, which is a sixteenth of the size.
    """
    means, spreads = moments.contiguous().double().chunk(2, dim=2)
    sums = [values.sum((0, 1, 3, 4)) for values in (means, means.square() + spreads.square())]
    columns: dict[str, np.ndarray] = {
        "labels": labels.astype(np.int32),
        "sources": sources.astype(np.int64),
        "source_digests": digests.astype(np.int64),
        "channel_sums": torch.stack(sums).numpy(),
    }
    _write_rows(path, "moments", to_bytes(moments[:, :1].chunk(2, dim=2)[0]) if of_pixels else moments, columns)


def write_crops(shard: Path, pixels: Tensor, digests: np.ndarray) -> None:
    """`pixels` is uint8 (rows, channels, height, width): the unflipped crops behind one shard's rows."""
    _write_rows(_beside(shard, "crops"), "pixels", pixels[:, None], {"source_digests": digests})


def write_inputs(shard: Path, name: str, rows: Tensor, digests: np.ndarray, value_digests: np.ndarray) -> None:
    """`rows` is (rows, 2 flips, ...): one condition of a shard's rows, as the model takes it. For a picture in
    pixels it is the uint8 (rows, 1, channels, height, width) of the unflipped one."""
    columns = {"source_digests": digests, "value_digests": value_digests}
    _write_rows(_beside(shard, f"condition-{name}"), "values", rows, columns)


def input_shape(form: ConditionInput, latent_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one stored value: (channels, height, width) for a picture, and (size,) for a vector."""
    return (form.size, *latent_shape[1:]) if form.is_picture else (form.size,)


def damaged(path: Path, how: str) -> DamagedFile:
    return DamagedFile(
        f"{path} is damaged: {how}. To mend it, run the command that made it again: vca-gen encode, or train."
    )


def _read_column(file: IO[bytes], start: int, entry: dict[str, Any]) -> np.ndarray:
    """The tensor that an entry of the header describes. A damaged entry may claim more bytes than the file has."""
    begin, end = entry["data_offsets"]
    file.seek(start + begin)
    content = file.read(min(end - begin, os.fstat(file.fileno()).st_size))
    return np.frombuffer(content, _DTYPES[entry["dtype"]]).reshape(entry["shape"])


@dataclass(frozen=True, eq=False)
class Shard:
    """A safetensors file of rows, with its small columns held in memory.

    In a shard itself, a row is one image's posterior, as (2 x channels, height, width), in two views: unflipped and
    flipped. The files of crops and of conditions beside it have the same form. Pixels are stored as one view of bytes,
    and read as if they had been stored so. Rows are read straight from the file, since a memory map would count each
    page touched as the process's memory.
    """

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    """(rows, views, ...)."""
    columns: dict[str, np.ndarray]
    checksum: int | None
    """The CRC-32 of the columns, which covers the rows too through `row_crc32`. None if the cache has no checksums."""
    rows_name: str
    _opened_beside: dict[str, "Shard"] = field(default_factory=dict)
    _open_files: dict[int, tuple[FileIO, threading.Lock]] = field(default_factory=dict)
    """By process, since a fork would share the file's position."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open_files": {}}

    @classmethod
    def open(cls, path: Path, checked: bool = True, rows_name: str = "moments") -> Self:
        try:
            with path.open("rb") as file:
                start = 8 + min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
                header = json.loads(file.read(start - 8))
                metadata, rows = header.pop("__metadata__", {}), header.pop(rows_name)
                columns = {name: _read_column(file, start, entry) for name, entry in header.items()}
            (begin, end), dtype, shape = rows["data_offsets"], rows["dtype"], rows["shape"]
            size = np.dtype(_DTYPES[dtype]).itemsize * math.prod(shape)
            if checked:
                checksum = int(metadata["crc32"])
                columns_fit = checksum == _checksum(columns, shape)
            else:
                checksum = None
                columns_fit = len(columns["labels"]) == shape[0] and shape[1] == 2
            fits = columns_fit and dtype in _ROW_TYPES[rows_name] and end - begin == size
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged(path, "its header cannot be read") from None
        if not fits:
            raise damaged(path, "its labels or their header fail their checksum")
        return cls(path, start + begin, dtype, tuple(shape), columns, checksum, rows_name)

    def __len__(self) -> int:
        return self.shape[0]

    @functools.cached_property
    def holds_pixels(self) -> bool:
        """Whether its rows are bytes that stand for what a model sees."""
        return self.dtype == "U8" and self.rows_name != "pixels"

    @property
    def row_shape(self) -> tuple[int, ...]:
        if self.holds_pixels and self.rows_name == "moments":
            return 2 * self.shape[2], *self.shape[3:]
        return self.shape[2:]

    def _fill(self, buffer: memoryview, offset: int) -> int:
        """Reads into the buffer, and returns the number of bytes. Several threads may call it at once."""
        process = os.getpid()
        if process not in self._open_files:
            file = self.path.open("rb", buffering=0)
            if len(_KEPT_OPEN) >= _MOST_KEPT_OPEN:
                with file:
                    file.seek(offset)
                    return file.readinto(buffer)
            _KEPT_OPEN.add(file)
            weakref.finalize(self, file.close)
            self._open_files[process] = file, threading.Lock()
        file, lock = self._open_files[process]
        with lock:
            file.seek(offset)
            return file.readinto(buffer)

    def read_stored(self, values: np.ndarray, row: int, view: int = 0) -> None:
        """Fills `values`, a contiguous array of one view's stored shape and type, and checks it."""
        buffer, size = values.data, values.nbytes
        if self._fill(buffer, self.offset + (self.shape[1] * row + view) * size) != size:
            raise damaged(self.path, "it is cut short")
        if self.checksum is None:
            # No image gives a row of zeros, which is what a lost block of a disk reads as.
            if not (values.any() and np.isfinite(values).all()):
                raise damaged(self.path, f"row {row} is all zeros or not finite")
        elif crc32(buffer) != self.columns["row_crc32"].item(row, view) % 2**32:
            raise damaged(self.path, f"row {row} fails its checksum")

    def read_into(self, values: np.ndarray, row: int, view: int = 0) -> None:
        """Fills `values`, a contiguous array of `row_shape`, and checks it."""
        if not self.holds_pixels:
            return self.read_stored(values, row, view)
        pixels = np.empty(self.shape[2:], np.uint8)
        self.read_stored(pixels, row)
        _PIXEL_VALUES.take(pixels[..., ::-1] if view else pixels, out=values[: len(pixels)], mode="wrap")
        values[len(pixels) :] = 0

    def read(self, row: int, view: int = 0) -> np.ndarray:
        values = np.empty(self.row_shape, np.float32 if self.holds_pixels else _DTYPES[self.dtype])
        self.read_into(values, row, view)
        return values

    def check_rows(self) -> None:
        values = np.empty(self.shape[2:], _DTYPES[self.dtype])
        for row, view in np.ndindex(self.shape[:2]):
            self.read_stored(values, row, view)

    def crops(self, image_shape: tuple[int, ...]) -> "Shard":
        """The file of the uint8 crops, (channels, height, width), that these rows were encoded from."""
        return self if self.holds_pixels else self._file_beside("crops", "pixels", image_shape)

    def inputs(self, name: str, form: ConditionInput) -> "Shard":
        """The file of one condition of these rows, unflipped and flipped: a picture's latents, or a vector."""
        return self._file_beside(f"condition-{name}", "values", input_shape(form, self.row_shape))

    def _file_beside(self, kind: str, rows_name: str, row_shape: tuple[int, ...]) -> "Shard":
        if kind not in self._opened_beside:
            found = Shard.open(_beside(self.path, kind), rows_name=rows_name)
            same_images = np.array_equal(found.columns["source_digests"], self.columns["source_digests"])
            if not same_images or found.row_shape != row_shape:
                raise damaged(found.path, f"it does not hold the images of {self.path.name}")
            self._opened_beside[kind] = found
        return self._opened_beside[kind]
