"""The benchmark's sets of pictures, and the judge whose features its distances are taken on.

The judge is a small classifier that has nothing to do with the features by which a run scores itself.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_model, save_model
from torch import nn

from vca_gen import Gaussian, frechet_distance
from vca_gen.data.small_sets import FASHION_CLASSES, fashion_mnist, write_class_folders

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
SETS = {"fashion-200": 200, "fashion-2000": 2000, "fashion-60000": 60_000, "photographs": 3000}


def windows_of_photographs(count, seed):
    """Random windows of six of scikit-image's colour photographs, at 32 px. Each photograph is a class."""
    import skimage.data

    random, photos = (
        np.random.default_rng(seed),
        [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPHS],
    )
    labels, windows = np.arange(count) % len(photos), []
    for photo in (photos[label] for label in labels):
        side = int(min(photo.size) * random.uniform(0.25, 0.7))
        left, top = random.integers(photo.width - side), random.integers(photo.height - side)
        windows.append(photo.resize((32, 32), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
    return np.stack(windows), labels


def pictures(flags, name, split):
    """uint8 images, their labels and the classes' names. `test` is 10,000 pictures that no model trains on."""
    if name == "photographs":
        return *windows_of_photographs(min(10_000, flags.pictures), seed=split == "test"), PHOTOGRAPHS
    return *(each[: flags.pictures] for each in fashion_mnist(split)), FASHION_CLASSES


def write_set(flags, name):
    folder = flags.folder / name / "pictures"
    if not folder.exists():
        images, labels, classes = pictures(flags, name, "train")
        write_class_folders(folder, images[: SETS[name]], labels[: SETS[name]], classes)
    return folder


def as_tensor(images):
    images = torch.from_numpy(np.array(images))
    return (images[..., None] if images.ndim == 3 else images).permute(0, 3, 1, 2)


class Judge(nn.Module):
    def __init__(self, flags, name):
        super().__init__()
        images, labels, classes = pictures(flags, name, "train")
        images, kind = as_tensor(images), name.partition("-")[0]
        torch.manual_seed(0)
        self.features = nn.Sequential(
            nn.Conv2d(images.shape[1], 16, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(1024, 64),
        )
        self.head = nn.Sequential(nn.GELU(), nn.Linear(64, len(classes)))
        path = flags.folder / f"judge-{kind}.safetensors"
        if not path.exists():
            self._fit(images, torch.as_tensor(labels.copy()).long(), flags.judge_steps)
            save_model(self, path)
        load_model(self.requires_grad_(False), path)
        self.take_reference(as_tensor(pictures(flags, name, "test")[0]))

    def take_reference(self, images):
        self.reference = Gaussian.fit(self._of(images))

    def _fit(self, images, labels, steps):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps)
        for chosen in torch.randint(len(images), (steps, 64)):
            optimizer.zero_grad()
            F.cross_entropy(self.head(self._of(images[chosen])), labels[chosen]).backward()
            optimizer.step()
            schedule.step()

    def _of(self, images):
        return torch.cat([self.features(part / 127.5 - 1) for part in images.split(500)])

    def distance(self, images):
        """The Fréchet distance of uint8 (images, channels, height, width) to the test pictures."""
        return frechet_distance(Gaussian.fit(self._of(images)), self.reference)
