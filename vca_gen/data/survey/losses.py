"""Finds what would be lost on the way in: pictures that no reader takes, and those that arrive without content."""

import glob
import posixpath
import tarfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from vca_gen.data.images import BrokenImage, Header, has_content, has_picture_ending, is_unreadable_picture, to_array
from vca_gen.data.labels.layouts import shared_folder, top_of
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.containers import kind_of_shard
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.listing import evenly_spaced, is_visible
from vca_gen.data.sources.members import FolderMembers
from vca_gen.data.survey.parts import excluding
from vca_gen.runtime.errors import UserError

_MEMBERS_TRIED, _PICTURES_OPENED, _SIDE_SEEN = 5, 64, 32
# A spacer or a rule of a web page is thinner than this.
_THINNEST = 4


def _pictures_in(archive: Path) -> Iterator[tuple[str, bytes]]:
    """The names and the bytes of an archive's pictures, as far as it can be read."""
    with suppress(OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as packed:
                for name in packed.namelist():
                    if has_picture_ending(name) and is_visible(name):
                        yield name, packed.read(name)
        else:
            with tarfile.open(archive) as tar:
                for member in tar:
                    name = posixpath.normpath(member.name)
                    if member.isfile() and has_picture_ending(name) and is_visible(name):
                        yield name, tar.extractfile(member).read()  # type: ignore[union-attr]


def _require_archives_unpacked(source: ImageFolder) -> None:
    """An archive beside the pictures is a leftover only if they came out of it."""
    members = source.members
    archives = [name for name in source.others if kind_of_shard(name) in ("zip", "tar")]
    if not archives or not isinstance(members, FolderMembers):
        return
    by_name = defaultdict(list)
    for name in (*members.names, *members.excluded):
        by_name[posixpath.basename(name)].append(name)
    for archive in archives:
        tried = list(islice(_pictures_in(source.root / archive), _MEMBERS_TRIED))
        if tried and not any(
            content in map(members.read, by_name[posixpath.basename(name)]) for name, content in tried
        ):
            raise UserError(
                f"{source.root} holds pictures both as files, such as {source.files[0]}, and in {archive}, which would "
                f"be left out. Unpack it there, or leave one of them out, as with {excluding([glob.escape(archive)])}."
            )


def _require_readable_classes(source: ImageFolder) -> None:
    """A folder beside the classes, with about as many files of one binary format, is a class that cannot be read."""
    if not source.by_folders or source.config.skip_broken:
        return
    wrapper = shared_folder([*source.files, *source.others])
    others = set(source.others)
    with_pictures = {top_of(name[len(wrapper) :]) for name in source.members.names if name not in others}
    if with_pictures == {""}:
        return
    stems = {Path(name).stem for name in source.files}
    groups = defaultdict(list)
    for name in source.others:
        top = top_of(name[len(wrapper) :])
        if top and top not in with_pictures and not is_unreadable_picture(name):
            groups[top, Path(name).suffix].append(name)
    fewest = max(3, min(Counter(source.labels.tolist()).values()) // 2)
    for (folder, ending), names in groups.items():
        is_about_the_pictures = 2 * len(names) > len(source) + 1 and {Path(name).stem for name in names} <= stems
        if len(names) >= fewest and not is_about_the_pictures:
            with source.members.open(names[0]) as file:
                start = file.read(1024)
            if b"\0" in start:  # No text has one.
                raise UserError(
                    f"{source.root / wrapper / folder} looks like a class, but holds {len(names):,} {ending} files and "
                    f"no picture. Convert them to PNG, or pass {excluding([glob.escape(folder)])}."
                )


def _refuse_files(source: ImageSource, indices: list[int], fault: str, mend: str) -> None:
    if indices:
        names = [source.files[index] for index in indices]
        raise UserError(
            f"{len(names):,} picture(s) of {source.root} {fault}, such as {names[0]}. {mend}, or leave them out, as "
            f"with {excluding(list(map(glob.escape, names[:5])))}."
        )


def _arrives_blank(source: ImageSource, index: int) -> bool:
    with suppress(BrokenImage):  # Training reports it.
        pixels = to_array(source.open(index, 2 * _SIDE_SEEN), _SIDE_SEEN, 3)
        return bool((pixels == pixels[:, :1, :1]).all()) and has_content(source.opener(index))
    return False


def require_nothing_lost(source: ImageSource, headers: Mapping[int, Header]) -> None:
    """Raises if pictures would be left out unasked, or would arrive with nothing in them."""
    if isinstance(source, ImageFolder):
        _require_archives_unpacked(source)
        _require_readable_classes(source)
        stacks = [index for index, header in headers.items() if header.pages > 1]
        _refuse_files(source, stacks, "have pages after the first, which would be lost", "Save each page as a file")
        if np.median([min(header.sides()) for header in headers.values()]) >= 2 * _THINNEST:
            slivers = [index for index, header in headers.items() if min(header.sides()) < _THINNEST]
            _refuse_files(source, slivers, f"are under {_THINNEST} px across, unlike the rest", "Delete them")
    if source.reads_at_random:
        source.require_white_level()
        tried = evenly_spaced(len(source), _PICTURES_OPENED)
        blank = [index for index in tried if _arrives_blank(source, index)]
        if len(blank) > max(1, len(tried) // 20):
            fault = f"among {len(tried)} that were opened would be read as one flat colour"
            _refuse_files(source, blank, fault, "See that their first frame shows something in its centre")
