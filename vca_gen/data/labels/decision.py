"""The one step that decides a set's examples and their classes, whatever container holds them."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vca_gen.data.labels.classes import caption, imagenet_classes
from vca_gen.data.labels.columns import (
    LABEL_COLUMNS,
    Fields,
    NoLabelColumn,
    asked_column,
    column_among,
    group_alike,
    label_column,
    one_hot_classes,
)
from vca_gen.data.labels.files import LabelTable, class_cells, read_table
from vca_gen.data.labels.layouts import (
    SPLITS,
    Layout,
    are_splits,
    below_top,
    is_split,
    layout_of,
    refuse_unclear_classes,
    split_named_by,
    top_folders,
    top_of,
)
from vca_gen.data.labels.rows import ImageNames, rows_of_images
from vca_gen.data.labels.split_columns import ALL_SPLITS, implied_splits, named_split_columns
from vca_gen.data.labels.values import Labelling, are_quantities, labelling_of
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.listing import composed
from vca_gen.runtime.errors import UserError, first_few
from vca_gen.runtime.settings.names import folded
from vca_gen.runtime.storage.files import user_path

log = logging.getLogger(__name__)
# The words that --labels takes in place of a file.
NO_LABELS, TOP_FOLDERS, SUBFOLDERS = "none", "folders", "subfolders"


class Catalogue(NamedTuple):
    """All that a container knows of its images, before anything is decided."""

    root: Path
    paths: Sequence[str]
    """Each image's path in the container. One that has none is named by its place, without a slash."""
    table: Callable[[], LabelTable | None]
    """Reads the container's own columns, or its standard label file."""
    sidecars: Callable[[bool], LabelTable | None] = lambda _has_class_folders: None
    """Reads a file beside each image, which is costly. It is told whether folders could give the classes instead."""
    others: Collection[str] = ()
    """The paths of the files that are not images."""
    archives: bool = False
    """Whether each top folder stands for an archive of that name."""
    possible_label_file: str | None = None
    read_file: Callable[[str], LabelTable | None] = lambda _name: None
    """Reads one of `others` as a label file."""
    excluded: Sequence[str] = ()
    """The paths that --exclude left out, which a label file may still name."""


class Decision(NamedTuple):
    """The images chosen from a catalogue, with their classes."""

    chosen: list[int]
    """Their indices in the catalogue, in the dataset's order."""
    labelling: Labelling
    origin: str
    """Where the classes came from, as words that follow "from"."""
    by_folders: bool
    column: Any
    """A function from a column's name to each chosen image's cell in it. None for a job that reads no columns."""
    mixed_splits: list[str]
    """The splits that a table implies among the chosen images, where none was asked for. The survey asks about them."""


def is_label_file(labels: str | None) -> bool:
    return bool(labels) and str(labels).lower() not in (NO_LABELS, TOP_FOLDERS, SUBFOLDERS)


def describe_classes(count: int, class_names: Sequence[str], where: object, origin: str) -> str:
    names = first_few([caption(name) for name in class_names], 5)
    classes = "1 class" if len(class_names) == 1 else f"{len(class_names):,} classes"
    return f"{where} has {count:,} images in {classes}, from {origin}: {names}"


def _without_inputs(table: LabelTable, candidates: Fields, taken: Sequence[str]) -> Fields:
    """The columns that may still hold the class, in a table whose `taken` columns hold inputs of the model."""
    candidates = {name: candidates[name] for name in candidates if folded(name) not in map(folded, taken)}
    if table.class_lists or column_among(candidates, LABEL_COLUMNS):
        return candidates
    candidates = {name: cells for name, cells in candidates.items() if not are_quantities(cells)}
    if candidates:
        log.warning(
            "%s has no column named as the class, and also has %s. If that should be the class, name it with "
            "--label-column. The next line says where the classes came from.",
            table.where, ", ".join(list(candidates)[:5]),
        )  # fmt: skip
    return candidates


class _Decider:
    """The working state of `decide_classes`: it narrows a catalogue to one split, and then labels those images.

    For each image that is still kept, `chosen` holds its index in the catalogue, `paths` its path, and `inner_paths`
    that path without the folders that only package the set.
    """

    def __init__(self, catalogue: Catalogue, config: ReadConfig, labels: str | None, by_class: bool) -> None:
        self.catalogue, self.root, self.config, self.by_class = catalogue, catalogue.root, config, by_class
        self.file = user_path(str(labels)) if is_label_file(labels) else None
        self.word = labels if labels and not self.file else None
        self.used_split = self.used_column = self.has_counted_rows = False
        self.mixed_splits: list[str] = []
        self.chosen, self.paths = list(range(len(catalogue.paths))), list(catalogue.paths)
        self.inner_paths, self.in_shards = self._layout(self.paths, catalogue.archives)
        self._keep_one_split_folder()
        self.has_class_folders = len(top_folders(self.inner_paths)) > 1

    def _layout(self, paths: list[str], archives: bool) -> Layout:
        if self.word == TOP_FOLDERS:
            return Layout(paths)
        folders_are_no_classes = self.file is not None or not self.by_class
        inner = self.word == SUBFOLDERS or (archives and folders_are_no_classes)
        return layout_of(paths, self.catalogue.others, archives, self.root, inner)

    def _keep(self, places: Sequence[int]) -> None:
        self.chosen = [self.chosen[place] for place in places]
        self.paths = [self.paths[place] for place in places]
        self.inner_paths = [self.inner_paths[place] for place in places]

    def _keep_one_split(self, splits: Sequence[str], where: object, example: str) -> list[int]:
        """Keeps the images of the asked split, and returns their places. `splits` gives each image's split."""
        found, asked = sorted(set(splits) - {""}), self.config.split
        if asked is None and len(found) > 1:
            raise UserError(f"{where} holds the splits {', '.join(found)}. Give one{example}.")
        wanted = [name for name in found if asked is None or name.lower() == asked.lower()]
        wanted = wanted or [name for name in found if is_split(name, str(asked))]
        places = [place for place, split in enumerate(splits) if split in wanted]
        if not places:
            raise UserError(f"{where} has no split '{asked}'. It has {', '.join(found)}.")
        in_none = [path for path, split in zip(self.paths, splits, strict=True) if not split]
        self.config.account_for(in_none, len(splits), f"of {where} are in no split", "Give each one")
        self._keep(places)
        self.used_split = True
        return places

    def _keep_one_split_folder(self) -> None:
        """Where the top folders are splits, keeps the asked one, and looks for the classes inside it."""
        folders = top_folders(self.inner_paths)
        if not are_splits(folders):
            self._keep_one_split_among_the_classes()
            return
        if self.config.split is None and len(folders) == 1:
            return
        first = self.root / next((top for top in sorted(folders) if "train" in top.lower()), min(folders))
        example = f", such as {first}, or pass --split" if first.is_dir() else " with --split"
        self._keep_one_split(list(map(top_of, self.inner_paths)), self.root, example)
        self.inner_paths, self.in_shards = self._layout(below_top(self.inner_paths), archives=False)

    def _keep_one_split_among_the_classes(self) -> None:
        """Keeps the asked split where each class has a folder for it, as in cat/train or trainA."""
        if self.config.split not in (None, ALL_SPLITS):
            splits = [next(filter(None, map(split_named_by, path.split("/")[-2::-1])), "") for path in self.inner_paths]
            if all(splits) and len(set(splits)) > 1:
                self._keep_one_split(splits, self.root, "")

    def _read_table(self, has_class_folders: bool) -> LabelTable | None:
        """The user's label file, or else the container's own fields."""
        if self.file is None:
            return self.catalogue.table() or self.catalogue.sidecars(has_class_folders and not self.config.label_column)
        if not self.file.is_file():
            raise UserError(f"The label file {self.file} does not exist.")
        return read_table(self.file.read_bytes(), self.file, self.paths, self.config.image_column)

    def _rows(self, table: LabelTable, cells: Sequence[Any]) -> list[int]:
        """Each chosen image's row. The rows of an image that has several must agree in `cells`."""
        if table.names is None:
            return self.chosen
        rows, absent = rows_of_images(table.names, cells, self.paths, self.root, table.where)
        for splits in named_split_columns(table.fields).values():
            present = {splits[row] for row in rows}
            absent = [row for row in absent if splits[row] in present]
        missing = [table.names[row] for row in absent]
        if missing:
            left_out = ImageNames([*self.catalogue.excluded, *(self.catalogue.paths if self.used_split else [])])
            missing = [name for name in missing if not left_out.places_of(name)]
        if not self.has_counted_rows:
            self.has_counted_rows = True
            fate = f"are named in {table.where} and are not there"
            self.config.account_for(missing, len(rows) + len(missing), fate, "Fetch them")
        return rows

    def _keep_one_split_of_rows(self, table: LabelTable, rows: list[int], class_column: str | None = None) -> list[int]:
        """Where a column names splits, keeps the asked one. `rows` holds each image's row, as does the result."""
        if self.config.split == ALL_SPLITS:
            self.used_split = True
            return rows
        for name, cells in named_split_columns(table.fields).items():
            splits = [cells[row] for row in rows]
            if name != class_column and not SPLITS.isdisjoint(splits):
                return [rows[place] for place in self._keep_one_split(splits, table.where, " with --split")]
        if not self.used_split and (implied := implied_splits(table.fields, class_column)):
            splits = [implied[row] for row in rows]
            if self.config.split:
                return [rows[place] for place in self._keep_one_split(splits, table.where, "")]
            self.mixed_splits = sorted(set(splits))
        return rows

    def _keep_one_split_without_classes(self, table: LabelTable | None) -> None:
        if table is None:
            return
        cells = next(iter(named_split_columns(table.fields).values()), None)
        if cells is None and self.config.split:
            cells = implied_splits(table.fields, None)
        if cells:
            self._keep_one_split_of_rows(table, self._rows(table, cells))

    def _decision(self, labelling: Labelling, origin: str, by_folders: bool = True) -> Decision:
        return Decision(self.chosen, labelling, origin, by_folders, self.column, self.mixed_splits)

    def _one_class(self, name: str) -> Labelling:
        return Labelling(np.zeros(len(self.chosen), int), [name], False)

    def _class_column(self, table: LabelTable) -> str:
        if self.config.label_column:
            return asked_column(list(table.fields), self.config.label_column, "--label-column", table.where)
        candidates, taken = table.likely_classes(), self.config.input_columns()
        by_elimination = table.beats_folders and not self.has_class_folders
        if taken is not None:
            candidates = _without_inputs(table, candidates, taken)
        elif self.file:
            by_elimination = True
        return label_column(candidates, table.class_lists, table.where, by_elimination)

    def _class_cells(self, table: LabelTable) -> tuple[str, Sequence[Any]]:
        """The name of the column of classes, and its cells. The name is empty where each class has a column."""
        has_another_use = self.config.input_columns() is not None or (self.has_class_folders and not self.file)
        could_be_one_hot = not (has_another_use or self.config.label_column)
        try:
            column = self._class_column(table)
        except NoLabelColumn:
            if not (could_be_one_hot and (names := one_hot_classes(table.fields))):
                raise
            return "", self._one_class_each(names, table)
        # One of three or more classes may itself be called label or target.
        if could_be_one_hot and len(set(map(str, table.fields[column]))) <= 2:
            names = one_hot_classes(table.fields) or []
            if column in names and len(set(names) - {None}) > 2 and 5 * names.count(None) < len(names):
                return "", self._one_class_each(names, table)
        return column, class_cells(column, table.fields[column])

    def _one_class_each(self, names: list[str | None], table: LabelTable) -> list[str | None]:
        if None in names:
            row = (table.names or self.catalogue.paths)[names.index(None)]
            raise NoLabelColumn(
                f"{table.where} has a column for each class, but the row of {row} does not have a single 1 among "
                "zeros. Give each image one class, or name one column with --label-column."
            )
        return names

    def _from_table(self, table: LabelTable) -> Decision:
        where = table.where
        if table.unlabelled:
            return self._decision(self._one_class("0"), f"{where}, which gives none", by_folders=False)
        column, cells = self._class_cells(table)
        rows = self._keep_one_split_of_rows(table, self._rows(table, cells), column)
        self.used_column = True
        found = labelling_of([cells[row] for row in rows], self.paths, where, self.config.literal_labels)
        labelling = _named(found, table.class_lists.get(column), where)
        origin = f"the column '{column}' of {where}" if column else f"the columns of 0 and 1 in {where}"
        return self._decision(labelling, origin, by_folders=False)

    @functools.cached_property
    def _table_of_columns(self) -> LabelTable | None:
        return self._read_table(has_class_folders=False)

    def column(self, name: str) -> list[Any]:
        """Each chosen image's cell in the named column."""
        table = self._table_of_columns
        if table is None or table.unlabelled:
            raise UserError(f"{self.root} has no table to take the column '{name}' from. Pass one as --labels.")
        cells = table.fields[asked_column(list(table.fields), name, "a condition", table.where)]
        return [cells[row] for row in self._rows(table, cells)]

    def _from_folders(self) -> Decision:
        """Takes each image's top folder as its class. A set with no folders is one class, named after the set."""
        root, tops = self.root, list(map(top_of, self.inner_paths))
        if not any(tops):
            name = composed(root.resolve().name if root.is_dir() else root.stem)
            return self._decision(self._one_class(name), "its own name")
        loose = [str(root / path) for path, top in zip(self.paths, tops, strict=True) if not top]
        self.config.account_for(loose, len(tops), "lie outside any class folder", "Move them into one")
        # The order is that of the same images in one folder of class folders.
        order = [place for place, top in enumerate(tops) if top]
        order.sort(key=lambda place: composed(self.inner_paths[place]).split("/"))
        self._keep(order)
        classes = [composed(tops[place]) for place in order]
        indices = {name: index for index, name in enumerate(dict.fromkeys(classes))}
        labels = np.array([indices[name] for name in classes])
        return self._decision(Labelling(labels, list(indices), True), "its folders")

    def _contradicts_folders(self, name: str) -> bool:
        """Whether the file is a table of these images' classes, which groups them otherwise than their folders."""
        with suppress(UserError):
            table = self.catalogue.read_file(name)
            if table and table.names and (column := column_among(table.fields, LABEL_COLUMNS)):
                cells = class_cells(column, table.fields[column])
                rows, _ = rows_of_images(table.names, cells, self.paths, self.root, table.where)
                return not group_alike([cells[row] for row in rows], list(map(top_of, self.inner_paths)))
        return False

    def _check_possible_label_file(self, name: str) -> None:
        """Raises if a file that the user did not name may be what gives the classes."""
        if not self.has_class_folders:
            raise UserError(
                f"{self.root / name} may hold these images' labels. Pass it as --labels, or pass "
                "--labels none to take them as one class."
            )
        if self._contradicts_folders(name):
            raise UserError(
                f"{self.root / name} gives these images other classes than their folders do. Pass it as --labels, or "
                "pass --labels folders."
            )

    def without_classes(self) -> Decision:
        try:
            table = self.catalogue.table()
        except UserError:  # A set whose classes do not matter may have a label file that cannot be read.
            table = None
        self._keep_one_split_without_classes(table)
        return self._decision(self._one_class(self.root.name), "nothing")

    def with_classes(self) -> Decision:
        root = self.root
        if self.word == SUBFOLDERS and self.inner_paths == self.paths:
            raise UserError(f"--labels subfolders needs class folders inside each top folder or archive of {root}.")
        table = None if self.word else self._read_table(self.has_class_folders)
        if table:
            try:
                return self._from_table(table)
            except NoLabelColumn:
                if self.config.input_columns() is not None:  # The table may be there for those alone.
                    self._keep_one_split_without_classes(table)
                    return self._from_folders()
                if self.file or self.in_shards or (table.beats_folders and not self.has_class_folders):
                    raise
        elif not self.word and self.catalogue.possible_label_file:
            self._check_possible_label_file(self.catalogue.possible_label_file)
        if self.word in (None, NO_LABELS):
            refuse_unclear_classes(self.inner_paths, root)
        if self.in_shards and self.word != NO_LABELS:
            raise UserError(
                f"The shards in {root} have no .cls files and no labels in .json files, so their classes are unknown. "
                "Pass --labels FILE, --labels none for one class, or --labels folders if each shard is a class."
            )
        return self._from_folders()


def _named(found: Labelling, names: list[str] | None, where: object) -> Labelling:
    if not names or found.named:
        return found
    if len(found.class_names) > len(names):
        raise UserError(f"{where} has a label beyond its {len(names)} class names.")
    # The hub's ImageNet spells its classes out, in the order of the synsets.
    is_imagenet = len(names) == 1000 and names[0].startswith("tench")
    return Labelling(found.labels, list(imagenet_classes()) if is_imagenet else names, True)


def decide_classes(catalogue: Catalogue, config: ReadConfig, labels: str | None, by_class: bool) -> Decision:
    """Chooses a catalogue's examples and their classes, or raises a `UserError`.

    The classes come from the user's label file, else from the container's own fields, else from its folders, ignoring
    those that only package the set.

    Args:
        labels: A label file, or one of the words none, folders and subfolders.
        by_class: False where the classes do not matter, as in a reference.
    """
    decider, root = _Decider(catalogue, config, labels, by_class), catalogue.root
    decision = decider.with_classes() if by_class else decider.without_classes()
    if not decider.used_column:
        config.refuse_idle(["label_column"], f"on {root}, whose classes come from no column")
    if not decider.used_split and str(config.split).lower() not in root.name.lower():
        config.refuse_idle(["split"], f"on {root}, which has no splits")
    found = decision.labelling
    empty = np.flatnonzero(np.bincount(found.labels, minlength=len(found.class_names)) == 0)
    if len(empty):
        hint = "" if found.named else " Whole numbers are class indices, which count from 0."
        log.warning(
            "%s has no image in %d class(es), such as class %s, which no score will draw.%s",
            root,
            len(empty),
            found.class_names[empty[0]],
            hint,
        )
    if config.input_columns() is None:
        return decision._replace(column=None)  # Frees the catalogue, which is large for a large set.
    return decision
