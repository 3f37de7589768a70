"""ADM's .npz of images, `arr_0` as uint8 (N, H, W, 3), read and written a batch at a time."""

import io
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.settings.limits import MOST_IMAGE_SIDE
from vca_gen.runtime.storage.files import atomic_write
from vca_gen.runtime.storage.outputs import tag_of

IMAGES = "arr_0"
_IMAGES_FILE = f"{IMAGES}.npy"
MOST_ARRAY_BYTES = 4 * 2**30


@contextmanager
def reading_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                archive.open(member).close()  # It compares the two copies of the member's name.
            yield archive
    except (UserError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Damage surfaces in zipfile, zlib, numpy and Python's own parser, each in its own way.
        raise UserError(f"{path} is damaged, or is not a readable .npz file: {first_line(error)}.") from None


def read_arrays(path: Path, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Loads the arrays among `names` that the .npz file has."""
    arrays = {}
    with reading_npz(path) as archive:
        for name in names:
            if f"{name}.npy" not in archive.namelist():
                continue
            if archive.getinfo(f"{name}.npy").file_size > MOST_ARRAY_BYTES:
                raise UserError(f"{name} in {path} is past the limit of {MOST_ARRAY_BYTES // 2**30} GiB.")
            # Only a member that is read to its end has its checksum compared.
            arrays[name] = npy.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
    return arrays


def array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of the array in an .npy file, whether it is column-major, and its type."""
    reader = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return reader(file)


def _read_header(file: IO[bytes], archive: zipfile.ZipFile, path: Path) -> tuple[int, ...]:
    shape, column_major, dtype = array_header(file)
    if dtype != np.uint8 or column_major or len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or 0 in shape:
        raise UserError(
            f"{IMAGES} in {path} is {dtype} {shape}. It must be row-major uint8 (images, height, width, 3)."
        )
    if max(shape[1:3]) > MOST_IMAGE_SIDE:
        raise UserError(f"The images in {path} are {shape[1]} x {shape[2]}. The limit is {MOST_IMAGE_SIDE:,} a side.")
    if file.tell() + math.prod(shape) != archive.getinfo(_IMAGES_FILE).file_size:
        raise UserError(f"{path} is damaged: {IMAGES} is not as long as its shape {shape} says.")
    return shape


def image_shape(path: Path) -> tuple[int, ...] | None:
    with reading_npz(path) as archive:
        if _IMAGES_FILE not in archive.namelist():
            return None
        return _read_header(archive.open(_IMAGES_FILE), archive, path)


def read_images(path: Path, batch_size: int, count: int) -> Iterator[Tensor]:
    """The first `count` images, as uint8 (batch, channels, height, width)."""
    with reading_npz(path) as archive, archive.open(_IMAGES_FILE) as file:
        shape = _read_header(file, archive, path)
        for start in range(0, count, batch_size):
            size = min(batch_size, count - start)
            batch = np.frombuffer(file.read(size * math.prod(shape[1:])), np.uint8).reshape(size, *shape[1:3], -1)
            yield torch.from_numpy(batch.copy()).permute(0, 3, 1, 2)
        while file.read(2**24):  # The checksum comes at the end.
            pass


@contextmanager
def writing_images(
    path: Path, labels: Tensor, height: int, width: int, origin: str = ""
) -> Iterator[Callable[[Tensor], object]]:
    """Yields a function that appends a batch. The labels go in `arr_1`, as ADM's own sampler has them."""
    with atomic_write(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = f"{origin} {tag_of('samples')}".encode()
        with archive.open("arr_1.npy", "w") as file:
            npy.write_array(file, labels.numpy())
        with archive.open(_IMAGES_FILE, "w", force_zip64=True) as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), height, width, 3)}
            npy.write_array_header_1_0(file, header)
            yield lambda batch: file.write(batch.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy().tobytes())


def recorded_origin(path: Path) -> str:
    """The origin of the model whose samples `writing_images` wrote there."""
    with reading_npz(path) as archive:
        return archive.comment.decode(errors="replace").partition(" ")[0]
