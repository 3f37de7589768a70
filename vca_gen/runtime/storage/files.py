"""Files that appear whole or not at all, and folders with one writer."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

from vca_gen.runtime.errors import UserError

_PARTIAL = ".partial"


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. As in a shell, `~name` of an unknown user stays as it is."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    return user_path(os.environ.get("VCA_GEN_CACHE") or "~/.cache/vca-gen")


def free_bytes(path: Path) -> int:
    """The room on the disk that holds the path, or would hold it."""
    path = path.absolute()
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def sibling_of(path: Path, ending: str) -> Path:
    """A hidden file that belongs to `path`. Its name is short, however long that of `path` is."""
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}.{ending}")


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only a file that is open for writing.
        os.fsync(file.fileno())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only once it is whole and on the disk."""
    scratch = sibling_of(path, uuid.uuid4().hex + _PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        yield scratch
        # safetensors replaces the file with one that only its owner can read.
        scratch.chmod(usual_mode)
        _sync_file(scratch)
        scratch.replace(path)
        _sync_file(path)  # A journalling file system commits the new name with it. Not every system syncs a folder.
    except (OSError, SafetensorError) as error:
        raise UserError(f"Could not write {path}: {error}. Files saved earlier are untouched.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


@contextmanager
def folder_written_whole(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, which takes the place of `path` once it is filled. `path` must be empty or absent."""
    scratch = sibling_of(path.resolve(), "partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.is_dir():
            path.rmdir()  # Windows renames onto no folder, not even an empty one.
        scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_partial_files(folder: Path, of: Path | None = None) -> None:
    """Deletes the scratch files that killed writers left, ours and safetensors'. The caller must hold the folder's lock
    or, to clear only those of the file `of`, that file's lock."""
    patterns = [sibling_of(of, f"*{_PARTIAL}").name] if of else [f".*{_PARTIAL}", ".tmp??????"]
    for pattern in patterns:
        for leftover in folder.glob(pattern):
            leftover.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def require_known_version(found: int, newest: int, path: Path) -> None:
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this vca-gen reads up to {newest}. Upgrade vca-gen to open it."
        )


def file_lock(path: Path, waits: bool = False) -> BaseFileLock:
    """A lock that the system frees however its holder ends. Where the file system has none, taking it raises OSError:
    filelock's fallback is a marker file, which a killed job would leave for the next one to wait on."""
    return FileLock(path, blocking=waits, fallback_to_soft=False)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Creates the folder and holds its lock. Raises if another job holds it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = file_lock(folder / ".lock").acquire()
    except Timeout:
        raise UserError(f"Another job is writing to {folder}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise UserError(f"Could not lock {folder}: {error}. It must be writable, and have locks.") from None
    with lock:
        yield


def require_utf8(path: Path) -> None:
    """Raises if the path is not UTF-8, which safetensors and the plotting library require."""
    if any("\ud800" <= character <= "\udfff" for character in str(path)):
        raise UserError(f"The name {str(path)!a} is not UTF-8. Rename it, or choose another.")
