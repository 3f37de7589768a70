"""Content digests of files, cached so that each file of a large set is read only once.

A digest is remembered beside the file's size and times, as git's index does. A copy on another disk is read again, and
gives the same digests.
"""

import hashlib
import io
import os
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.progress import progress
from vca_gen.runtime.storage.files import atomic_write, cache_folder, file_lock
from vca_gen.runtime.storage.fingerprints import digest_bytes

# Smaller sets are read again each time, which is quick and leaves nothing in the cache.
FEWEST_REMEMBERED, SMALLEST_REMEMBERED = 2000, 2**22
_FILES_A_TASK, _READERS = 256, 16
# A file written this lately could change again within the same tick of its clock.
_SETTLING_NANOSECONDS = 2 * 10**9
_UNKNOWN = 0


def _stamp(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        return _UNKNOWN
    if abs(time.time_ns() - status.st_ctime_ns) < _SETTLING_NANOSECONDS:
        return _UNKNOWN
    return digest_bytes(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))


def _content(path: str) -> int:
    try:
        with open(path, "rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)
    except OSError:
        return _UNKNOWN  # Whoever needs the file reports it.


def _recall(memo: Path) -> dict[str, np.ndarray]:
    """A memo's arrays. A missing or damaged memo has none, which only costs reading the files again."""
    with suppress(Exception), zipfile.ZipFile(memo) as archive:
        return {name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
    return {}


def _digests(root: str, names: Sequence[str], known: np.ndarray) -> np.ndarray:
    """(2, files): each file's stamp, and its digest. `known` holds earlier such pairs, sorted by stamp."""

    def task(start: int) -> np.ndarray:
        paths = [os.path.join(root, name) for name in names[start : start + _FILES_A_TASK]]
        stamps = np.array([_stamp(path) for path in paths], np.int64)
        found = known[:, known[0].searchsorted(stamps).clip(max=known.shape[1] - 1)]
        for index in np.flatnonzero((found[0] != stamps) | (stamps == _UNKNOWN)):
            found[1, index] = _content(paths[index])
        return np.stack([stamps, found[1]])

    pieces = []
    with progress(total=len(names), desc=f"fingerprinting {Path(root).name}", unit=" files") as bar:
        for piece in prefetch(task, range(0, len(names), _FILES_A_TASK), _READERS):
            pieces.append(piece)
            bar.update(piece.shape[1])
    return np.concatenate(pieces, axis=1)


def _memo_of(real: str) -> Path:
    return cache_folder() / "digests" / f"{hashlib.sha256(os.fsencode(real)).hexdigest()[:20]}.npz"


def _taking_turns(memo: Path) -> ExitStack:
    """Locks the memo, so that the first rank reads the files for all. With no cache folder each rank reads them."""
    stack = ExitStack()
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(file_lock(memo.with_suffix(".lock"), waits=True))
    return stack


def _remember(memo: Path, arrays: dict[str, Any]) -> None:
    with suppress(UserError, OSError), atomic_write(memo) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def file_digests(root: Path, names: Sequence[str]) -> np.ndarray:
    """An int64 for each file under `root`, which depends on its bytes alone."""
    real = os.path.realpath(root)
    if len(names) < FEWEST_REMEMBERED:
        return np.array([_content(os.path.join(real, name)) for name in names], np.int64)
    memo = _memo_of(real)
    with _taking_turns(memo) as stack:
        known = _recall(memo).get("pairs", np.zeros((2, 1), np.int64))
        if memo.exists():
            stack.close()
        pairs = _digests(real, names, known)
        settled = pairs[:, (pairs != _UNKNOWN).all(0)]
        settled = settled[:, settled[0].argsort()]
        if settled.size and not np.array_equal(settled, known):
            _remember(memo, {"pairs": settled})
    return pairs[1]


def remembered(path: Path, compute: Callable[[Path], dict[str, np.ndarray]], kind: str = "") -> dict[str, np.ndarray]:
    """Returns `compute(path)`, cached for a large file until it changes. `kind` separates the cache entries of
    different computations on one file."""
    real = os.path.realpath(path)
    if os.path.getsize(real) < SMALLEST_REMEMBERED or (stamp := _stamp(real)) == _UNKNOWN:
        return compute(path)
    memo = _memo_of(real + kind)
    with _taking_turns(memo):
        arrays = _recall(memo)
        if arrays.pop("stamp", None) == stamp:
            return arrays
        arrays = compute(path)
        _remember(memo, arrays | {"stamp": np.array(stamp)})
    return arrays
