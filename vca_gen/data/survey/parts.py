"""Finds the parts of a set that are no examples of their class: held-out splits, masks, thumbnails and the like.

A part is all the files that have one word, or one folder's name, in their paths. A few of its pictures are compared
with the rest, and with their namesakes there.
"""

import functools
import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from vca_gen.data.images import BrokenImage
from vca_gen.data.labels.layouts import shared_folder, split_named_by, top_of, words_of
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.outputs import is_own

_PICTURES_OF_A_PART, _MOST_PARTS, _SIDE_SEEN = 6, 24, 64
_HELD_OUT = ("test", "val", "dev", "eval", "holdout")
# In a mask, a few colours cover all but the edges that a resizing or a JPEG has blurred.
_COLOURS_OF_A_MASK, _SHARE_OF_THOSE = 6, 0.93


def excluding(patterns: Sequence[str]) -> str:
    return f"--exclude {shlex.join(patterns)}"


class _Look(NamedTuple):
    """What kind of picture one is."""

    side: int
    is_grey: bool
    is_flat: bool
    thumbnail: np.ndarray
    """(12, 12), in grey and less its mean."""

    def repeats(self, other: "_Look") -> bool:
        """A smaller copy differs more. At one size the test is strict, since two garments can be much alike."""
        difference = np.linalg.norm(self.thumbnail - other.thumbnail)
        return bool(difference < (0.2 if other.side > self.side else 0.05) * np.linalg.norm(self.thumbnail))


class _Part(NamedTuple):
    pattern: str
    indices: list[int]
    is_a_class: bool


def _most(truths: Sequence[bool]) -> bool:
    return 3 * sum(truths) > 2 * len(truths)


def _held_out_siblings(siblings: set[str]) -> list[str]:
    """Those of the names that are other splits than the training one. A class may well be called bullet train."""
    held_out = sorted(name for name in siblings if (split_named_by(name) or "").startswith(_HELD_OUT))
    training = [name for name in siblings if any(word.startswith("train") for word in words_of(name))]
    if training and 2 * (len(held_out) + len(training)) > len(siblings) and held_out:
        return [name for name in held_out if name not in training]
    lowered, found = {name.lower() for name in siblings}, []
    for name in sorted(siblings):
        twin = re.sub("test|val(id(ation)?)?", "train", name.lower())
        if name.lower() in ("test", "testing", "val", "validation") or (twin != name.lower() and twin in lowered):
            found.append(name)
    return found


class _Parts:
    """The parts of one folder or archive."""

    def __init__(self, source: ImageFolder, knows_classes: bool) -> None:
        self.source, self.wrapper = source, shared_folder(source.files)
        self.paths = [name[len(self.wrapper) :] for name in source.files]
        self.tops = list(map(top_of, self.paths))
        self.look = functools.cache(self._look_at)
        self.knows_classes = knows_classes

    def refuse(self, finding: str, patterns: Sequence[str]) -> None:
        root = self.source.root
        message = f"In {root}, {finding}. Leave those out with {excluding(patterns)}."
        if self.knows_classes:
            inner = f"give {root / self.wrapper} and " if self.wrapper else ""
            message += f" To take every file as an example, {inner}pass --labels folders."
        raise UserError(message)

    def require_one_split(self) -> None:
        """Looks at the folders that lie side by side, and at the files' names without their numbers."""
        folders, files = defaultdict(set), defaultdict(set)
        for path in self.paths:
            parent, _, name = path.rpartition("/")
            files[parent].add(re.sub(r"\d+", "*", glob.escape(name)))
        for parent in files:
            steps = parent.split("/")
            for depth, name in enumerate(steps):
                folders[tuple(steps[:depth])].add(glob.escape(name))
        found: set[str] = set()
        for siblings in (*folders.values(), *files.values()):
            if len(siblings) > 1:
                found.update(_held_out_siblings(siblings))
        if found:
            self.refuse(f"{min(found)} names pictures that are held out from training", sorted(found)[:8])

    def _look_at(self, index: int) -> _Look | None:
        try:
            image = self.source.open(index, 2 * _SIDE_SEEN)
        except BrokenImage:  # Training reports it.
            return None
        pixels = np.asarray(image.resize((_SIDE_SEEN,) * 2, Image.Resampling.NEAREST)).reshape(-1, 3)
        # A mask of class numbers is nearly black, so the steps are of its own range.
        steps = pixels // max(1, int(pixels.max()) // 32) @ [1, 2**8, 2**16]
        counts = np.sort(np.unique(steps, return_counts=True)[1])
        small = np.asarray(image.convert("L").resize((12, 12), Image.Resampling.BICUBIC), float)
        return _Look(
            side=min(self.source.sides(index) or image.size),
            is_grey=bool(np.ptp(pixels, axis=1).max() <= 2),
            is_flat=bool(counts[-_COLOURS_OF_A_MASK:].sum() >= _SHARE_OF_THOSE * len(pixels)),
            thumbnail=small - small.mean(),
        )

    def parts(self) -> Iterator[_Part]:
        """The largest of the top folders, and of the parts below them."""
        by_top, by_pattern = defaultdict(list), defaultdict(list)
        for index, (path, top) in enumerate(zip(self.paths, self.tops, strict=True)):
            by_top[top].append(index)
            *folders, name = path.removeprefix(f"{top}/").split("/")
            stem, ending = os.path.splitext(name)
            words = (f"*{word}*{ending}" for word in re.findall(r"[^\W\d_]+", stem))
            for pattern in dict.fromkeys([*map(glob.escape, folders), *words, f"*{ending}"]):
                by_pattern[pattern].append(index)
        by_top.pop("", None)
        for groups in (by_pattern, {glob.escape(top): indices for top, indices in by_top.items()}):
            sizeable = [name for name, indices in groups.items() if 2 <= len(indices) < len(self.paths)]
            for name in sorted(sizeable, key=lambda name: -len(groups[name]))[:_MOST_PARTS]:
                yield _Part(name, groups[name], is_a_class=groups is not by_pattern)

    def _key(self, index: int, word: str = "") -> str:
        """What a file shares with its namesakes: the numbers in its name, or else the name without that word."""
        stem = os.path.splitext(os.path.basename(self.paths[index]))[0]
        numbers = [number.lstrip("0") for number in re.findall(r"\d+", stem)]
        return "-".join(numbers) if numbers else "".join(words_of(stem.replace(word, "")))

    @functools.cached_property
    def _by_key(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index in range(len(self.paths)):
            found[self._key(index)].append(index)
        return found

    def _namesakes(self, part: _Part) -> list[tuple[_Look, list[_Look]]]:
        """For a few of the part's pictures, their looks and those of their namesakes outside it."""
        inside, word = set(part.indices), "".join(re.findall(r"^\*([^*]+)\*", part.pattern))
        found = []
        for place in evenly_spaced(len(part.indices), _PICTURES_OF_A_PART):
            index = part.indices[place]
            others = [other for other in self._by_key[self._key(index, word)] if other not in inside]
            if not part.is_a_class:
                others = [other for other in others if self.tops[other] == self.tops[index]]
            if own := self.look(index):
                found.append((own, list(filter(None, map(self.look, others[:_PICTURES_OF_A_PART])))))
        return found

    def _finding(self, part: _Part) -> str | None:
        """Why the part holds no examples, if it does not."""
        source, is_minor = self.source, 2 * len(part.indices) <= len(self.paths)
        if part.is_a_class and all(is_own(source.root / source.files[index], "figure") for index in part.indices[:3]):
            return "are figures that vca-gen drew"
        found = self._namesakes(part)

        def differs(test: Callable[[_Look, _Look], bool]) -> bool:
            """Whether most of the part's pictures have namesakes, and pass the test against all of those."""
            return _most([bool(others) and all(test(own, each) for each in others) for own, others in found])

        def repeats(at_least: int) -> bool:
            matches = ([each for each in others if own.repeats(each)] for own, others in found)
            pairs = zip(found, matches, strict=True)
            return _most([any(each.side >= at_least * own.side for each in twins) for (own, _), twins in pairs])

        # Classes often number their files alike, so a top folder must stand for the whole of the rest.
        is_paired = not part.is_a_class or 2 * len(part.indices) >= 0.9 * len(self.paths)
        if is_paired and differs(lambda own, other: own.is_flat and not other.is_flat):
            return "have a few flat colours, unlike the pictures of the same names, so they look like masks"
        if not part.is_a_class and differs(lambda own, other: own.is_grey and not other.is_grey):
            return "are grey, unlike the pictures of the same names, so they look like depth maps or other labels"
        if repeats(at_least=2):
            return "are small copies of other pictures"
        if part.is_a_class and (is_minor or len(set(self.tops)) > 2) and repeats(at_least=1):
            return "repeat the pictures of other folders"
        return None

    def require_alike(self) -> None:
        for part in self.parts():
            if part.is_a_class and not self.knows_classes:
                continue  # It may be a class of drawings, and a job that reads no classes has no flag to say so.
            if finding := self._finding(part):
                example = self.source.files[part.indices[0]]
                self.refuse(f"{len(part.indices):,} files such as {example} {finding}", [part.pattern])


def require_only_examples(source: ImageSource, knows_classes: bool) -> None:
    """Raises if a set whose files are all taken, with no table to vouch for them, has a part that is no example."""
    if isinstance(source, ImageFolder) and source.by_folders and not source.is_imagenet:
        parts = _Parts(source, knows_classes)
        parts.require_one_split()
        parts.require_alike()
