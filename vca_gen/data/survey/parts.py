"""A set's files, in the parts that the survey judges.

A part is all the files that have one word, one suffix or one folder's name in their paths.
"""

import functools
import glob
import os
import random
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vca_gen.data.images import BrokenImage
from vca_gen.data.labels.layouts import top_of
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.survey.looks import SIDE_SEEN, Look

FEW_PICTURES, MOST_PARTS = 6, 24


def excluding(patterns: Sequence[str]) -> str:
    return f"--exclude {shlex.join(patterns)}"


def some_of(indices: Sequence[int], count: int = FEW_PICTURES) -> list[int]:
    """The same few at every call. Evenly spaced ones could all be masks, where those alternate with their pictures."""
    return random.Random(count).sample(indices, min(count, len(indices)))


class Part(NamedTuple):
    """Some files of a set, with the shell pattern that leaves them out."""

    pattern: str
    indices: list[int]
    is_a_class: bool


def _any_like(character: str) -> str:
    return "[0-9]" if character.isdecimal() else glob.escape(character)


def _patterns_of(name: str) -> Iterator[str]:
    """Shell patterns for the files whose names have this one's last suffix, one of its words, or its ending."""
    stem, ending = os.path.splitext(name)
    if suffix := re.search(r"\d.*?([-_. ][^-_. ]+)$", stem):
        yield f"*{glob.escape(suffix[1])}{ending}"
    for word in reversed(list(re.finditer(r"[^\W\d_]+", stem))):
        if word.start():
            yield f"*{_any_like(stem[word.start() - 1])}{word[0]}*{ending}"
        else:
            yield f"{word[0]}{_any_like(stem[word.end() :][:1])}*{ending}"
    yield f"*{ending}"


class Inventory:
    """The files of one folder or archive. `paths` are their names without any folder that wraps them all."""

    def __init__(self, source: ImageFolder, paths: Sequence[str]) -> None:
        self.source, self.paths, self.tops = source, paths, list(map(top_of, paths))
        self.look = functools.cache(self._look_at)
        self.by_top: dict[str, list[int]] = defaultdict(list)
        for index, top in enumerate(self.tops):
            self.by_top[top].append(index)

    def _look_at(self, index: int) -> Look | None:
        try:
            image = self.source.open(index, 2 * SIDE_SEEN)
        except BrokenImage:  # Training reports it.
            return None
        return Look(image, min(self.source.sides(index) or image.size))

    def parts_within_classes(self) -> list[Part]:
        """The largest, each of which may have files in any class."""
        groups = defaultdict(list)
        for index, (path, top) in enumerate(zip(self.paths, self.tops, strict=True)):
            *folders, name = path.removeprefix(f"{top}/").split("/")
            for pattern in dict.fromkeys([*map(glob.escape, folders), *_patterns_of(name)]):
                groups[pattern].append(index)
        parts = [Part(pattern, indices, False) for pattern, indices in groups.items()]
        parts = [part for part in parts if 2 <= len(part.indices) < len(self.paths)]
        return sorted(parts, key=lambda part: -len(part.indices))[: 2 * MOST_PARTS]

    def classes(self) -> list[Part]:
        """The largest and the smallest top folders. Of two that repeat each other, the first is taken for the copy."""
        parts = [Part(glob.escape(top), indices, True) for top, indices in self.by_top.items() if top]
        parts.sort(key=lambda part: (-len(part.indices), -len(part.pattern)))
        return parts[:MOST_PARTS] + parts[MOST_PARTS:][-MOST_PARTS:] if len(self.by_top) > 1 else []
