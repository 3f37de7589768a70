"""Reads our latent cache: a manifest, and safetensors shards of `moments` (rows, 2 flips, 2C, h, w) and `labels`."""

import bisect
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from vca_gen.data.examples import Examples
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import read_json, require_known_version
from vca_gen.runtime.settings import Settings

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Written first, so that an unfinished cache is known for one and continues only under the same settings.
PLAN = "encoding.json"


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    vae: str
    crop: str = "adm-centre"
    pixel_range: tuple[int, int] = (-1, 1)
    image_size: int
    shape: tuple[int, int, int]
    class_names: list[str]
    identity: dict[str, Any]
    shard_size: int
    shard_rows: list[int]
    shard_bytes: list[int]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = read_json(path)
        require_known_version(content.get("format_version", 0), FORMAT_VERSION, path)
        return cls.parse(content)


def is_cache(folder: Path) -> bool:
    """An image folder may have a manifest.json of its own."""
    return (folder / MANIFEST).is_file() and b'"shard_rows"' in (folder / MANIFEST).read_bytes()


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


def shard_index(path: Path) -> tuple[int, np.ndarray]:
    """The file offset of the first row, and the labels."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        begin, end = header["labels"]["data_offsets"]
        file.seek(8 + header_size + begin)
        return 8 + header_size + header["moments"]["data_offsets"][0], np.frombuffer(file.read(end - begin), "<i4")


class LatentCache(Examples):
    """Rows are read straight from the files: a memory map would count each page touched against the process."""

    def __init__(self, folder: Path) -> None:
        manifest = Manifest.read(folder / MANIFEST)
        self.class_names, self.image_size, self.vae = manifest.class_names, manifest.image_size, manifest.vae
        self.shape, self.identity = manifest.shape, manifest.identity
        self._paths = [shard_path(folder, index) for index in range(len(manifest.shard_rows))]
        self._starts = list(itertools.accumulate(manifest.shard_rows, initial=0))
        self._indices: dict[int, tuple[int, np.ndarray]] = {}
        self._row_shape = (2 * self.shape[0], *self.shape[1:])
        for path, size in zip(self._paths, manifest.shard_bytes, strict=True):
            if not path.is_file() or path.stat().st_size != size:
                raise UserError(f"{path} is missing or cut short. Run the same vca-gen encode command to mend it.")

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        shard = bisect.bisect_right(self._starts, index) - 1
        if shard not in self._indices:
            self._indices[shard] = shard_index(self._paths[shard])
        offset, labels = self._indices[shard]
        row, size = index - self._starts[shard], 4 * math.prod(self._row_shape)
        descriptor = os.open(self._paths[shard], os.O_RDONLY)
        try:
            content = os.pread(descriptor, size, offset + (2 * row + flip) * size)
        finally:
            os.close(descriptor)
        return np.frombuffer(content, "<f4").reshape(self._row_shape), int(labels[row])
