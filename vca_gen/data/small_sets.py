"""Two small real data sets, written as class folders: scikit-learn's digits and Fashion-MNIST."""

import gzip
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from vca_gen.data.images import BrokenImage, open_image
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress

FASHION_SOURCE = Path("/usr/share/datasets/fashion-mnist")
# Zalando's names, but for the slash in T-shirt/top, which no folder name can hold.
FASHION_CLASSES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def _holds(path: Path, image: np.ndarray) -> bool:
    with suppress(BrokenImage):
        return np.array_equal(np.asarray(open_image(path))[..., 0], image)
    return False


def write_class_folders(folder: Path, images: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> None:
    """Writes the images as PNGs in class folders. It completes a partial folder, and refuses one with other files."""
    missing = {folder / names[label] / f"{index:05d}.png": images[index] for index, label in enumerate(labels)}
    for path in progress(list(folder.rglob("[!.]*")), desc=f"checking {folder}", unit=" files"):
        if path.is_file() and path.stat().st_size:
            if path not in missing or not _holds(path, missing[path]):
                raise UserError(f"{folder} holds other files, such as {path}. Choose an empty folder for --out.")
            del missing[path]
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for path, image in progress(missing.items(), desc=f"writing {folder}", unit=" images", delay=1):
        Image.fromarray(image).save(path)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 handwritten digits as uint8 (8, 8), and their labels."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return (bunch.images * 255 / 16).round().astype(np.uint8), bunch.target


def write_digits(folder: Path) -> None:
    write_class_folders(folder, *digits(), list("0123456789"))


def fashion_mnist(split: str, source: Path = FASHION_SOURCE) -> tuple[np.ndarray, np.ndarray]:
    """The images of the split train or test as uint8 (28, 28), and their labels."""

    def read(kind: str, header_bytes: int) -> np.ndarray:
        path = source / f"{'t10k' if split == 'test' else split}-{kind}-ubyte.gz"
        if not path.is_file():
            raise UserError(
                f"{path} is missing. Install the Debian package dataset-fashion-mnist, or pass --source with "
                "a folder of the four .gz files from github.com/zalandoresearch/fashion-mnist."
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def write_fashion_mnist(folder: Path, source: Path = FASHION_SOURCE) -> None:
    for split in ("train", "test"):
        write_class_folders(folder / split, *fashion_mnist(split, source), FASHION_CLASSES)
