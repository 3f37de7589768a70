"""The sets that the scorer and the plan are measured on: parts of CIFAR-100 and of Fashion-MNIST."""

import argparse
import functools
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from vca_gen.data import small_sets
from vca_gen.data.likeness.pictures import Pictures, Shapes

TEN_CLASSES = "apple bicycle castle cloud dolphin lion man maple_tree pickup_truck sunflower"
# castle is that one class of CIFAR-100, and latents are the ten classes, enlarged to 64 px and encoded.
KINDS = ["cifar", "fashion", "castle", "latents"]


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="Where the sets, the runs and their samples are kept.")
    parser.add_argument("cifar", type=Path, help="CIFAR-100 as train/CLASS/*.png and test/CLASS/*.png.")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["cifar", "fashion"])
    parser.add_argument("--counts", type=int, nargs="+", default=[120, 1000, 20_000], help="The sets' sizes.")
    return parser


def _cifar(folder, count, only=None):
    """Ten classes, or as many more as `count` pictures need. The classes take turns, so any first part is even."""
    classes = sorted(path.name for path in (folder / "train").iterdir())
    if count <= 5000 and set(TEN_CLASSES.split()) <= set(classes):
        classes = TEN_CLASSES.split()
    classes = [only] if only else classes[: max(10, count // 500)]
    files = [sorted(folder.glob(f"train/{name}/*")) + sorted(folder.glob(f"test/{name}/*")) for name in classes]
    images = np.stack(
        [np.asarray(Image.open(path).convert("RGB")) for turn in zip(*files, strict=True) for path in turn]
    )
    order = np.random.default_rng(0).permutation(len(files[0]))  # CIFAR's file names are sorted by finer kinds.
    images = images.reshape(-1, len(classes), *images.shape[1:])[order].reshape(images.shape)
    return images, np.arange(len(images)) % len(classes), classes


@functools.cache
def real_pictures(cifar, kind, count):
    """uint8 (pictures, channels, height, width), their labels and the classes' names. The first `count` are the set,
    and the rest are further real pictures of its classes."""
    if kind != "fashion":
        images, labels, classes = _cifar(cifar, count, only=kind if kind == "castle" else None)
    else:
        (images, labels), classes = small_sets.fashion_mnist("train"), small_sets.FASHION_CLASSES
    images = torch.from_numpy(np.array(images).reshape(*images.shape[:3], -1)).permute(0, 3, 1, 2).contiguous()
    return images, torch.from_numpy(labels.astype(np.int64)), classes


def written_set(flags, kind, count):
    """The folder of a set's class folders."""
    folder = flags.folder / f"{kind}-{count}" / "pictures"
    if not folder.exists():
        images, labels, classes = real_pictures(flags.cifar, kind, count)
        small_sets.write_class_folders(
            folder, images[:count].permute(0, 2, 3, 1).squeeze(3).numpy(), labels[:count], classes
        )
    return folder


def as_pictures(images, labels):
    """A set in memory as the scorer takes it, and its shapes."""

    def read(indices):
        return ((images[batch], batch) for batch in indices.split(64) if len(batch))

    pictures = Pictures(torch.arange(len(images)), labels, np.arange(len(images)), read, str)
    return pictures, Shapes((images.shape[2],), is_grey=images.shape[1] == 1)
