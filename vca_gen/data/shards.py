"""One file of a latent cache. docs/data.md has its layout."""

import json
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vca_gen.runtime.tensor_files import DamagedFile, write_tensors

_DTYPES = {"I32": "<i4", "I64": "<i8", "F64": "<f8"}
_LONGEST_HEADER = 2**16


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def _checksum(columns: dict[str, np.ndarray], moments_shape: list[int]) -> int:
    checksum = zlib.crc32(repr(moments_shape).encode())
    for name, values in sorted(columns.items()):
        checksum = zlib.crc32(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes(), checksum)
    return checksum


def write_shard(path: Path, moments: Tensor, labels: np.ndarray, sources: np.ndarray, digests: np.ndarray) -> None:
    """`moments` is (rows, 2 flips, 2C, h, w). A row's source is its image's place in the listing of the images."""
    moments = moments.contiguous()
    means, spreads = moments.double().chunk(2, dim=2)
    sums = [values.sum((0, 1, 3, 4)) for values in (means, means.square() + spreads.square())]
    row_checksums = [zlib.crc32(row.data) for row in moments.flatten(0, 1).numpy()]
    columns: dict[str, np.ndarray] = {
        "labels": labels.astype(np.int32),
        "sources": sources.astype(np.int64),
        "source_digests": digests.astype(np.int64),
        "row_crc32": np.array(row_checksums, np.uint32).view(np.int32).reshape(-1, 2),
        "channel_sums": torch.stack(sums).numpy(),
    }
    tensors = {"moments": moments} | {name: torch.from_numpy(values) for name, values in columns.items()}
    write_tensors(path, tensors, {"crc32": str(_checksum(columns, list(moments.shape)))})


def damaged(path: Path, how: str) -> DamagedFile:
    return DamagedFile(f"{path} is damaged: {how}. Run the same vca-gen encode command to mend it.")


@dataclass(frozen=True)
class Shard:
    """All of a shard but its rows. Those are read straight from the file, since a memory map would count each page
    touched against the process."""

    path: Path
    offset: int
    row_shape: tuple[int, ...]
    columns: dict[str, np.ndarray]
    checksum: int | None
    """Of the columns, and so through `row_crc32` of everything. Format version 1 has none."""

    @classmethod
    def open(cls, path: Path, checked: bool = True) -> "Shard":
        try:
            with path.open("rb") as file:
                start = 8 + min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
                header = json.loads(file.read(start - 8))
                recorded, moments, columns = header.pop("__metadata__", {}), header.pop("moments"), {}
                for name, entry in header.items():
                    file.seek(start + entry["data_offsets"][0])
                    content = file.read(min(np.diff(entry["data_offsets"])[0], os.fstat(file.fileno()).st_size))
                    columns[name] = np.frombuffer(content, _DTYPES[entry["dtype"]]).reshape(entry["shape"])
                begin, end = moments["data_offsets"]
                fits = moments["dtype"] == "F32" and end - begin == 4 * math.prod(moments["shape"])
                fits &= len(columns["labels"]) == moments["shape"][0]
                checksum = int(recorded["crc32"]) if checked else None
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged(path, "its header cannot be read") from None
        if not fits or checksum not in (None, _checksum(columns, moments["shape"])):
            raise damaged(path, "its labels or their header fail their checksum")
        return cls(path, start + begin, tuple(moments["shape"][2:]), columns, checksum)

    def __len__(self) -> int:
        return len(self.columns["labels"])

    def read(self, row: int, flip: bool) -> np.ndarray:
        size = 4 * math.prod(self.row_shape)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            content = os.pread(descriptor, size, self.offset + (2 * row + flip) * size)
        finally:
            os.close(descriptor)
        if len(content) != size:
            raise damaged(self.path, "it is cut short")
        values = np.frombuffer(content, "<f4").reshape(self.row_shape)
        if self.checksum is None:
            # No image gives a row of zeros, which is what a lost block of a disk reads as.
            if not (values.any() and np.isfinite(values).all()):
                raise damaged(self.path, f"row {row} is all zeros or not finite")
        elif zlib.crc32(content) != int(self.columns["row_crc32"][row, int(flip)]) % 2**32:
            raise damaged(self.path, f"row {row} fails its checksum")
        return values

    def check_rows(self) -> None:
        for row in range(len(self)):
            for flip in (False, True):
                self.read(row, flip)
