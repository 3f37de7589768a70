"""Finds the pictures that lie packed in archives, arrays and tables beside a set's own, where no reader takes them."""

import glob
import mimetypes
import posixpath
import tarfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, cast

from vca_gen.data.images import has_picture_ending
from vca_gen.data.sources.containers import kind_of_shard
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.listing import evenly_spaced, is_visible
from vca_gen.data.sources.npz import array_header
from vca_gen.data.sources.parquet import holds_pictures
from vca_gen.data.survey.parts import excluding
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.outputs import RUN_CONFIG, RUN_MARK, is_own

_MEMBERS_TRIED, _FILES_OF_AN_ENDING = 16, 20
# How 7-Zip's, RAR's and Zstandard's files start. Python cannot look into them.
_SEALED = (b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd")
# A zip with one of these is an office document or a book, whose pictures are no examples.
_OF_A_DOCUMENT = {"[Content_Types].xml", "mimetype"}


def _is_picture(name: str) -> bool:
    return has_picture_ending(name) and is_visible(name)


def _is_a_stack_of_pictures(array: IO[bytes]) -> bool:
    """Floats of three axes are more often a network's features."""
    shape, _, dtype = array_header(array)
    has_two_sides = sum(side >= 8 for side in shape[1:]) == 2
    return (len(shape) == 4 or (len(shape) == 3 and dtype.kind == "u")) and shape[0] > 1 and has_two_sides


def _holds_arrays_of_pictures(file: IO[bytes], ending: str) -> bool:
    if ending == ".npz":
        with zipfile.ZipFile(file) as arrays:
            return any(_is_a_stack_of_pictures(arrays.open(each)) for each in arrays.namelist())
    return _is_a_stack_of_pictures(file) if ending == ".npy" else holds_pictures(file)


class _Leftovers:
    """Tells a file that holds pictures of its own from a leftover, out of which the set's pictures came."""

    def __init__(self, source: ImageFolder) -> None:
        self.source, self.by_name, self.folders = source, defaultdict(list), {source.root.resolve().name}
        for name in (*source.members.names, *source.members.excluded):
            self.by_name[posixpath.basename(name)].append(name)
            self.folders.update(name.split("/")[:-1])
        self.folders_with_pictures = {posixpath.dirname(name) for name in source.files}

    def _lacks_many(self, members: Iterable[tuple[str, bytes]]) -> bool:
        """Whether the set lacks over a quarter of these files. A few may have been deleted since they were unpacked."""
        read = self.source.members.read
        found = [content in map(read, self.by_name[posixpath.basename(name)]) for name, content in members]
        return 4 * sum(found) < 3 * len(found)

    def _zip_is_lost(self, file: IO[bytes]) -> bool:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            configs = (archive.read(name) for name in names if posixpath.basename(name) == RUN_CONFIG)
            if _OF_A_DOCUMENT.intersection(names) or any(each.startswith(RUN_MARK) for each in configs):
                return False
            names = [name for name in names if _is_picture(name) or kind_of_shard(name) in ("zip", "tar")]
            tried = [names[at] for at in evenly_spaced(len(names), _MEMBERS_TRIED)]
            return self._lacks_many((name, archive.read(name)) for name in tried)

    def _tar_is_lost(self, file: IO[bytes]) -> bool:
        with tarfile.open(fileobj=file) as tar:
            pictures = (each for each in tar if each.isfile() and _is_picture(posixpath.normpath(each.name)))
            tried = islice(pictures, _MEMBERS_TRIED)
            return self._lacks_many((each.name, cast(IO[bytes], tar.extractfile(each)).read()) for each in tried)

    def is_lost(self, name: str) -> bool:
        """A file that cannot be looked into is a leftover if a folder has its name."""
        source, ending = self.source, Path(name).suffix.lower()
        is_unpacked = posixpath.basename(name).partition(".")[0] in self.folders
        if (mimetypes.guess_type(name)[0] or "").startswith("video/"):
            is_alone = posixpath.dirname(name) not in self.folders_with_pictures
            return source.by_folders and name.count("/") == 1 and is_alone
        try:
            with source.members.open(name) as file:
                start = file.read(4)
                file.seek(0)
                if ending in (".npz", ".npy", ".parquet"):
                    is_ours = is_own(source.root / name, "samples")
                    return not (is_unpacked or is_ours) and _holds_arrays_of_pictures(file, ending)
                if start == b"PK\3\4":
                    return self._zip_is_lost(file)
                if start.startswith(_SEALED):
                    return not is_unpacked
                return kind_of_shard(name) == "tar" and self._tar_is_lost(file)
        except Exception:  # zipfile, tarfile, each codec and each reader of arrays has errors of its own.
            return not is_unpacked and (kind_of_shard(name) in ("zip", "tar") or ".zip." in name)


def _candidates(source: ImageFolder) -> Iterator[str]:
    """Every archive, and a few of the other files of each ending but for those that are named after one picture."""
    pictures, counts = {posixpath.splitext(name)[0] for name in source.files}, Counter[str]()
    stems = set(map(posixpath.basename, pictures))
    for name in source.others:
        stem, ending = posixpath.splitext(name)
        is_a_sidecar = stem in pictures or ("/" in name and posixpath.basename(stem) in stems)
        counts[ending] += not is_a_sidecar
        if (
            kind_of_shard(name)
            or ending in (".7z", ".rar")
            or (not is_a_sidecar and counts[ending] <= _FILES_OF_AN_ENDING)
        ):
            yield name


def require_nothing_packed(source: ImageFolder) -> None:
    """Raises for a file whose pictures are not among the set's."""
    candidates = list(_candidates(source))
    if candidates and (name := next(filter(_Leftovers(source).is_lost, candidates), None)):
        raise UserError(
            f"{source.root} holds pictures as files, such as {source.files[0]}, and also {name}, whose pictures would "
            f"be left out. Unpack it there, give it alone, or pass {excluding([glob.escape(name)])}."
        )
