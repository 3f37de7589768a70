"""Finds what would be lost on the way in: pictures that no reader takes, and those that arrive without content."""

import glob
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from vca_gen.data.images import BrokenImage, Header, has_content, is_unreadable_picture, to_array
from vca_gen.data.labels.layouts import shared_folder, top_of
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.data.survey.packed import require_nothing_packed
from vca_gen.data.survey.parts import excluding
from vca_gen.runtime.errors import UserError

_PICTURES_OPENED, _SIDE_SEEN = 64, 32
# A spacer or a rule of a web page is thinner than this.
_THINNEST = 4


def _require_no_dead_folder(source: ImageFolder) -> None:
    """A link to nothing, with no ending, is a class on a disk that is not mounted."""
    for name in source.others:
        path = source.root / name
        if not path.suffix and path.is_symlink() and not path.exists():
            raise UserError(
                f"{path} is a link to nothing. Restore what it led to, or pass {excluding([glob.escape(name)])}."
            )


def _require_nothing_deleted(source: ImageFolder) -> None:
    """Google Takeout exports its bin under the name that it has in the user's language, and marks each sidecar."""
    sidecars = defaultdict(list)
    for name in source.others:
        if name.endswith(".json") and "." in Path(name).stem:
            sidecars[posixpath.dirname(name)].append(name)
    for folder in sorted(sidecars.keys() & {posixpath.dirname(name) for name in source.files} - {""}):
        with suppress(OSError):
            if all(re.search(rb'"trashed":\s*true', source.members.read(name)) for name in sidecars[folder][:8]):
                raise UserError(
                    f"The pictures in {source.root / folder} were deleted, as the .json files beside them say. Leave "
                    f"them out with {excluding([glob.escape(folder)])}, or remove those files to keep them."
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
        is_blank = (pixels == pixels[:, :1, :1]).all() or pixels.max() <= 2 or pixels.min() >= 253
        return bool(is_blank) and has_content(source.opener(index))
    return False


def require_nothing_lost(source: ImageSource, headers: Mapping[int, Header]) -> None:
    """Raises if pictures would be left out unasked, or would arrive with nothing in them."""
    if isinstance(source, ImageFolder):
        _require_readable_classes(source)
        require_nothing_packed(source)
        _require_no_dead_folder(source)
        _require_nothing_deleted(source)
        stacks = [index for index, header in headers.items() if header.pages > 1]
        _refuse_files(source, stacks, "have pages after the first, which would be lost", "Save each page as a file")
        # A web page's odd animation is one picture. Where its frames would be much of the set, they are the set.
        films = [index for index, header in headers.items() if header.frames > 1]
        if 5 * sum(headers[index].frames - 1 for index in films) > len(headers) and not source.config.skip_broken:
            mend = "Save each frame as a file, pass --skip-broken to take the first alone"
            _refuse_files(source, films, "have frames after the first, which would be lost", mend)
        figures = [index for index, header in headers.items() if header.is_our_figure]
        _refuse_files(source, figures, "are grids or plots that vca-gen drew", "Move them elsewhere")
        if np.median([min(header.sides()) for header in headers.values()]) >= 2 * _THINNEST:
            slivers = [index for index, header in headers.items() if min(header.sides()) < _THINNEST]
            _refuse_files(source, slivers, f"are under {_THINNEST} px across, unlike the rest", "Delete them")
    if source.reads_at_random:
        source.require_white_level()
        tried = evenly_spaced(len(source), _PICTURES_OPENED)
        blank = [index for index in tried if _arrives_blank(source, index)]
        if len(blank) > max(1, len(tried) // 20):
            fault = f"among {len(tried)} that were opened would be read as one flat colour"
            mend = "See that their first frame shows something in its centre, give dark ones a --white-level"
            _refuse_files(source, blank, fault, mend)


def require_few_broken(source: ImageSource, headers: Mapping[int, Header | None]) -> None:
    """Training reports an odd broken image when it gets there, but many mean that the set is not all here."""
    broken = [index for index, header in headers.items() if header is None]
    if len(broken) > max(5, (len(headers) - len(broken)) // 10) and not source.config.skip_broken:
        raise UserError(
            f"{len(broken):,} or more files of {source.root} cannot be read as images, such as "
            f"{source.files[broken[0]]}. Fetch them again, or pass --skip-broken."
        )
