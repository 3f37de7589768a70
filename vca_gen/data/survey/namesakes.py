"""Finds, for a file of a set, the files that it may have been made from."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

# A term that more files have than this tells little, and would take long to search.
_MOST_FILES_OF_A_TERM = 20_000


def terms_of(path: str) -> set[str]:
    """The words and the numbers of a path, without its ending and without leading zeros."""
    return {term.lstrip("0").lower() for term in re.findall(r"\d+|[^\W\d_]+", os.path.splitext(path)[0])}


class Namesakes:
    """An index of files by the terms of their paths, and by the digests of their content."""

    def __init__(self, paths: Sequence[str], digests: np.ndarray) -> None:
        self._paths, self._digests = paths, digests
        self._files: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(paths):
            for term in terms_of(path):
                self._files[term].append(index)

    def of(self, index: int, is_eligible: Callable[[int], bool]) -> list[int]:
        """The eligible files that equal this one, or else that share the most with its path. A rare term counts for
        more than a common one."""
        if equal := list(filter(is_eligible, np.flatnonzero(self._digests == self._digests[index]).tolist())):
            return equal
        scores: dict[int, float] = defaultdict(float)
        for term in sorted(terms_of(self._paths[index])):
            if len(files := self._files[term]) <= _MOST_FILES_OF_A_TERM:
                for other in filter(is_eligible, files):
                    scores[other] += math.log(1 + len(self._paths) / len(files))
        best = max(scores.values(), default=0)
        return [other for other, score in scores.items() if score == best]
