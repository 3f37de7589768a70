"""Finds the parts of a set that are no examples of their class: held-out splits, masks, thumbnails and the like.

A part is all the files that have one word, one suffix or one folder's name in their paths. A few of its pictures are
compared with the rest, and with their namesakes there.
"""

import functools
import glob
import os
import re
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from vca_gen.data.images import BrokenImage
from vca_gen.data.labels.decision import TOP_FOLDERS, is_label_file
from vca_gen.data.labels.layouts import shared_folder, top_of
from vca_gen.data.sources.base import ImageSource, matched_by
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.data.survey.looks import SIDE_SEEN, Look
from vca_gen.data.survey.namesakes import Namesakes, terms_of
from vca_gen.data.survey.splits import held_out_patterns
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.storage.outputs import is_own

_PICTURES_OF_A_PART, _MOST_PARTS, _SIZES_READ = 6, 24, 64
_FEWEST_PLACEHOLDERS, _NOTABLE_SHARE = 10, 0.05
# Fewer flat pictures than this, with no partners, are an album's screenshots or clip art.
_SHARE_OF_UNPAIRED_MASKS = 0.25


def excluding(patterns: Sequence[str]) -> str:
    return f"--exclude {shlex.join(patterns)}"


class _Part(NamedTuple):
    pattern: str
    indices: list[int]
    is_a_class: bool


class _Specimen(NamedTuple):
    """One picture of a part, and those outside the part that it is compared with."""

    own: int
    others: list[int]
    namesakes: int
    """The number of files whose names are as near to its own as those of the others. Of many, they are just any."""


def _most(truths: Sequence[bool]) -> bool:
    return 3 * sum(truths) > 2 * len(truths)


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


class _Parts:
    """The parts of one folder or archive. Each that is found to hold no examples is left out of later comparisons, so
    that an original is never blamed along with its copy."""

    def __init__(self, source: ImageFolder, paths: Sequence[str]) -> None:
        self.source, self.paths, self.tops = source, paths, list(map(top_of, paths))
        self.is_left_out, self._top_numbers = np.zeros(len(paths), bool), np.unique(self.tops, return_inverse=True)[1]
        self.look = functools.cache(self._look_at)
        self.by_top: dict[str, list[int]] = defaultdict(list)
        for index, top in enumerate(self.tops):
            self.by_top[top].append(index)

    @functools.cached_property
    def _namesakes(self) -> Namesakes:
        return Namesakes(self.paths, self.source.digests)

    def _look_at(self, index: int) -> Look | None:
        try:
            image = self.source.open(index, 2 * SIDE_SEEN)
        except BrokenImage:  # Training reports it.
            return None
        return Look(image, min(self.source.sides(index) or image.size))

    def _within_classes(self) -> list[_Part]:
        groups = defaultdict(list)
        for index, (path, top) in enumerate(zip(self.paths, self.tops, strict=True)):
            *folders, name = path.removeprefix(f"{top}/").split("/")
            for pattern in dict.fromkeys([*map(glob.escape, folders), *_patterns_of(name)]):
                groups[pattern].append(index)
        parts = [_Part(pattern, indices, False) for pattern, indices in groups.items()]
        parts = [part for part in parts if 2 <= len(part.indices) < len(self.paths)]
        return sorted(parts, key=lambda part: -len(part.indices))[: 2 * _MOST_PARTS]

    def _classes(self) -> list[_Part]:
        """The largest and the smallest top folders. Of two that repeat each other, the first is taken for the copy."""
        parts = [_Part(glob.escape(top), indices, True) for top, indices in self.by_top.items() if top]
        parts.sort(key=lambda part: (-len(part.indices), -len(part.pattern)))
        return parts[:_MOST_PARTS] + parts[_MOST_PARTS:][-_MOST_PARTS:] if len(self.by_top) > 1 else []

    def _specimens(self, part: _Part) -> Iterator[_Specimen]:
        is_outside = ~self.is_left_out
        is_outside[part.indices] = False
        top = self.tops[part.indices[0]]
        # A folder such as cat_masks belongs to cat.
        if part.is_a_class and (stem := re.sub(r"[-_ ]+[^-_ ]+$", "", top)) != top and stem in self.by_top:
            is_outside &= self._top_numbers == self._top_numbers[self.by_top[stem][0]]
        for place in evenly_spaced(len(part.indices), _PICTURES_OF_A_PART):
            index, is_eligible = part.indices[place], is_outside
            if not part.is_a_class:
                is_eligible = is_outside & (self._top_numbers == self._top_numbers[index])
            others = self._namesakes.of(index, is_eligible)
            yield _Specimen(index, [others[at] for at in evenly_spaced(len(others), _PICTURES_OF_A_PART)], len(others))

    def _is_marked_copy(self, index: int, other: int) -> bool:
        """Of the two, the marked one is that whose name adds to the other's, or else that with more colour."""
        own, theirs = self.look(index), self.look(other)
        if not (own and theirs) or (added := own.added_colour(theirs)) is None:
            return False
        terms, their_terms = terms_of(self.paths[index]), terms_of(self.paths[other])
        if not any(len(term) > 2 and term.isalpha() for term in terms - their_terms):
            return False  # The shots of a burst differ in a part too, and only by their numbers.
        return terms > their_terms or added > 0

    def _unlike_its_namesakes(self, part: _Part) -> str | None:
        specimens = list(self._specimens(part))
        looks = [(self.look(each.own), list(filter(None, map(self.look, each.others)))) for each in specimens]
        found = [(own, others) for own, others in looks if own]
        is_paired = _most([0 < each.namesakes <= _PICTURES_OF_A_PART for each in specimens])

        def beside_all(test: Callable[[Look, Look], bool]) -> bool:
            return _most([bool(others) and all(test(own, each) for each in others) for own, others in found])

        def beside_one(test: Callable[[Look, Look], bool]) -> bool:
            return _most([any(test(own, each) for each in others) for own, others in found])

        share = len(part.indices) / len(self.paths)
        if part.is_a_class:
            # Classes often number their files alike, and one may be of drawings. So a top folder must stand for the
            # whole of the rest, or each of its files for just one among several folders'.
            has_partners = len(self.by_top) > 2 and _most([each.namesakes == 1 for each in specimens])
            are_masks = (has_partners or (is_paired and share >= 0.45)) and beside_all(
                lambda own, other: own.is_flat and not own.is_blank and other.is_rich
            )
        else:
            are_masks = (is_paired or share >= _SHARE_OF_UNPAIRED_MASKS) and beside_all(Look.is_flat_beside)
        if are_masks:
            return "have a few flat colours, unlike the pictures beside them, so they look like masks"
        if beside_one(lambda own, other: 1.5 * own.side <= other.side and own.repeats(other)):
            return "are small copies of other pictures"
        if part.is_a_class:
            is_copy = beside_one(lambda own, other: own.side <= other.side and own.repeats(other))
            return "repeat the pictures of other folders" if is_copy and len(found) > 2 else None
        # The signs below are weaker, and a few photographs may show them by chance.
        if not is_paired or share < _NOTABLE_SHARE or len(found) < 4:
            return None
        if beside_all(lambda own, other: own.is_grey and not other.is_grey):
            return "are grey, unlike the pictures of the same names, so they look like depth maps or other labels"
        if beside_all(lambda own, other: own.is_smooth_beside(other)):
            return "have no texture, unlike the pictures of the same names, so they look like labels"
        if _most([any(self._is_marked_copy(each.own, at) for at in each.others) for each in specimens]):
            return "are other pictures with something laid over them"
        return None

    def _shapes(self, indices: Sequence[int]) -> np.ndarray:
        """(pictures, 2): for a few of them, the logarithms of the short side and of the long side over it."""
        sides = filter(None, (self.source.sides(indices[at]) for at in evenly_spaced(len(indices), _SIZES_READ)))
        return np.log2([(min(each), max(each) / min(each)) for each in sides]).reshape(-1, 2)

    @functools.cached_property
    def _usual_class(self) -> tuple[int, int, np.ndarray]:
        """The size of a typical picture's class, a typical class's depth in folders, and the bounds of most shapes."""
        size = int(np.median([len(self.by_top[top]) for top in self.tops]))
        depths = [self.paths[indices[0]].count("/") for top, indices in self.by_top.items() if top]
        depth = statistics.median_low(depths)
        common = [index for index, top in enumerate(self.tops) if 4 * len(self.by_top[top]) > size]
        shapes = self._shapes(common)
        return size, depth, np.quantile(shapes, [0.02, 0.98], axis=0) if len(shapes) else np.full((2, 2), np.nan)

    def _unlike_the_classes(self, part: _Part) -> str | None:
        """What is odd in a top folder, such as one that another tool has left beside the classes."""
        source = self.source

        def are_ours(indices: Sequence[int]) -> bool:
            tried = (indices[at] for at in evenly_spaced(len(indices), _PICTURES_OF_A_PART))
            return all(is_own(source.root / source.files[index], "picture") for index in tried)

        another = next(indices for indices in self.by_top.values() if indices is not part.indices)
        if are_ours(part.indices) and not are_ours(another):
            return "were drawn by vca-gen"
        size, depth, (least, most) = self._usual_class
        is_deep = min(self.paths[index].count("/") for index in part.indices) >= depth + 2
        if is_deep and 2 * len(part.indices) <= size:
            return "are few, and lie far deeper in folders than the pictures of the other classes"
        if 4 * len(part.indices) <= size and len(shapes := self._shapes(part.indices)):
            # A rare class may well come from a better camera, but not one of a picture or two.
            is_far_off = (shapes[:, 0] <= least[0] - 1.5) | (shapes[:, 1] >= most[1] + 1.5)
            is_far_off |= (shapes[:, 0] >= most[0] + 1.5) & (len(part.indices) <= 2)
            if is_far_off.all():
                return "are few, and unlike the pictures of the other classes in size or shape"
        return None

    def findings(self, knows_classes: bool) -> Iterator[tuple[_Part, str]]:
        """Each part that holds no examples, with the reason. A top folder may be a class of drawings, and a job that
        reads no classes has no flag to say so."""
        for part in (*self._within_classes(), *(self._classes() if knows_classes else ())):
            if self.is_left_out[part.indices].mean() > 0.5:
                continue
            finding = self._unlike_its_namesakes(part)
            if part.is_a_class:
                finding = self._unlike_the_classes(part) or finding
            elif finding and len(matched := matched_by(part.pattern, self.paths)) > len(part.indices):
                finding = self._unlike_its_namesakes(part := part._replace(indices=matched))
            if finding:
                self.is_left_out[part.indices] = True
                yield part, finding

    def placeholders(self) -> list[int]:
        """The copies of one flat picture among photographs, which a download has left for those that were gone."""
        counts = Counter(self.source.digests.tolist())
        ((digest, count),) = counts.most_common(1)
        if count < max(_FEWEST_PLACEHOLDERS, len(self.paths) // 100) or 2 * len(counts) < len(self.paths):
            return []
        copies, others = (np.flatnonzero((self.source.digests == digest) == same).tolist() for same in (True, False))
        tried = [copies[0], *(others[at] for at in evenly_spaced(len(others), _PICTURES_OF_A_PART))]
        is_flat, *are_flat = (bool(look and look.is_flat) for look in map(self.look, tried))
        return copies if is_flat and not any(are_flat) else []


def require_only_examples(source: ImageSource, labels: str | None, knows_classes: bool = True) -> None:
    """Raises if a folder or an archive has a part that is no example. `labels` is the value of --labels, which can
    vouch for every file. A table that was found unasked vouches for all but held-out ones."""
    if not isinstance(source, ImageFolder) or source.is_imagenet or is_label_file(labels):
        return
    if str(labels).lower() == TOP_FOLDERS:
        return
    wrapper = shared_folder(source.files)
    paths = [name[len(wrapper) :] for name in source.files]

    def refuse(finding: str, mend: str) -> NoReturn:
        message = f"In {source.root}, {finding}. {mend}."
        if knows_classes and source.by_folders:
            inner = f"give {source.root / wrapper} and " if wrapper else ""
            message += f" To take every file as an example, {inner}pass --labels folders."
        elif knows_classes:
            message += " To take every file as an example, name the label file with --labels."
        raise UserError(message)

    if (source.by_folders or not source.config.split) and (patterns := held_out_patterns(paths)):
        finding = f"{patterns[0]} names pictures that are held out from training"
        refuse(finding, f"Leave those out with {excluding(patterns[:_MOST_PARTS])}")
    if not source.by_folders:
        return
    parts = _Parts(source, paths)
    if found := list(parts.findings(knows_classes)):
        said = [f"{len(part.indices):,} file(s) such as {source.files[part.indices[0]]} {why}" for part, why in found]
        refuse("; ".join(said[:3]), f"Leave those out with {excluding([part.pattern for part, _ in found])}")
    if knows_classes and (copies := parts.placeholders()):
        finding = f"{len(copies):,} files such as {source.files[copies[0]]} are one and the same flat picture"
        refuse(finding, "Delete them, if they only stand in for missing ones")
