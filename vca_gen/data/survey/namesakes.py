"""Finds, for a file of a set, the files that it may have been made from."""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np


def terms_of(path: str) -> set[str]:
    """The words and the numbers of a path, without its ending and without leading zeros."""
    return {term.lstrip("0") for term in re.findall(r"\d+|[^\W\d_]+", os.path.splitext(path)[0].lower())}


class Namesakes:
    """An index of files by the terms of their paths, and by the digests of their content."""

    def __init__(self, paths: Sequence[str], digests: np.ndarray) -> None:
        self._paths, self._digests = paths, digests
        files = defaultdict(list)
        for index, path in enumerate(paths):
            for term in terms_of(path):
                files[term].append(index)
        self._files_with = functools.cache(lambda term: np.array(files[term]))

    def of(self, index: int, is_eligible: np.ndarray) -> list[int]:
        """The eligible files that equal this one, or else that share the most with its path. A rare term counts for
        more than a common one. Where none shares a term, it gives all of them."""
        if (is_equal := is_eligible & (self._digests == self._digests[index])).any():
            return np.flatnonzero(is_equal).tolist()
        scores = np.zeros(len(self._paths))
        for files in map(self._files_with, sorted(terms_of(self._paths[index]))):
            scores[files] += math.log(1 + len(scores) / len(files))
        return np.flatnonzero(is_eligible & (scores == scores.max(where=is_eligible, initial=0))).tolist()
