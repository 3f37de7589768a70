"""Files that appear whole or not at all, and folders with one writer."""

import errno
import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from vca_gen.runtime.errors import UserError

_PARTIAL = ".partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only once it is whole and on the disk."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        yield scratch
        # safetensors replaces the file with one that only its owner can read.
        scratch.chmod(usual_mode)
        _sync(scratch)
        scratch.replace(path)
        _sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Could not write {path}: {error}. Files saved earlier are untouched.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def remove_partial_files(folder: Path) -> None:
    """Clears what killed writers left, ours and safetensors'. The caller must hold the folder's lock."""
    for pattern in (f".*{_PARTIAL}", ".tmp??????"):
        for leftover in folder.glob(pattern):
            leftover.unlink()


def check_output(path: Path | None, flag: str, inputs: Iterable[Path | str | None] = (), folder: bool = False) -> None:
    """Raises before the long work what writing its result would raise, or destroy, after it."""
    if path is None:
        return
    if path.resolve() in [Path(each).expanduser().resolve() for each in inputs if each]:
        raise UserError(f"{flag} {path} would overwrite another of this command's files. Choose another name.")
    if path.exists() and path.is_dir() != folder:
        raise UserError(f"{flag} takes a {'folder' if folder else 'file'} name, and {path} is not one.")
    above = next(place for place in ((path if folder else path.parent) / "_").absolute().parents if place.exists())
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise UserError(f"{flag} {path} cannot be written: {above} is not a folder that you may write in.")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def require_known_version(found: int, newest: int, path: Path) -> None:
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this vca-gen reads up to {newest}. Upgrade vca-gen to open it."
        )


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds the folder against other processes. The system frees the lock when its holder dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"Could not lock {folder}: {error}. Use a file system that has locks.") from None
            raise UserError(f"Another job is writing to {folder}. Stop it, or choose another folder.") from None
        yield
