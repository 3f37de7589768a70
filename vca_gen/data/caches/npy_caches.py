"""Reads fast-DiT's and REPA's latent caches. Both come from the SD VAE, and neither holds a second flip."""

import os
from pathlib import Path

import numpy as np

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.labels.classes import default_class_names
from vca_gen.data.labels.files import read_table
from vca_gen.data.sources.archives import ArchiveMembers
from vca_gen.data.sources.folder import FolderMembers
from vca_gen.data.sources.members import Members
from vca_gen.models.autoencoders.names import SD_CHANNELS, SD_SCALE, SD_STRIDE, SD_VAES
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.file_digests import file_digests
from vca_gen.runtime.fingerprints import digest_array, digest_of
from vca_gen.runtime.limits import MOST_CLASSES
from vca_gen.runtime.progress import progress

FAST_DIT_FEATURES, FAST_DIT_LABELS = "imagenet256_features", "imagenet256_labels"


def fast_dit_features(folder: Path) -> Path | None:
    return next((at for at in (folder / FAST_DIT_FEATURES, folder / "imagenet512_features") if at.is_dir()), None)


def _load(path: Path, archive: Members | None = None) -> np.ndarray:
    try:
        file = archive.open(path.relative_to(archive.root).as_posix()) if archive else path
        return np.load(file, allow_pickle=False)
    except Exception as error:  # A damaged header fails in Python's own parser, in many ways.
        raise UserError(f"{path} is not a readable .npy array: {error}.") from None


class _ArrayFiles(Dataset):
    """A dataset with one .npy file for each example, in a folder or an archive."""

    _archive: Members | None = None

    def __init__(
        self, folder: Path, names: list[str], leading: tuple[int, ...], classes: int, labels: np.ndarray
    ) -> None:
        """`labels` holds the labels or their files' digests, and only goes into the dataset's identity."""
        if not 0 < classes <= MOST_CLASSES:
            raise UserError(f"The labels of {folder} ask for {classes:,} classes. The limit is {MOST_CLASSES:,}.")
        self._folder, self._names, self.named_classes = folder, names, False
        found = self._stored_shape = _load(folder / names[0], self._archive).shape
        if found[:-2] != leading:
            raise UserError(f"{folder / names[0]} has shape {found}; this kind of cache has {leading} and two sides.")
        self.shape = SD_CHANNELS, found[-2], found[-1]
        self.vae, self.image_size = SD_VAES["ema"], found[-1] * SD_STRIDE
        self.class_names = default_class_names(classes)
        files = f"{len(names)} files, {digest_of(names)[:12]}"
        content = digest_array(
            np.stack([self._archive.digests(names) if self._archive else file_digests(folder, names), labels])
        )
        self.fingerprint = {"data_path": files, CONTENT: content, "image_size": self.image_size, "vae": self.vae}

    def __len__(self) -> int:
        return len(self._names)

    def _array(self, index: int) -> np.ndarray:
        """Loads one example as float32. The files have no checksum, so damage shows only as an impossible latent."""
        array = _load(path := self._folder / self._names[index], self._archive)
        if (
            array.shape != self._stored_shape
            or array.dtype.kind != "f"
            or not np.isfinite(array).all()
            or not array.any()
        ):
            raise UserError(f"{path} is damaged: it is not a finite, non-zero array of shape {self._stored_shape}.")
        return array.astype(np.float32)

    def _checked(self, label: int, index: int) -> int:
        if not 0 <= label < len(self.class_names):
            raise UserError(f"{self._names[index]} has label {label}, outside --num-classes {len(self.class_names)}.")
        return label


class FastDiTCache(_ArrayFiles):
    """fast-DiT's cache, which holds one fixed, already scaled sample of each image's posterior."""

    def __init__(self, folder: Path, num_classes: int | None) -> None:
        features = fast_dit_features(folder) or folder / FAST_DIT_FEATURES
        self._labels = folder / features.name.replace("features", "labels")
        names, label_names = (
            sorted(name for name in os.listdir(part) if name.endswith(".npy") and not name.startswith("."))
            for part in (features, self._labels)
        )
        if not names or names != label_names:
            raise UserError(
                f"{folder} has {len(names)} feature and {len(label_names)} label files, which do not pair up."
            )
        if num_classes is None:
            scan = progress(names, desc="counting classes (--num-classes skips this)")
            num_classes = 1 + max(int(_load(self._labels / name).max()) for name in scan)
        super().__init__(features, names, (1, SD_CHANNELS), num_classes, file_digests(self._labels, names))

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        latent = self._array(index)[0]
        label = int(_load(self._labels / self._names[index]).item())
        return np.concatenate([latent, np.zeros_like(latent)]), self._checked(label, index)


def repa_folder(path: Path) -> Path | None:
    """The folder or zip that holds a dataset.json and mean-and-deviation arrays, as REPA and EDM2 both write."""
    if path.is_file() and path.suffix.lower() == ".zip":
        names = ArchiveMembers(path, [path]).names
        return path if "dataset.json" in names and any(name.endswith(".npy") for name in names) else None
    candidates = (path / "vae-sd", path)
    return next((at for at in candidates if (at / "dataset.json").is_file() and any(at.glob("*/*.npy"))), None)


class RepaCache(_ArrayFiles):
    """REPA's cache, which holds each posterior's unscaled mean and standard deviation."""

    def __init__(self, folder: Path, num_classes: int | None) -> None:
        self._archive = ArchiveMembers(folder, [folder]) if folder.is_file() else None
        content = self._archive.read("dataset.json") if self._archive else (folder / "dataset.json").read_bytes()
        table = read_table(content, ".json", folder / "dataset.json")
        labelled = dict(zip(table.names, table.fields["label"], strict=True)) if table else {}
        if not labelled:
            listed = (self._archive or FolderMembers(folder)).names
            labelled = {name: 0 for name in listed if "/" in name and name.endswith(".npy")}
        names = sorted(labelled)
        self._labels = np.array([labelled[name] for name in names])
        names = [name.replace("\\", "/") for name in names]
        super().__init__(folder, names, (2 * SD_CHANNELS,), num_classes or int(self._labels.max()) + 1, self._labels)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        moments = self._array(index) * SD_SCALE
        return moments, self._checked(int(self._labels[index]), index)
