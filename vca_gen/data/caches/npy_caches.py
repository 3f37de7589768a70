"""Reads fast-DiT's and REPA's latent caches. Both come from the SD VAE, and neither holds a second flip."""

import os
from pathlib import Path

import numpy as np

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.labels.classes import default_class_names
from vca_gen.data.labels.files import read_table
from vca_gen.data.sources.archives import ArchiveMembers
from vca_gen.data.sources.members import FolderMembers, Members
from vca_gen.models.autoencoders.names import SD_CHANNELS, SD_SCALE, SD_STRIDE, SD_VAES
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.limits import MOST_CLASSES
from vca_gen.runtime.storage.fingerprints import digest_array, digest_of


def fast_dit_features(folder: Path) -> Path | None:
    candidates = (folder / "imagenet256_features", folder / "imagenet512_features")
    return next(filter(Path.is_dir, candidates), None)


def _load(files: Members, name: str) -> np.ndarray:
    try:
        with files.open(name) as file:
            return np.load(file, allow_pickle=False)
    except Exception as error:  # A damaged header fails in Python's own parser, in many ways.
        raise UserError(f"{files.root / name} is not a readable .npy array: {error}.") from None


class _ArrayFiles(Dataset):
    """A dataset with one .npy file for each example, in a folder or an archive."""

    named_classes = can_flip = False

    def __init__(
        self, files: Members, names: list[str], leading: tuple[int, ...], classes: int, labels: np.ndarray
    ) -> None:
        """`labels` holds the labels or their files' digests, and only goes into the dataset's fingerprint."""
        folder = files.root
        if not 0 < classes <= MOST_CLASSES:
            raise UserError(f"The labels of {folder} ask for {classes:,} classes. The limit is {MOST_CLASSES:,}.")
        self._files, self._names = files, names
        found = self._stored_shape = _load(files, names[0]).shape
        if found[:-2] != leading:
            raise UserError(f"{folder / names[0]} has shape {found}; this kind of cache has {leading} and two sides.")
        self.shape = SD_CHANNELS, found[-2], found[-1]
        self.vae, self.image_size = SD_VAES["ema"], found[-1] * SD_STRIDE
        self.class_names = default_class_names(classes)
        self.fingerprint = {
            "data_path": f"{len(names)} files, {digest_of(names)[:12]}",
            CONTENT: digest_array(np.stack([files.digests(names), labels])),
            "image_size": self.image_size,
            "vae": self.vae,
        }

    def __len__(self) -> int:
        return len(self._names)

    def _array(self, index: int) -> np.ndarray:
        """Loads one example as float32. The files have no checksum, so damage shows only as an impossible latent."""
        array = _load(self._files, self._names[index])
        fits = array.shape == self._stored_shape and array.dtype.kind == "f"
        if not (fits and np.isfinite(array).all() and array.any()):
            path = self._files.root / self._names[index]
            raise UserError(f"{path} is damaged: it is not a finite, non-zero array of shape {self._stored_shape}.")
        return array.astype(np.float32)

    def _checked(self, label: int, index: int) -> int:
        if not 0 <= label < len(self.class_names):
            raise UserError(f"{self._names[index]} has label {label}, outside --num-classes {len(self.class_names)}.")
        return label


class FastDiTCache(_ArrayFiles):
    """fast-DiT's cache, which holds one fixed, already scaled sample of each image's posterior."""

    def __init__(self, features: Path, num_classes: int | None) -> None:
        folder = features.parent
        self._labels = FolderMembers(folder / features.name.replace("features", "labels"))
        names, label_names = (
            sorted(name for name in os.listdir(part) if name.endswith(".npy") and not name.startswith("."))
            for part in (features, self._labels.root)
        )
        if not names or names != label_names:
            raise UserError(
                f"{folder} has {len(names)} feature and {len(label_names)} label files, which do not pair up."
            )
        if num_classes is None:
            scan = progress(names, desc="counting classes (--num-classes skips this)")
            num_classes = 1 + max(int(_load(self._labels, name).max()) for name in scan)
        super().__init__(FolderMembers(features), names, (1, SD_CHANNELS), num_classes, self._labels.digests(names))

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        latent = self._array(index)[0]
        label = int(_load(self._labels, self._names[index]).item())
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
        files = ArchiveMembers(folder, [folder]) if folder.is_file() else FolderMembers(folder)
        table = read_table(files.read("dataset.json"), folder / "dataset.json")
        if table.names:
            labelled = dict(zip(table.names, table.fields["label"], strict=True))
        else:
            labelled = {name: 0 for name in files.names if "/" in name and name.endswith(".npy")}
        names = sorted(labelled)
        self._labels = np.array([labelled[name] for name in names])
        names = [name.replace("\\", "/") for name in names]
        super().__init__(files, names, (2 * SD_CHANNELS,), num_classes or int(self._labels.max()) + 1, self._labels)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        moments = self._array(index) * SD_SCALE
        return moments, self._checked(int(self._labels[index]), index)

    def all_labels(self) -> np.ndarray | None:
        return self._labels if self._labels.min() >= 0 else None  # Reading reports a negative one.
