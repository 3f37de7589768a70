"""The one rule for outputs: a job replaces only its own kind of output, which it knows by a mark in the file.

Each output is checked before the work starts, and has one writer while it runs.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import Timeout

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.files import (
    file_lock,
    remove_partial_files,
    require_utf8,
    sibling_of,
    user_path,
    write_text,
)
from vca_gen.runtime.storage.fingerprints import sha256_of

RUN_CONFIG = "config.yaml"
RUN_HEADING = "# Written by vca-gen at each start. Edits count only when you pass this file as --config.\n"
RUN_MARK = b"# Written by vca-gen"
ORIGIN_FILE = ".origin"
"""In a folder of samples: the model that drew them."""
USUAL_GRID_NAME = r"samples?(-\d+)?\.png|walk(-\d+)?\.gif"
TABLE_MARK = "Written by vca-gen report."
# Pictures, PDFs and sets of samples carry the tag that `tag_of` gives. JSON files are known by their top-level keys,
# and a few more kinds by other marks.
_JSON_KEYS = {"result": {"metrics", "protocol", "skipped"}, "benchmark": {"rows", "matrix_tflops"}}
_MARKS = {
    "picture": rb"vca-gen [a-z' ]+\0",
    # Any grid or plot, as opposed to a single sample.
    "figure": rb"vca-gen [a-z' ]+(?<! image)\0",
    "statistics": rb"\A(?!.*arr_0\.npy).*provenance\.npy",
    "list of samples": rb'\A\{"file_name": "([^\n]*/)?\d{6}[^\n]*"class_index": \d+\}',
    # At the very start or end, since a user's document may have one of our tables pasted into it.
    "table": rb"\A% MARK|<!-- MARK -->\s*\Z".replace(b"MARK", re.escape(TABLE_MARK.encode())),
}
_ENDINGS = {"result": ".json", "benchmark": ".json", "statistics": ".npz", "samples": ".npz"}
# Every mark lies within this distance of the file's start or end, so that no large file need be read.
_MARKED_BYTES = 2**14


def tag_of(kind: str) -> str:
    return f"vca-gen {kind}"


def mark_from_beside(path: Path) -> None:
    """Marks a table by a hidden file that holds its digest, so that one which the user has edited is no longer ours."""
    write_text(sibling_of(path, "mark"), sha256_of(path))


def _top_level_keys(path: Path) -> set[str]:
    """The keys of the JSON object in a file. A damaged file, or one of another format, has none."""
    with path.open("rb") as file, suppress(ValueError, TypeError):
        if b"{" in (start := file.read(16)):
            return set(dict(json.loads(start + file.read())))
    return set()


def is_own(path: Path, kind: str) -> bool:
    """Whether the file is an output of ours, of that kind."""
    if not path.is_file():
        return False
    if kind in _JSON_KEYS:
        return _JSON_KEYS[kind] <= _top_level_keys(path)
    if kind == "table" and (beside := sibling_of(path, "mark")).is_file():
        return beside.read_bytes() == sha256_of(path).encode()
    with path.open("rb") as file:
        start = file.read(_MARKED_BYTES)
        file.seek(max(len(start), path.stat().st_size - _MARKED_BYTES))
        ends = start + file.read()
    # A tag ends with a zero in EXIF, with a bracket in a PDF, and with the file in a zip's comment.
    mark = _MARKS.get(kind, tag_of(kind).encode() + rb"(\0|\)|\Z)")
    return bool(re.search(mark, ends, re.DOTALL))


def is_run_folder(folder: Path) -> bool:
    config = folder / RUN_CONFIG
    return config.is_file() and config.read_bytes().startswith(RUN_MARK)


def run_of(weights: Path) -> Path | None:
    """The run's folder, for that folder itself, its `checkpoints` folder or one of its checkpoints."""
    folder = weights.parent if weights.is_file() else weights
    if folder.name == "checkpoints":
        folder = folder.parent
    elif weights.is_file() and weights.name != "best.safetensors":
        return None
    return folder if is_run_folder(folder) else None


def require_own(path: Path, flag: str, kind: str) -> None:
    """Raises if `path` is a file other than our own output of that kind. An empty one, as mktemp makes, passes."""
    if path.is_file() and path.stat().st_size and not is_own(path, kind):
        raise UserError(
            f"{flag} {path} exists and is not marked as an earlier {kind} file, so it is left alone. Choose another "
            "name, or delete it."
        )


def require_same_model(recorded: str | None, origin: str, path: Path | str, flag: str) -> None:
    """Raises unless the output at `path`, whose record names the model that it came from, came from this `origin`."""
    if recorded != origin:
        holds = "holds" if recorded else "does not name its model, and may hold"
        raise UserError(
            f"{flag} {path} {holds} the work of another model, so it is left alone. Choose another name, or delete it."
        )


def check_output(path: Path, flag: str, inputs: Iterable[Path | str | None] = (), folder: bool = False) -> None:
    """Raises if `path` cannot be written or would overwrite one of `inputs`, so that a job fails before its work."""
    require_utf8(path.resolve())
    if path.resolve() in [user_path(each).resolve() for each in inputs if each]:
        raise UserError(f"{flag} {path} would overwrite another of this command's files. Choose another name.")
    if path.exists() and path.is_dir() != folder:
        raise UserError(f"{flag} takes a {'folder' if folder else 'file'} name, and {path} is not one.")
    home = path.absolute() if folder else path.absolute().parent
    above = next(place for place in (home, *home.parents) if place.exists())
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise UserError(f"{flag} {path} cannot be written: {above} is not a folder that you may write in.")


def keep_out_of(path: Path, flag: str, images: Iterable[Path | str | None]) -> None:
    """Raises if `path` is inside one of the image folders, where a picture would later be read as data."""
    if any(map(is_run_folder, path.resolve().parents)) or re.fullmatch(USUAL_GRID_NAME, path.name):
        return  # Those are never read as data.
    for folder in (user_path(each).resolve() for each in images if each):
        if folder.is_dir() and path.resolve().is_relative_to(folder):
            is_hidden = any(part.startswith(".") for part in path.resolve().relative_to(folder).parts)
            if not is_hidden:
                raise UserError(f"{flag} {path} would put pictures among the images in {folder}. Choose another place.")


class Outputs(ExitStack):
    """Checks a command's output files and folders before its work starts, and holds their locks until it exits."""

    def __init__(self, inputs: Iterable[Path | str | None] = ()) -> None:
        super().__init__()
        self._inputs = [user_path(each) for each in inputs if each]
        self._claimed: list[Path] = []

    def file(self, path: Path, flag: str, kind: str) -> None:
        """Claims a file, which may replace only an earlier one of the same kind."""
        check_output(path, flag, [*self._inputs, *self._claimed])
        require_own(path, flag, kind)
        if kind in _ENDINGS and path.suffix[1:].isalpha() and path.suffix.lower() != _ENDINGS[kind]:
            raise UserError(f"{flag} writes a {_ENDINGS[kind]} file, and {path} has another ending.")
        self._hold(path, flag)
        remove_partial_files(path.parent, of=path)

    def folder(self, path: Path, flag: str) -> None:
        check_output(path, flag, [*self._inputs, *self._claimed], folder=True)
        self._hold(path.resolve(), flag)

    def _hold(self, path: Path, flag: str) -> None:
        self._claimed.append(path)
        for missing in reversed([folder for folder in path.parents if not folder.exists()]):
            missing.mkdir(exist_ok=True)
            self.callback(_tidy_up, missing.rmdir)
        lock_file = sibling_of(path, "lock")
        try:
            self.enter_context(file_lock(lock_file))
        except Timeout:
            raise UserError(f"Another job is writing {flag} {path}. Stop it, or choose another name.") from None
        except OSError:
            pass  # Where the file system has no locks, the output is still written whole.
        self.callback(_tidy_up, lock_file.unlink)


def _tidy_up(remove: Callable[[], None]) -> None:
    """Removes a lock file or an empty folder where it can. The job has done its work either way."""
    with suppress(OSError):
        remove()
