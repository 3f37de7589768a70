"""Finds the parts of a set that were made from its other pictures, such as masks, overlays, thumbnails and copies."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vca_gen.data.survey.looks import Look
from vca_gen.data.survey.namesakes import Namesakes, terms_of
from vca_gen.data.survey.parts import FEW_PICTURES, Inventory, Part, some_of

_PICTURES_TO_CONFIRM, _NOTABLE_SHARE = 24, 0.05
# Fewer flat pictures than this, with no partners, are an album's screenshots or clip art.
_SHARE_OF_UNPAIRED_MASKS = 0.25


class _Specimen(NamedTuple):
    """One picture of a part, and those outside the part that it is compared with."""

    own: int
    others: list[int]
    namesakes: int
    """The number of files whose names are as near to its own as those of the others. Of many, they are just any."""


def _most(truths: Sequence[bool]) -> bool:
    return 3 * sum(truths) > 2 * len(truths)


class DerivedParts:
    """Compares a few of a part's pictures with their namesakes outside it."""

    def __init__(self, files: Inventory) -> None:
        self.files, self._top_numbers = files, np.unique(files.tops, return_inverse=True)[1]
        self.is_left_out = np.zeros(len(files.paths), bool)
        """True for the files that no part is compared with."""

    @functools.cached_property
    def _namesakes(self) -> Namesakes:
        return Namesakes(self.files.paths, self.files.source.digests)

    def finding(self, part: Part) -> str | None:
        """Why the part holds no examples, if it does not. What a few pictures show must also hold of more."""
        return self._sign_in(part, FEW_PICTURES) and self._sign_in(part, _PICTURES_TO_CONFIRM)

    def _specimens(self, part: Part, count: int) -> Iterator[_Specimen]:
        is_outside = ~self.is_left_out
        is_outside[part.indices] = False
        top = self.files.tops[part.indices[0]]
        # A folder such as cat_masks belongs to cat.
        if part.is_a_class and (stem := re.sub(r"[-_ ]+[^-_ ]+$", "", top)) != top and stem in self.files.by_top:
            is_outside &= self._top_numbers == self._top_numbers[self.files.by_top[stem][0]]
        for index in some_of(part.indices, count):
            is_eligible = is_outside
            if not part.is_a_class:
                is_eligible = is_outside & (self._top_numbers == self._top_numbers[index])
            others = self._namesakes.of(index, is_eligible)
            yield _Specimen(index, some_of(others), len(others))

    def _is_marked_copy(self, index: int, other: int) -> bool:
        """Of the two, the marked one is that whose name adds to the other's, or else that with more colour."""
        own, theirs = self.files.look(index), self.files.look(other)
        if not (own and theirs) or (added := own.added_colour(theirs)) is None:
            return False
        terms, their_terms = terms_of(self.files.paths[index]), terms_of(self.files.paths[other])
        if not any(len(term) > 1 and term.isalpha() for term in terms - their_terms):
            return False  # The shots of a burst differ in a part too, and only by their numbers.
        return terms > their_terms or added > 0

    def _sign_in(self, part: Part, count: int) -> str | None:
        specimens = list(self._specimens(part, count))
        looks = [
            (self.files.look(each.own), list(filter(None, map(self.files.look, each.others)))) for each in specimens
        ]
        found = [(own, others) for own, others in looks if own]
        is_paired = _most([0 < each.namesakes <= FEW_PICTURES for each in specimens])

        def beside_all(test: Callable[[Look, Look], bool]) -> bool:
            return _most([bool(others) and all(test(own, each) for each in others) for own, others in found])

        def beside_one(test: Callable[[Look, Look], bool]) -> bool:
            return _most([any(test(own, each) for each in others) for own, others in found])

        share = len(part.indices) / len(self.files.paths)
        if part.is_a_class:
            # Classes often number their files alike, and one may be of drawings. So a top folder must stand for the
            # whole of the rest, or each of its files for just one among several folders'.
            has_partners = len(self.files.by_top) > 2 and _most([each.namesakes == 1 for each in specimens])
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
        if beside_all(Look.is_smooth_beside):
            return "have no texture, unlike the pictures of the same names, so they look like labels"
        if _most([any(self._is_marked_copy(each.own, at) for at in each.others) for each in specimens]):
            return "are other pictures with something laid over them"
        return None
