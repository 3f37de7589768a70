"""Finds the shards that a pattern names, and checks that they are one complete split of one set."""

import filecmp
import glob
import hashlib
import re
from collections import defaultdict
from pathlib import Path

from braceexpand import braceexpand

from vca_gen.data.labels.layouts import SPLITS, is_split, split_named_by
from vca_gen.data.sources.archives import archive_stem
from vca_gen.runtime.errors import UserError

_COUNTED = re.compile(r"(.*?)(\d+)-of-(\d+)")
# A number of four digits or more with no leading zero may be a year or an id, and n01440764 is a synset.
_SERIAL = re.compile(r"(?!n\d{8}$)(.*\D|(?=0\d\d))(0\d+|\d{1,3})\D*")
_COPY = re.compile(r"(.*?)( ?\(\d+\)|( -)? copy( \d+| \(\d+\))?)", re.I)
_BYTES_COMPARED = 2**16


def matching(path: Path) -> list[Path]:
    """The files that a pattern such as data/train-* or shard-{000..003}.tar stands for."""
    if path.exists() or not re.search(r"[*?\[{]", str(path)):
        return []
    try:
        found = {pattern: sorted(glob.glob(pattern)) for pattern in braceexpand(str(path), escape=False)}
    except ValueError:  # Its braces do not pair up, so it is only a name.
        return []
    if any(found.values()) and (lacking := [pattern for pattern, names in found.items() if not names]):
        raise UserError(f"{path} names {lacking[0]}, which does not exist.")
    return sorted({Path(name) for names in found.values() for name in names}, key=str)


def _numbering(path: Path) -> re.Match[str] | None:
    """In a shard of a series: what precedes its number, that number, and any total, as in train-003-of-012."""
    stem = archive_stem(path)
    return _COUNTED.match(stem) or _SERIAL.fullmatch(stem)


def _set_of(name: str) -> str | None:
    """The split that a shard's path names, or else the name that a numbered series shares."""
    series, word = _numbering(Path(name)), split_named_by(name)
    if word and (series or word in SPLITS):  # Without a number, extra.zip may well be a class.
        return word
    return series[1].strip("-_. ").lower() if series and len(series[2]) > 2 else None


def of_one_split(root: Path, shards: list[Path], asked: str | None) -> tuple[list[Path], bool]:
    """The shards of the asked split, or of the only one, and whether `asked` was used to choose them."""
    # Only what lies below the root can name a split.
    names = [
        str(path.relative_to(root)) if path.is_relative_to(root) and path != root else path.name for path in shards
    ]
    sets = list(map(_set_of, names))
    found = sorted({each for each in sets if each})
    if asked and (len(found) > 1 or any(map(split_named_by, found))):
        wanted = [asked.lower()]
        if asked.lower() not in found:
            wanted = [each for each in found if each.startswith(asked.lower()) or is_split(each, asked)]
        if len(wanted) != 1:
            raise UserError(f"{root} has no split '{asked}'. It has {', '.join(found)}.")
        return [path for path, own in zip(shards, sets, strict=True) if own in wanted], True
    is_listed = "{" in root.name and not any(map(split_named_by, found))
    if len(found) > 1 and not is_listed:
        raise UserError(
            f"{root} holds the splits {', '.join(found)}. Give one with --split. If they are parts of one set, list "
            "them in braces, as in '{first,second}-*'."
        )
    return shards, False


def _ends_of(path: Path) -> tuple[int, bytes]:
    with path.open("rb") as file:
        size, start = path.stat().st_size, file.read(_BYTES_COMPARED)
        file.seek(max(0, size - _BYTES_COMPARED))
        return size, hashlib.sha256(start + file.read()).digest()


def refuse_copies(shards: list[Path]) -> None:
    """Raises if one shard is a copy of another, since a shard that was downloaded twice would count twice."""
    by_name = {(path.parent, archive_stem(path)): path for path in shards}
    by_content: dict[tuple[int, bytes], Path] = {}
    for path in sorted(shards, key=lambda each: len(each.name)):
        copied = _COPY.fullmatch(archive_stem(path))
        original = by_name.get((path.parent, copied[1])) if copied and _COUNTED.fullmatch(copied[1]) else None
        twin = by_content.setdefault(_ends_of(path), path)
        if original is None and twin != path and filecmp.cmp(twin, path, shallow=False):
            original = twin
        if original:
            raise UserError(f"{path} is a second copy of {original.name}. Remove one of them.")


def refuse_gaps(shards: list[Path]) -> None:
    """Raises if a shard is missing from a numbered series. One with leading zeros must start at 0."""
    series: dict[tuple[Path, str, str], dict[int, str]] = defaultdict(dict)
    for path in shards:
        if match := _numbering(path):
            total = match[3] if match.re is _COUNTED else ""
            series[path.parent, match[1], total][int(match[2])] = match[2]
    whole_sets = sorted(f"{folder / prefix}*" for folder, prefix, total in series if total)
    if len(whole_sets) > 1:
        raise UserError(f"These shards are of several sets, such as '{whole_sets[0]}' and '{whole_sets[1]}'. Give one.")
    for (folder, prefix, total), numbers in series.items():
        first = min(numbers)
        digits = numbers[first]
        if total:
            start = int(first > 0 and int(total) in numbers)  # Some tools count from 1.
            expected = range(start, start + int(total))
        else:
            expected = range(0 if digits.startswith("00") else first, max(numbers))
        if lacking := [number for number in expected if number not in numbers]:
            name = f"{prefix}{lacking[0]:0{len(digits)}d}"
            if total:
                name += f"-of-{total}"
            raise UserError(
                f"{folder} lacks {len(lacking)} shard(s), such as {name}. Download the rest. If they count from 1, or "
                "to read only some on purpose, list their numbers in braces, as in 'train-{00000..00003}*'."
            )
