"""Images and labels that are arrays: those of an .npz file, such as MedMNIST's or Keras's."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, Self

import numpy as np
from PIL import Image

from vca_gen.data.labels.columns import IMAGE_COLUMNS, INDEX_COLUMNS, SPLIT_COLUMNS, column_among
from vca_gen.data.labels.decision import NO_LABELS
from vca_gen.data.labels.layouts import is_split, split_named_by
from vca_gen.data.labels.values import labelling_of
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.npz import read_arrays, reading_npz
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.names import folded
from vca_gen.runtime.storage.fingerprints import digest_array, digest_bytes, digest_of

_CHANNELS = (1, 3, 4)


def as_pictures(array: np.ndarray, where: object) -> np.ndarray:
    """uint8 (images, height, width, channels), from bytes or from floats in [0, 1] or [-1, 1], with channels first or
    last."""
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4 and array.shape[3] not in _CHANNELS and array.shape[1] in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or not array.size or array.dtype.kind not in "fiub":
        raise UserError(f"{where} is {array.dtype} {array.shape}. Pictures are (images, height, width, 1, 3 or 4).")
    least, most = array.min(), array.max()
    if least >= 0 and most <= 1:
        return (255.0 * array).round().astype(np.uint8)
    if -1 <= least < -0.5 and most <= 1 and array.dtype.kind == "f":
        return (127.5 * array + 127.5).round().astype(np.uint8)
    if least >= 0 and most <= 255 and (array.dtype.kind != "f" or (array == array.round()).all()):
        return array.astype(np.uint8, copy=False)
    raise UserError(
        f"{where} runs from {least:g} to {most:g}. Give whole numbers up to 255, or floats from 0 or -1 to 1."
    )


def _of_the_split(names: list[str], path: Path, asked: str | None) -> list[str]:
    """The names of the arrays of one split, by default of the training one, and of any that names the classes."""
    splits = sorted(set(filter(None, map(split_named_by, names))))
    if not asked and len(splits) < 2:
        return names
    own = [name for name in names if is_split(name, asked or "train")]
    if not own:
        raise UserError(f"{path} has no split '{asked or 'train'}'. It has {', '.join(splits) or 'none'}.")
    return own + [name for name in names if _names_classes(name) and not split_named_by(name)]


def _could_be_labels(name: str, values: np.ndarray) -> bool:
    """False for the pictures' own names or numbers."""
    if values.ndim == 2 or len(np.unique(values)) < len(values):
        return True
    return folded(name).removesuffix("s") not in (*IMAGE_COLUMNS, *INDEX_COLUMNS)


def _names_classes(name: str) -> bool:
    return "class" in name.lower() or folded(name) in ("labelnames", "targetnames", "categories")


class ArrayImages(ImageSource):
    """`pictures` as `as_pictures` gives them. `labels` has a name, a number or a one-hot row for each."""

    def __init__(self, root: Path, config: ReadConfig, pictures: np.ndarray, labels: np.ndarray | None) -> None:
        super().__init__(root, config)
        self._pictures, self.files = pictures, [f"image {index}" for index in range(len(pictures))]
        if labels is None:
            self.labels, self.class_names, self.named_classes = np.zeros(len(pictures), int), ["pictures"], False
            self.origin = "having no labels"
            return
        if len(labels) != len(pictures):
            raise UserError(f"{root} has {len(pictures):,} pictures and {len(labels):,} labels.")
        rows, self.origin = labels.reshape(len(labels), -1), "its labels"
        if rows.shape[1] > 1:
            if not (np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()):
                raise UserError(f"{root} has several labels for a picture. Pass --labels none to go without them.")
            rows = rows.argmax(1)
        values = (rows.astype(str) if rows.dtype.kind == "S" else rows).flatten().tolist()
        self.labels, self.class_names, self.named_classes = labelling_of(
            values, self.files, root, config.literal_labels
        )

    @classmethod
    def of_npz(cls, path: Path, config: ReadConfig, labels: str | None) -> Self:
        if labels not in (None, NO_LABELS):
            raise UserError(f"The labels of {path} must be an array in that same file, so --labels can only be none.")
        config.refuse_idle(["exclude"], "on arrays")
        with reading_npz(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        is_named_alone = config.image_column in names and not split_named_by(str(config.image_column))
        if not (is_named_alone or column_among(names, SPLIT_COLUMNS)):
            names = _of_the_split(names, path, config.split)
        arrays = read_arrays(path, tuple(names))

        def chosen(candidates: list[str], asked: str | None, flag: str) -> str | None:
            found = [name for name in candidates if asked in (None, name)]
            if len(found) > 1 or (asked and not found):
                raise UserError(f"{path} has the arrays {', '.join(candidates)}. Name one of them with {flag}.")
            return found[0] if found else None

        name = chosen([name for name in arrays if arrays[name].ndim > 2], config.image_column, "--image-column")
        if name is None:
            raise UserError(
                f"{path} holds no images: {', '.join(arrays)} has no (images, height, width, channels). If another "
                "of its arrays holds them all, name that with --image-column."
            )
        pictures = as_pictures(arrays.pop(name), f"{name} in {path}")
        # MATLAB saves a list as one row.
        arrays = {key: each[0] if each.shape == (1, len(pictures)) else each for key, each in arrays.items()}
        columns = {key: each for key, each in arrays.items() if each.ndim in (1, 2) and len(each) == len(pictures)}
        lists = [each for key, each in arrays.items() if key not in columns and _names_classes(key) and each.ndim == 1]
        if (split_column := column_among(columns, SPLIT_COLUMNS)) and columns[split_column].dtype.kind in "SU":
            splits = columns.pop(split_column).astype(str)
            is_kept = np.isin(splits, _of_the_split(np.unique(splits).tolist(), path, config.split))
            pictures, columns = pictures[is_kept], {key: each[is_kept] for key, each in columns.items()}
        candidates = [key for key, each in columns.items() if config.label_column or _could_be_labels(key, each)]
        column = None if labels else chosen(candidates, config.label_column, "--label-column")
        source = cls(path, config, pictures, columns[column] if column else None)
        if column and not source.named_classes and len(lists) == 1 and len(lists[0]) >= len(source.class_names):
            source.class_names, source.named_classes = lists[0].astype(str).tolist(), True
        return source

    def _encoded(self, index: int) -> IO[bytes]:
        pixels, file = self._pictures[index], io.BytesIO()
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG", compress_level=0)
        file.seek(0)
        return file

    def opener(self, index: int) -> Callable[[], IO[bytes]]:
        return functools.partial(self._encoded, index)

    @functools.cached_property
    def digests(self) -> np.ndarray:
        return np.array([digest_bytes(each.tobytes()) for each in self._pictures], np.int64)

    def listing(self) -> str:
        return f"{len(self)} arrays, {digest_of([self.class_names, digest_array(self.labels.astype(np.int64))])[:12]}"
