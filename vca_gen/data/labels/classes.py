"""Class names, and the look-up from what a user types to an index."""

import functools
import numbers
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from vca_gen.runtime.errors import UserError, first_few, suggestion
from vca_gen.runtime.settings.names import folded

_MOST_DIGITS = 100


@functools.cache
def imagenet_classes() -> dict[str, list[str]]:
    """Each synset in label order, with its usual name and then its other names."""
    lines = Path(__file__).with_name("imagenet_classes.tsv").read_text(encoding="utf-8").splitlines()
    return {synset: names for synset, *names in (line.split("\t") for line in lines)}


def default_class_names(count: int) -> list[str]:
    """Class names for files that hold none: ImageNet's synsets for 1,000 classes, and otherwise the indices."""
    return list(imagenet_classes()) if count == 1000 else [str(index) for index in range(count)]


def is_imagenet(class_names: Collection[str]) -> bool:
    """Whether these are ImageNet's own classes, all or some. Their images are read as the original scripts do."""
    return bool(class_names) and all(name in imagenet_classes() for name in class_names)


def _by_other_names(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Matches a synset on one side with a word on the other, where that word names no other synset."""

    def words_and_synsets(words: Sequence[str], synsets: Sequence[str]) -> dict[int, int]:
        by_caption: dict[str, set[int]] = defaultdict(set)
        by_any_name: dict[str, set[int]] = defaultdict(set)
        for index, synset in enumerate(synsets):
            for place, word in enumerate(imagenet_classes().get(synset, [])):
                (by_any_name if place else by_caption)[folded(word)].add(index)
        found = (by_caption.get(folded(word)) or by_any_name.get(folded(word), set()) for word in words)
        return {index: min(matches) for index, matches in enumerate(found) if len(matches) == 1}

    backwards = {index: other for other, index in words_and_synsets(others, names).items()}
    return words_and_synsets(names, others) | backwards


def _by_plain_spelling(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Matches names in any case, and one such as n02085620-Chihuahua by its synset, where only one other fits."""

    def plain(name: str) -> str:
        return name[:9] if name[:9] in imagenet_classes() else folded(name)

    fitting = defaultdict(list)
    for index, name in enumerate(others):
        fitting[plain(name)].append(index)
    return {at: fitting[plain(name)][0] for at, name in enumerate(names) if len(fitting[plain(name)]) == 1}


def match_classes(names: Sequence[str], named: bool, others: Sequence[str], others_named: bool) -> dict[int, int]:
    """Maps each index in `names` to the index of the same class in `others`, where there is one.

    Placeholder names (`named` or `others_named` is false) are not compared. Two lists of one length then match by
    position, since the original scripts also number classes by sorting folder names as text. ImageNet's synsets always
    count as real names.
    """
    if (named or names[0] in imagenet_classes()) and (others_named or others[0] in imagenet_classes()):
        indices = {name: index for index, name in enumerate(others)}
        exact = {at: indices[name] for at, name in enumerate(names) if name in indices}
        by_name = _by_other_names(names, others) | _by_plain_spelling(names, others) | exact
        if by_name or (named and others_named):
            return by_name
    return {index: index for index in range(len(names))} if len(names) == len(others) else {}


def caption(name: str) -> str:
    return imagenet_classes().get(name, [name])[0]


class ClassIndex(int):
    """A number that is known to be a class's index, and so is never taken for a class's name."""


def _named_by_number(number: int, names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name.isdecimal() and int(name) == number]


def _index_of_text(text: str, names: Sequence[str]) -> int:
    """Tries the text as a name, exactly and then loosely, and last as an index."""
    if len(text) > _MOST_DIGITS and text.strip().removeprefix("-").isdecimal() and text not in names:
        raise UserError(f"The class {text[:12]}... is out of range: this model has classes 0 to {len(names) - 1}.")
    aliases = [imagenet_classes().get(name, []) for name in names]
    tiers = (
        [index for index, name in enumerate(names) if name == text],
        [index for index, name in enumerate(names) if caption(name) == text],
        [index for index, name in enumerate(names) if folded(text) in (folded(name), folded(caption(name)))],
        [index for index, others in enumerate(aliases) if folded(text) in map(folded, others)],
        _named_by_number(int(text), names) if text.isdecimal() else [],
    )
    matches = next((tier for tier in tiers if tier), [])
    if len(matches) > 1:
        choices = " or ".join(f"{index} ({caption(names[index])})" for index in matches)
        raise UserError(f"The class '{text}' could be {choices}. Give its index.")
    if matches:
        return matches[0]
    if not text.strip().removeprefix("-").isdecimal():
        captions = [caption(name) for name in names]
        hint = suggestion(text, captions) or f" Classes: {first_few(captions, 12)}"
        raise UserError(f"This model has no class '{text}'.{hint}")
    return int(text)


def class_index(label: Any, names: Sequence[str]) -> ClassIndex:
    """A class's index, from its name or its index. A number that could be either is refused."""
    label = label.item() if hasattr(label, "item") else label
    if isinstance(label, numbers.Real) and float(label).is_integer():
        index = int(float(label))
        named = [] if isinstance(label, ClassIndex) else _named_by_number(index, names)
        if named and index not in named:
            raise UserError(
                f"The label {index} could be an index, or the class named '{names[named[0]]}', whose index is "
                f"{named[0]}. Give the class's name as text."
            )
    else:
        index = _index_of_text(unicodedata.normalize("NFC", str(label)), names)
    if not 0 <= index < len(names):
        raise UserError(f"Class {label} is out of range: this model has classes 0 to {len(names) - 1}.")
    return ClassIndex(index)


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def class_indices(labels: Any, names: Sequence[str]) -> list[int]:
    """The indices of one label or several: names, ints, or a tensor or array of shape (count,) or (count, 1)."""
    labels = _as_python(labels)
    if isinstance(labels, numbers.Real | str):
        labels = [labels]
    index_of = functools.lru_cache(maxsize=None, typed=True)(lambda label: class_index(label, names))
    indices: list[int] = []
    for label in map(_as_python, labels):
        if isinstance(label, list | tuple) and len(label) == 1:
            label = label[0]
        if isinstance(label, list | tuple | dict):
            raise UserError(f"Each image takes one class label, not {label}.")
        indices.append(index_of(label))
    return indices
