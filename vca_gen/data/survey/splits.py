"""Finds the folders and files whose names say that they are held out from training."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence

from vca_gen.data.labels.layouts import split_named_by, words_of

_TRAINING = {"train", "training", "trainset", "trainval", "traindata"}
_SPLIT_AFFIX = re.compile(r"^(test|val(idation)?)[-_ ]|[-_ ](test|val(idation)?)$")
_HELD_OUT = ("test", "val", "dev", "eval", "holdout")


def _held_out_siblings(siblings: set[str]) -> list[str]:
    """Those of the names that are other splits than the training one. A class may well be called bullet train."""
    held_out = sorted(name for name in siblings if (split_named_by(name) or "").startswith(_HELD_OUT))
    training = [name for name in siblings if _TRAINING.intersection(words_of(name))]
    if training and 2 * (len(held_out) + len(training)) > len(siblings) and held_out:
        return [name for name in held_out if name not in training]
    lowered, found = {name.lower() for name in siblings}, []
    for name in sorted(siblings):
        # As testA stands beside trainA, and cat_test beside cat.
        twins = {
            re.sub("test|val(id(ation)?)?", "train", name.lower()),
            re.sub(r"[-_](test|val(idation)?)$", "", name.lower()),
        }
        if name.lower() in ("test", "testing", "val", "validation") or lowered & twins - {name.lower()}:
            found.append(name)
    # One such pair may be two classes, as test tube and tube are, but hardly two pairs.
    marked = [name for name in sorted(siblings) if _SPLIT_AFFIX.search(name.lower())]
    paired = [name for name in marked if _SPLIT_AFFIX.sub("", name.lower()) in lowered]
    return found + paired if len(paired) > 1 else found


def held_out_patterns(paths: Sequence[str]) -> list[str]:
    """Shell patterns for them. It looks at the folders that lie side by side, and at the files' names without their
    numbers."""
    folders, files = defaultdict(set), defaultdict(set)
    for path in paths:
        parent, _, name = path.rpartition("/")
        files[parent].add(re.sub(r"\d+", "*", glob.escape(name)))
    for parent in files:
        steps = parent.split("/")
        for depth, name in enumerate([*steps, ""]):  # The empty name stands for the folder's own files.
            folders[tuple(steps[:depth])].add(glob.escape(name))
    found: set[str] = set()
    for siblings in (*folders.values(), *files.values()):
        if len(siblings) > 1:
            found.update(_held_out_siblings(siblings - {""}))
    return sorted(found)
