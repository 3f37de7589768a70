"""Pictures with the structure of photographs, and a stand-in for a model that draws whichever of them it is told to."""

import functools
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from vca_gen.data.images import to_pil
from vca_gen.data.likeness.pictures import Pictures, Shapes, numbered_digests
from vca_gen.sampling.generator import ImageGenerator

CPU = torch.device("cpu")


def scenes(count, seed=0, side=16, width=None):
    """Smooth random pictures with some grain, no two of which are alike, as uint8 (count, 3, side, width)."""
    generator, sides = torch.Generator().manual_seed(seed), (side, width or side)
    smooth = F.interpolate(torch.rand(count, 3, 5, 5, generator=generator), sides, mode="bicubic")
    return (255 * smooth + 4 * torch.randn(smooth.shape, generator=generator)).clamp(0, 255).byte()


def grainy(images, levels, seed=0):
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))
    return (images + levels * noise).round().clamp(0, 255).byte()


def bursts(count, shots, seed=0, side=16):
    """Each scene's shots, one after the other. They differ by a pixel's shift and by their grain."""
    large = scenes(count, seed, side + 1)
    moved = [large[..., shot % 2 :, shot // 2 % 2 :][..., :side, :side] for shot in range(shots)]
    return grainy(torch.stack(moved, 1).flatten(0, 1), 4, seed)


@functools.cache
def _photograph():
    from sklearn.datasets import load_sample_image

    return torch.from_numpy(np.array(Image.fromarray(load_sample_image("china.jpg")).reduce(4))).permute(2, 0, 1)


def crops(count, seed, side=16):
    """Windows of one small photograph, many of which overlap."""
    photo, random = _photograph(), np.random.default_rng(seed)
    corners = zip(*(random.integers(each - side, size=count) for each in photo.shape[1:]), strict=True)
    return torch.stack([photo[:, top : top + side, left : left + side] for top, left in corners])


def discs(count, seed, side=16):
    """Soft discs that differ only in their place and size, so that most have a near neighbour by chance."""
    row, column, radius = torch.rand(3, count, 1, 1, generator=torch.Generator().manual_seed(seed))
    places = torch.linspace(0, 1, side)
    distance = torch.hypot(places[:, None] - 0.3 - 0.4 * row, places - 0.3 - 0.4 * column)
    return (255 * (30 * (0.15 + 0.15 * radius - distance)).sigmoid()).byte()[:, None].expand(-1, 3, -1, -1)


def in_memory(images, labels=None, name=""):
    """The images as a set of real pictures, and its shapes."""
    labels = torch.zeros(len(images), dtype=torch.long) if labels is None else labels

    def read(indices):
        return ((images[batch], batch) for batch in indices.split(64) if len(batch))

    digests = numbered_digests([name, len(images)], len(images))
    return Pictures(torch.arange(len(images)), labels, digests, read, str), Shapes((images.shape[2],))


def write_set(folder, classes):
    """`classes` gives each class folder's pictures."""
    for name, images in classes.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(images):
            to_pil(image).save(Path(folder, name, f"{number:04d}.png"))
    return Path(folder)


@contextmanager
def drawing(pool_of):
    """Every model draws from `pool_of(generator, label)`, a tensor of pictures."""

    def images(generator, numbers):
        pools = [pool_of(generator, int(generator.request.labels[number])) for number in numbers]
        seed = generator.request.seed % 1000
        return torch.stack([pool[(number + seed) % len(pool)] for pool, number in zip(pools, numbers, strict=True)])

    with mock.patch.object(ImageGenerator, "images", images):
        yield
