"""What the paths inside a folder or an archive say: which folders only package the set, and which are its classes."""

import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from vca_gen.data.labels.columns import asked_column
from vca_gen.runtime.errors import UserError

log = logging.getLogger(__name__)
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_MORE_SPLITS = {"dev", "eval", "pred", "extra", "evaluation", "holdout", "unlabeled", "unlabelled"}
_NUMBERED_SHARD = re.compile(r"(.*[-_.])?\d{3,}|.*-\d+")
_PART = re.compile(r"(.*[^a-z])?(part|shard|chunk|batch|vol|volume)[-_. ]?\d+", re.I)
_SYNSET = re.compile(r"n\d{8}")
_SIDECAR_ENDINGS = (".cls", ".json", ".txt")


class Layout(NamedTuple):
    """The images' paths without their packaging."""

    paths: list[str]
    """Where there are class folders, each path starts with its class's folder."""
    in_shards: bool = False
    """Whether the images lay flat in numbered shards, which say nothing of classes."""


def top_of(path: str) -> str:
    """The first folder of a path, or an empty string."""
    return path.partition("/")[0] if "/" in path else ""


def top_folders(paths: Sequence[str]) -> set[str]:
    return set(map(top_of, paths)) - {""}


def words_of(name: str) -> list[str]:
    """The name's words in lower case. A capital starts a new one, as in trainA."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def split_named_by(name: str) -> str | None:
    """The word of a folder's or a shard's name that names a split, as in seg_train, trainset and xtrain."""
    for word in words_of(name):
        for form in (word, word.removesuffix("set"), word.lstrip("xy")):
            if form in SPLITS | _MORE_SPLITS:
                return form
    return None


def is_split(name: str, asked: str) -> bool:
    """Whether the name is that of the asked split, in any spelling, as Training is of train and val of validation."""
    own = split_named_by(name)
    return bool(own) and asked.lower() in SPLITS | _MORE_SPLITS and str(own)[:3] == asked.lower()[:3]


def are_splits(folders: Collection[str]) -> bool:
    """Whether the folders are splits. Two or most must be named so, since one class may well be named train."""
    if len(SPLITS.intersection(folders)) > 1:
        return True
    words = [word for word in map(split_named_by, folders) if word]
    return 2 * len(words) > len(folders) and not SPLITS.isdisjoint(words) and len(set(words)) == len(words)


def below_top(paths: Sequence[str]) -> list[str]:
    """The paths without their first folders."""
    return [path.partition("/")[2] for path in paths]


def _unwrapped(paths: Sequence[str]) -> list[str]:
    """The paths without any folder that only wraps the set's folders. A few loose images may lie in or beside it."""
    inner = list(paths)
    while len(top_folders(inner)) == 1 and 2 * sum(path.count("/") > 1 for path in inner) > len(inner):
        inner = [path.partition("/")[2] or path for path in inner]
    return inner if len(top_folders(inner)) > 1 else list(paths)


def shared_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all of the paths, with a trailing slash, or an empty string."""
    folder = posixpath.commonpath([posixpath.dirname(path) for path in (min(paths), max(paths))])
    return f"{folder}/" if folder else ""


def _is_chunk(top: str, path: str, others: Collection[str]) -> bool:
    """Whether a numbered folder is a chunk from img2dataset or EDM2 rather than a class, judged by its files."""
    stem = posixpath.basename(path).partition(".")[0]
    of_img2dataset = f"{top}_stats.json" in others or (stem.isdecimal() and stem.startswith(top) and len(stem) >= 9)
    return top.isdecimal() and len(top) >= 5 and (of_img2dataset or bool(re.fullmatch(rf"img{top}\d{{3}}", stem)))


def layout_of(
    images: Sequence[str], others: Collection[str], archives: bool, where: object, inner: bool = False
) -> Layout:
    """Strips from the images' paths the folders that only package the set, such as wrappers and shards.

    Args:
        others: The files that are not images.
        archives: Whether each top folder stands for an archive of that name.
        inner: The user has said that the classes are the folders below the top ones.
    """
    paths = _unwrapped(images)
    first_paths = {top_of(path): path for path in reversed(paths)}
    tops = list(first_paths)
    if "" in tops or len(tops) < 2:
        return Layout(paths)
    archives = archives and paths == list(images)
    below = below_top(paths)
    repeats_top = list(map(top_of, below)) == list(map(top_of, paths))  # As where cat.zip holds the folder cat.
    if repeats_top:
        below = below_top(below)
    below = _unwrapped(below)
    folders = set(map(top_of, below))
    are_shards = archives and all(map(_NUMBERED_SHARD.fullmatch, tops))
    are_parts = are_shards or all(_PART.fullmatch(top) or _is_chunk(top, first_paths[top], others) for top in tops)
    if "" in folders or len(folders) < 2:
        if are_parts:
            return Layout(list(map(posixpath.basename, paths)), in_shards=True)
        return Layout(paths)
    in_a_series = len({re.sub(r"[\d\W_]", "", top) for top in tops}) == 1 and not _SYNSET.fullmatch(tops[0])
    if inner or are_parts or (archives and in_a_series):
        return Layout(below)
    if archives and not repeats_top and not are_splits(tops):
        raise UserError(
            f"The classes of {where} could be its archives, such as {tops[0]}, or the folders in them, such as "
            f"{top_of(below[0])}. Pass --labels folders for the archives, or --labels subfolders."
        )
    return Layout(paths)


def refuse_unclear_classes(paths: Sequence[str], where: object) -> None:
    """Raises where the classes may be the folders inside the top ones."""
    counts, inner = Counter(map(top_of, paths)), defaultdict(set)
    for path in paths:
        inner[top_of(path)].add(top_of(path.partition("/")[2]))
    counts.pop("", None)
    if len(counts) < 2:
        return
    (largest, count), *others = counts.most_common()
    if packaging := next((top for top in counts if top.lower() == "images"), None):
        raise UserError(
            f"The folder {packaging} of {where} is probably no class. Give that folder, or pass --labels folders."
        )
    only_it_is_nested = len(inner[largest] - {""}) > 1 and all(inner[top] == {""} for top, _ in others)
    if only_it_is_nested and count > 2 * (counts.total() - count):
        raise UserError(
            f"The classes of {where} could be its top folders, or the folders in {largest}. For the latter, give that "
            "folder. For the former, pass --labels folders."
        )
    shared = inner[largest]
    if "" not in shared and len(shared) > len(counts) and all(inner[top] == shared for top in counts):
        raise UserError(
            f"The classes of {where} could be its top folders, or the folders that all of them hold, such as "
            f"{min(shared)}. Pass --labels folders or --labels subfolders."
        )


def sample_key(path: str) -> str:
    """WebDataset's rule: the files of one sample share their name up to its first dot."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def one_picture_each(images: Sequence[str], others: Collection[str], asked: str | None, where: object) -> list[str]:
    """The images, keeping one for each WebDataset sample that has several, such as a.jpg and a.mask.png.

    A sample is recognised by a label or caption beside it. The picture kept is the one with the ending that the user
    asked for, or else the one whose ending is a single word.
    """
    keys = {name.rpartition(".")[0] for name in others if name.endswith(_SIDECAR_ENDINGS)}
    # Real samples have many sidecars in a folder. A lone note, such as ant.txt beside ant.1.jpg, is not one.
    in_folder = Counter(map(posixpath.dirname, keys))
    keys = {key for key in keys if in_folder[posixpath.dirname(key)] > 1 or f"{key}.cls" in others}
    if not keys:
        return list(images)
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for image in images:
        if (key := sample_key(image)) in keys:
            samples[key][image[len(key) + 1 :]] = image
    passed_over: set[str] = set()
    for key, pictures in samples.items():
        if len(pictures) > 1:
            if asked:
                fitting = [asked_column(list(pictures), asked, "--image-column", f"{where}'s sample {key}")]
            else:
                fitting = [ending for ending in pictures if "." not in ending]
            if len(fitting) != 1:
                raise UserError(
                    f"The sample {key} of {where} has the pictures {', '.join(pictures)}. Name one with --image-column."
                )
            passed_over |= set(pictures.values()) - {pictures[fitting[0]]}
    if passed_over:
        log.info("Passing over %d further picture(s) of the samples, such as %s", len(passed_over), min(passed_over))
    return [image for image in images if image not in passed_over]
