"""A command's outputs: each is checked before the work starts, and has one writer while it runs."""

import errno
import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output, locked, remove_partial_files, sibling_of, user_path


def is_json_with(*keys: str) -> Callable[[Path], bool]:
    """A predicate for whether a file holds a JSON object with all these keys, which marks one sort of our outputs."""

    def test(path: Path) -> bool:
        with path.open("rb") as file, suppress(ValueError):
            return file.read(1) == b"{" and set(keys) <= json.loads(b"{" + file.read()).keys()
        return False

    return test


def require_own(path: Path, flag: str, sort: str, is_own: Callable[[Path], bool]) -> None:
    """Raises if `path` is a file that `is_own` does not recognise as ours. An empty one, as mktemp makes, passes."""
    if path.is_file() and path.stat().st_size and not is_own(path):
        raise UserError(
            f"{flag} {path} exists and is not marked as an earlier {sort}, so it is left alone. Choose another "
            "name, or delete it."
        )


def keep_out_of(path: Path, flag: str, images: Iterable[Path | str | None]) -> None:
    """Raises if `path` is inside one of the image folders, where a picture would later be read as data."""
    for folder in (user_path(each).resolve() for each in images if each):
        inside = path.resolve().relative_to(folder).parts if path.resolve().is_relative_to(folder) else None
        if folder.is_dir() and inside is not None and not any(part.startswith(".") for part in inside):
            raise UserError(f"{flag} {path} would put pictures among the images in {folder}. Choose another place.")


class Outputs(ExitStack):
    """Checks a command's output files and folders before its work starts, and holds their locks until it exits."""

    def __init__(self, inputs: Iterable[Path | str | None] = ()) -> None:
        super().__init__()
        self._inputs = [user_path(each) for each in inputs if each]
        self._claimed: list[Path] = []

    def file(self, path: Path, flag: str, sort: str, is_own: Callable[[Path], bool]) -> None:
        """Claims a file, which may replace only an earlier one of the same sort."""
        check_output(path, flag, [*self._inputs, *self._claimed])
        require_own(path, flag, sort, is_own)
        self._hold(path, flag)
        remove_partial_files(path.parent, of=path)

    def folder(self, path: Path, flag: str) -> None:
        check_output(path, flag, [*self._inputs, *self._claimed], folder=True)
        self._hold(path.resolve(), flag)

    def _hold(self, path: Path, flag: str) -> None:
        self._claimed.append(path)
        for missing in reversed([folder for folder in path.parents if not folder.exists()]):
            missing.mkdir(exist_ok=True)
            self.callback(_remove_if_empty, missing)
        try:
            self.enter_context(locked(sibling_of(path, "lock"), vanishes=True))
        except OSError as error:
            # Where the file system has no locks the output is still written whole, only unguarded.
            if error.errno == errno.EAGAIN:
                raise UserError(f"Another job is writing {flag} {path}. Stop it, or choose another name.") from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        os.rmdir(folder)
