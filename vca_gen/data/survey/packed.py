"""Finds the pictures that lie packed in archives, arrays and tables beside a set's own, where no reader takes them."""

import glob
import mimetypes
import posixpath
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from vca_gen.data.images import has_picture_ending
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.listing import is_visible
from vca_gen.data.sources.npz import array_shape
from vca_gen.data.sources.parquet import holds_pictures
from vca_gen.data.survey.parts import excluding
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.outputs import RUN_CONFIG, is_own

_MEMBERS_TRIED, _FILES_OF_AN_ENDING = 5, 20
# How 7-Zip's, RAR's and Zstandard's files start. Python cannot look into them.
_SEALED = (b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd")
# A zip with one of these is a document or one of our runs, whose pictures are no examples.
_OF_NO_SET = ("[Content_Types].xml", "mimetype", RUN_CONFIG)


def _pictures_in(file: IO[bytes], is_zip: bool) -> Iterator[tuple[str, bytes]]:
    """The names and the bytes of a zip's or a tar's pictures, as far as it can be read."""
    with suppress(OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError):
        if is_zip:
            with zipfile.ZipFile(file) as packed:
                names = packed.namelist()
                if not any(posixpath.basename(name) in _OF_NO_SET for name in names):
                    yield from ((name, packed.read(name)) for name in names if _is_picture(name))
        else:
            with tarfile.open(fileobj=file) as tar:
                for member in tar:
                    if member.isfile() and _is_picture(name := posixpath.normpath(member.name)):
                        yield name, tar.extractfile(member).read()  # type: ignore[union-attr]


def _is_picture(name: str) -> bool:
    return has_picture_ending(name) and is_visible(name)


def _is_a_stack_of_pictures(array: IO[bytes]) -> bool:
    shape = array_shape(array)
    return len(shape) in (3, 4) and shape[0] > 1 and sum(side >= 8 for side in shape[1:]) == 2


def _holds_arrays_of_pictures(file: IO[bytes], name: str) -> bool:
    ending = Path(name).suffix.lower()
    with suppress(OSError, ValueError, zipfile.BadZipFile):
        if ending == ".npz":
            with zipfile.ZipFile(file) as arrays:
                return any(_is_a_stack_of_pictures(arrays.open(each)) for each in arrays.namelist())
        if ending == ".npy":
            return _is_a_stack_of_pictures(file)
        return ending == ".parquet" and holds_pictures(file)
    return False


def _candidates(source: ImageFolder) -> list[str]:
    """A few of the other files of each ending, but for those that are named after one picture."""
    stems, by_ending = {Path(name).stem for name in source.files}, defaultdict(list)
    for name in source.others:
        if Path(name).stem not in stems:
            by_ending[Path(name).suffix].append(name)
    return [name for names in by_ending.values() for name in names[:_FILES_OF_AN_ENDING]]


def require_nothing_packed(source: ImageFolder) -> None:
    """Raises for a file that holds pictures of its own. It is only a leftover if the set's pictures came out of it,
    which its content shows, or else its name."""
    members, candidates = source.members, _candidates(source)
    if not candidates:
        return
    by_name, folders = defaultdict(list), {source.root.resolve().name}
    for name in (*members.names, *members.excluded):
        by_name[posixpath.basename(name)].append(name)
        folders.update(name.split("/")[:-1])
    with_pictures = {posixpath.dirname(name) for name in source.files}
    for name in candidates:
        is_unpacked = posixpath.basename(name).partition(".")[0] in folders
        with suppress(OSError), members.open(name) as file:
            start = file.read(4)
            file.seek(0)
            if start.startswith(_SEALED):
                is_lost = not is_unpacked
            elif (mimetypes.guess_type(name)[0] or "").startswith("video/"):
                is_lost = source.by_folders and name.count("/") == 1 and posixpath.dirname(name) not in with_pictures
            elif _holds_arrays_of_pictures(file, name):
                is_lost = not is_unpacked and not is_own(source.root / name, "samples")
            else:
                file.seek(0)
                tried = list(islice(_pictures_in(file, start.startswith(b"PK")), _MEMBERS_TRIED))
                files = ((content, by_name[posixpath.basename(member)]) for member, content in tried)
                is_lost = bool(tried) and not any(content in map(members.read, names) for content, names in files)
            if is_lost:
                raise UserError(
                    f"{source.root} holds pictures as files, such as {source.files[0]}, and also {name}, whose "
                    "pictures would be left out. Unpack it there, give it alone, or pass "
                    f"{excluding([glob.escape(name)])}."
                )
