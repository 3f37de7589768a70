"""The one step that decides a set's examples and their classes, whatever container holds them."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vca_gen.data.labels.classes import caption, imagenet_classes
from vca_gen.data.labels.columns import (
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    Fields,
    NoLabelColumn,
    asked_column,
    column_among,
    label_column,
    loosely,
)
from vca_gen.data.labels.files import LabelTable, class_cells, read_table, rows_of_images
from vca_gen.data.labels.layouts import SPLITS, Layout, are_splits, layout_of, split_named_by, top_of
from vca_gen.data.labels.values import Labelling, labelling_of
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.listing import composed
from vca_gen.runtime.errors import UserError, first_few
from vca_gen.runtime.files import user_path

log = logging.getLogger(__name__)
# The words that --labels takes in place of a file.
NO_LABELS, TOP_FOLDERS, SUBFOLDERS = "none", "folders", "subfolders"


class Stated(NamedTuple):
    """The label data that a container provides: its own columns, or a table that names its images."""

    where: object
    content: Fields | LabelTable | None
    """None where a file says that there are no labels."""
    class_lists: Mapping[str, list[str]] = {}
    """For each column that the container marks as a class, the names that its numbers stand for."""
    beats_folders: bool = True
    """False for fields that are read only where the paths give no classes."""


@dataclass
class Catalogue:
    """All that a container knows of its images, before anything is decided."""

    root: Path
    paths: Sequence[str]
    """Each image's path in the container. One that has none is named by its place, without a slash."""
    others: Collection[str] = ()
    """The images' paths in the container. An image with no path is named by its position, without a slash."""
    archives: bool = False
    """Whether each top folder stands for an archive of that name."""
    table: Callable[[], Stated | None] = field(default=lambda: None)
    """Reads the container's own columns, or its standard label file."""
    sidecars: Callable[[bool], Stated | None] = field(default=lambda _has_class_folders: None)
    """Reads a file beside each image, which is costly."""
    possible_label_file: str | None = None


class Decision(NamedTuple):
    """The images chosen from a catalogue, with their classes."""

    chosen: list[int]
    """Their indices in the catalogue, in the dataset's order."""
    labelling: Labelling
    origin: str
    """Where the classes came from, as words that follow "from"."""
    by_folders: bool = False
    column: Any = None
    """A function from a column's name to each chosen image's cell in it."""


def is_label_file(labels: str | None) -> bool:
    return bool(labels) and str(labels).lower() not in (NO_LABELS, TOP_FOLDERS, SUBFOLDERS)


def describe_classes(count: int, class_names: Sequence[str], where: object, origin: str) -> str:
    names = first_few([caption(name) for name in class_names], 5)
    classes = "1 class" if len(class_names) == 1 else f"{len(class_names):,} classes"
    return f"{where} has {count:,} images in {classes}, from {origin}: {names}"


def _of_one_split(splits: Sequence[str], asked: str | None, where: object, example: str) -> list[int]:
    """The indices of the images in the asked split. `splits` gives each image's split."""
    found = sorted(set(splits) - {""})
    if asked is None and len(found) > 1:
        raise UserError(f"{where} holds the splits {', '.join(found)}. Give one{example}.")
    wanted = [name for name in found if asked is None or name.lower() == asked.lower()]
    wanted = wanted or [name for name in found if split_named_by(name) == str(asked).lower()]
    chosen = [index for index, split in enumerate(splits) if split in wanted]
    if not chosen:
        raise UserError(f"{where} has no split '{asked}'. It has {', '.join(found)}.")
    return chosen


class _Decider:
    """The working state of `decide_classes`: it narrows a catalogue to one split, and then labels those images."""

    def __init__(self, catalogue: Catalogue, config: ReadConfig, labels: str | None, by_class: bool) -> None:
        self.catalogue, self.config, self.by_class = catalogue, config, by_class
        self.root, self.chosen = catalogue.root, list(range(len(catalogue.paths)))
        self.file = user_path(str(labels)) if is_label_file(labels) else None
        self.word = labels.lower() if labels and not self.file else None
        self.used_split = self.used_column = False

    def _keep(self, places: Sequence[int]) -> None:
        self.chosen = [self.chosen[place] for place in places]

    @property
    def paths(self) -> list[str]:
        return [self.catalogue.paths[index] for index in self.chosen]

    def _layout(self, paths: Sequence[str], archives: bool) -> Layout:
        if self.word == TOP_FOLDERS:
            return Layout(list(paths))
        others, states_classes = self.catalogue.others, self.file is not None or not self.by_class
        return layout_of(paths, others, archives, self.root, self.word == SUBFOLDERS or (states_classes and archives))

    def of_one_split(self) -> Layout:
        """The layout, after leaving out any split folders but the asked one."""
        layout, asked = self._layout(self.paths, self.catalogue.archives), self.config.split
        tops = [top_of(path) for path in layout.paths]
        folders = set(tops) - {""}
        if not (are_splits(folders) and len(folders) > (asked is None)):
            return layout
        if asked is None and not self.by_class:
            self._warn_of_all_splits(folders)
            return layout
        first = next((top for top in sorted(folders) if "train" in top.lower()), min(folders))
        example = f", such as {self.root / first}, or pass --split" if (self.root / first).is_dir() else " with --split"
        places = _of_one_split(tops, asked, self.root, example)
        self._keep(places)
        self.used_split = True
        return self._layout([layout.paths[place].partition("/")[2] for place in places], archives=False)

    def _stated(self, has_class_folders: bool) -> Stated | None:
        if self.word:
            return None
        if self.file is None:
            return self.catalogue.table() or self.catalogue.sidecars(has_class_folders and not self.config.label_column)
        if not self.file.is_file():
            raise UserError(f"The label file {self.file} does not exist.")
        content, ending = self.file.read_bytes(), self.file.suffix.lower()
        return Stated(self.file, read_table(content, ending, self.file, self.paths, self.config.image_column))

    @staticmethod
    def _split_columns(fields: Fields) -> list[str]:
        return [name for name in fields if loosely(name) in SPLIT_COLUMNS]

    def _of_the_split_column(self, columns: Fields, rows: list[int], where: object) -> list[int]:
        """Keeps the images of the asked split, where a column names splits. `rows` holds each image's row."""
        for cells in columns.values():
            if SPLITS.isdisjoint(splits := [str(cells[row]).lower() for row in rows]):
                continue
            if not (self.by_class or self.config.split) and len(set(splits)) > 1:
                self._warn_of_all_splits(set(splits))
                return rows
            places = _of_one_split(splits, self.config.split, where, " with --split")
            self._keep(places)
            self.used_split = True
            return [rows[place] for place in places]
        return rows

    def _warn_of_all_splits(self, splits: set[str]) -> None:
        log.warning(
            "%s holds the splits %s, and all are read. --split, or this set's own form of that flag, takes one.",
            self.root,
            ", ".join(sorted(splits)),
        )

    def _of_one_split_without_classes(self, stated: Stated | None = None) -> None:
        try:
            stated = stated or self.catalogue.table()
        except UserError:
            return  # A set whose classes do not matter may have a label file that cannot be read.
        if stated and stated.content is not None:
            content, rows = stated.content, self.chosen
            fields = content.fields if isinstance(content, LabelTable) else content
            columns = {name: fields[name] for name in self._split_columns(fields)}
            if columns and isinstance(content, LabelTable):
                rows = rows_of_images(content.names, next(iter(columns.values())), self.paths, stated.where)
            self._of_the_split_column(columns, rows, stated.where)

    def from_fields(self, stated: Stated, has_class_folders: bool) -> tuple[Labelling, str]:
        where, content = stated.where, stated.content
        if content is None:
            return Labelling(np.zeros(len(self.chosen), int), ["0"], False), f"{where}, which gives none"
        fields = content.fields if isinstance(content, LabelTable) else content
        candidates = (
            content.likely_classes() if isinstance(content, LabelTable) and not self.config.label_column else fields
        )
        by_elimination = stated.beats_folders and (self.file is not None or not has_class_folders)
        if (taken := self.config.input_columns()) is not None and not self.config.label_column:
            candidates = {name: candidates[name] for name in candidates if loosely(name) not in map(loosely, taken)}
            by_elimination = stated.beats_folders and not has_class_folders
            if candidates and not (stated.class_lists or column_among(list(candidates), LABEL_COLUMNS)):
                log.warning(
                    "%s has no column named as the class, and also has %s. If that should be the class, name it with "
                    "--label-column. The next line says where the classes came from.",
                    where, ", ".join(list(candidates)[:5]),
                )  # fmt: skip
        column = label_column(candidates, self.config.label_column, list(stated.class_lists), where, by_elimination)
        cells, rows = class_cells(column, fields[column]), self.chosen
        if isinstance(content, LabelTable):
            rows = rows_of_images(content.names, cells, self.paths, where)
        rows = self._of_the_split_column(
            {name: fields[name] for name in self._split_columns(fields) if name != column}, rows, where
        )
        self.used_column = True
        found = labelling_of([cells[row] for row in rows], self.paths, where)
        return _named(found, stated.class_lists.get(column), where), f"the column '{column}' of {where}"

    @functools.cached_property
    def _table_of_columns(self) -> Stated | None:
        return self._stated(False) if self.file else self.catalogue.table() or self.catalogue.sidecars(False)

    def column(self, name: str) -> list[Any]:
        """Each chosen image's cell in the named column."""
        if (stated := self._table_of_columns) is None or (content := stated.content) is None:
            raise UserError(f"{self.root} has no table to take the column '{name}' from. Pass one as --labels.")
        fields = content.fields if isinstance(content, LabelTable) else content
        cells, rows = fields[asked_column(list(fields), name, "a condition", stated.where)], self.chosen
        if isinstance(content, LabelTable):
            rows = rows_of_images(content.names, cells, self.paths, stated.where, warns=False)
        return [cells[row] for row in rows]

    def from_folders(self, layout: Layout) -> Decision:
        """Takes each image's top folder as its class. A set with no folders is one class, named after the set."""
        root, tops = self.root, [top_of(path) for path in layout.paths]
        if not any(tops):
            name = composed(root.resolve().name if root.is_dir() else root.stem)
            return Decision(self.chosen, Labelling(np.zeros(len(tops), int), [name], False), "its own name", True)
        if "" in tops:
            example = root / self.paths[tops.index("")]
            log.warning("Passing over %d image(s) outside any class folder, such as %s", tops.count(""), example)
        # The order is that of the same images in one folder of class folders.
        order = sorted(
            (place for place, top in enumerate(tops) if top), key=lambda at: composed(layout.paths[at]).split("/")
        )
        self._keep(order)
        indices = {top: index for index, top in enumerate(dict.fromkeys(composed(tops[place]) for place in order))}
        labels = np.array([indices[composed(tops[place])] for place in order])
        return Decision(self.chosen, Labelling(labels, list(indices), True), "its folders", True)

    def decide(self) -> Decision:
        layout, root = self.of_one_split(), self.root
        if not self.by_class:
            self._of_one_split_without_classes()
            return Decision(
                self.chosen, Labelling(np.zeros(len(self.chosen), int), [root.name], False), "nothing", True
            )
        has_class_folders = len(set(map(top_of, layout.paths)) - {""}) > 1
        if self.word == SUBFOLDERS and layout.paths == self.paths:
            raise UserError(f"--labels subfolders needs class folders inside each top folder or archive of {root}.")
        if stated := self._stated(has_class_folders):
            try:
                labelling, origin = self.from_fields(stated, has_class_folders)
                return Decision(self.chosen, labelling, origin)
            except NoLabelColumn:
                if self.config.input_columns() is not None:  # The table may be there for those alone.
                    places = dict(zip(self.chosen, layout.paths, strict=True))
                    self._of_one_split_without_classes(stated)
                    return self.from_folders(Layout([places[index] for index in self.chosen]))
                if self.file or layout.in_shards or (stated.beats_folders and not has_class_folders):
                    raise
        elif not self.word and (name := self.catalogue.possible_label_file):
            if not has_class_folders:
                raise UserError(
                    f"{root / name} may hold these images' labels. Pass it as --labels (or --val-labels), or pass "
                    "--labels none to take them as one class."
                )
            log.warning("The classes come from the folders, not from %s. --labels would read it.", root / name)
        if layout.in_shards and self.word != NO_LABELS:
            raise UserError(
                f"The shards in {root} have no .cls files and no labels in .json files, so their classes are unknown. "
                "Pass --labels FILE, --labels none for one class, or --labels folders if each shard is a class."
            )
        return self.from_folders(layout)


def _named(found: Labelling, names: list[str] | None, where: object) -> Labelling:
    if not names or found.named:
        return found
    if len(found.class_names) > len(names):
        raise UserError(f"{where} has a label beyond its {len(names)} class names.")
    # The hub's ImageNet spells its classes out, in the order of the synsets.
    is_imagenet = len(names) == 1000 and names[0].startswith("tench")
    return Labelling(found.labels, list(imagenet_classes()) if is_imagenet else names, True)


def decide_classes(catalogue: Catalogue, config: ReadConfig, labels: str | None, by_class: bool = True) -> Decision:
    """Chooses a catalogue's examples and their classes, or raises a `UserError`.

    The classes come from the user's label file, else from the container's own fields, else from its folders, ignoring
    those that only package the set.

    Args:
        labels: A label file, or one of the words none, folders and subfolders.
        by_class: False where the classes do not matter, as in a reference.
    """
    decider = _Decider(catalogue, config, labels, by_class)
    decision, root = decider.decide(), catalogue.root
    if not decider.used_column:
        config.warn_of_idle(["label_column"], f"on {root}, whose classes come from no column")
    if not decider.used_split:
        config.warn_of_idle(["split"], f"on {root}, which has no splits")
    found = decision.labelling
    if len(empty := np.flatnonzero(np.bincount(found.labels, minlength=len(found.class_names)) == 0)):
        hint = "" if found.named else " Whole numbers are class indices, which count from 0."
        log.warning(
            "%s has no image in %d class(es), such as class %s.%s", root, len(empty), found.class_names[empty[0]], hint
        )
    return decision._replace(column=decider.column if config.input_columns() is not None else None)
