"""Finds each image's row in a label file."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from vca_gen.data.images import has_picture_ending
from vca_gen.data.labels.layouts import SPLITS, split_named_by
from vca_gen.data.sources.listing import composed
from vca_gen.runtime.errors import UserError


def _path_in_row(name: str) -> PurePosixPath:
    """A row's name for its image, which may have been written on Windows."""
    return PurePosixPath(composed(name).replace("\\", "/"))


class ImageNames:
    """An index of images by the names that a label file may use: a path or file name, with or without its extension."""

    def __init__(self, images: Sequence[str]) -> None:
        self._places: dict[str, list[int]] = defaultdict(list)
        for index, image in enumerate(map(composed, images)):
            name = image.rpartition("/")[2]
            for key in {image, name, image.rpartition(".")[0] or image, name.rpartition(".")[0] or name}:
                self._places[key].append(index)

    def places_of(self, name: str) -> list[int]:
        """The indices of the images that match `name`. Leading folders from outside the set are ignored."""
        parts = _path_in_row(name).parts
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next(filter(None, map(self._places.get, tails)), [])

    def __contains__(self, name: str) -> bool:
        return has_picture_ending(name) or bool(self.places_of(name))


def _split_of(folders: Sequence[str]) -> str | None:
    """The innermost split that these folders name, by the three letters that val and validation share."""
    return next((split[:3] for split in map(split_named_by, reversed(folders)) if split), None)


class _Folders:
    """Judges the folders in a row's name against those of a set. Unknown ones, as from another machine, say nothing."""

    def __init__(self, images: Sequence[str], root: Path) -> None:
        self._root = root.resolve()
        paths = {tuple(composed(image).split("/")[:-1]) for image in images}
        self._own = {folder for path in paths for folder in path}
        above = [self._root.parent.name] if self._root.parent.name.lower() in SPLITS else []
        self._splits = {_split_of([*above, self._root.name, *path]) for path in paths}
        self._place_of = functools.cache(self._other_place)

    def _other_place(self, folders: tuple[str, ...]) -> Path | None:
        """The folder beside the set's that these name, if there is one."""
        outer = [place for place, folder in enumerate(folders) if folder not in self._own]
        if not outer or folders[outer[-1]] in ("/", ".."):
            return None
        beside = self._root.parent / folders[outer[-1]]
        if beside.is_dir() and not self._root.is_relative_to(beside.resolve()):
            return beside.joinpath(*folders[outer[-1] + 1 :])
        return None

    def lies_elsewhere(self, folders: tuple[str, ...], file: str) -> bool:
        """Whether a row names another split, or a file that lies in another folder beside the set's."""
        if folders and None not in self._splits and _split_of(folders[-2:]) not in (None, *self._splits):
            return True
        place = self._place_of(folders)
        return place is not None and (place / file).exists()

    def allow(self, folders: tuple[str, ...], image: str) -> bool:
        """Whether a row in those folders can be about the image, whose file name it has."""
        return not folders or folders[-1] not in self._own or folders[-1] in composed(image).split("/")[:-1]


def rows_of_images(
    names: Sequence[str], labels: Sequence[Any], images: Sequence[str], root: Path, where: object
) -> tuple[list[int], list[int]]:
    """For each image the number of its row, and then the rows whose images should be under `root` and are not.

    An image may have several rows, as long as they give it one label.
    """
    known, judge = ImageNames(images), _Folders(images, root)
    found: dict[int, int] = {}
    absent, elsewhere = [], []
    for row, name in enumerate(names):
        path = _path_in_row(name)
        folders, file = path.parts[:-1], path.name
        if judge.lies_elsewhere(folders, file):
            elsewhere.append(name)
            continue
        places = [place for place in known.places_of(name) if judge.allow(folders, images[place])]
        if len(places) > 1:
            raise UserError(f"{name} in {where} could be {images[places[0]]} or {images[places[1]]}. Give its path.")
        if not places:
            absent.append(row)
            continue
        earlier = found.setdefault(places[0], row)
        if earlier != row and labels[earlier] != labels[row]:
            raise UserError(f"{where} gives {name} two labels, {labels[earlier]} and {labels[row]}.")
    if lacking := [image for index, image in enumerate(images) if index not in found]:
        hint = f" Rows such as {elsewhere[0]} are about another folder. Give this one's --labels." if elsewhere else ""
        raise UserError(f"{where} has no label for {len(lacking)} image(s) of {root}, such as {lacking[0]}.{hint}")
    return [found[index] for index in range(len(images))], absent
