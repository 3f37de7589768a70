"""The two sets that a figure of samples is read by: real pictures, and noise with the same spectrum."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.data.likeness.groups import groups_of
from vca_gen.data.likeness.pictures import Pictures, Shapes
from vca_gen.data.likeness.search import thumbnails
from vca_gen.data.likeness.store import PictureStore, fill
from vca_gen.evaluation.metrics.features import Extractor
from vca_gen.evaluation.metrics.fidelity import KernelDistance
from vca_gen.runtime.seeds import generator_for

MOST_REFERENCE, MOST_REAL, USUAL_NOISE = 2048, 1000, 256
# Without held-out pictures, every tenth picture of the reference is set aside in their place.
_ONE_IN = 10
_SIDE_FOR_REPEATS, _LARGEST_BURST = 16, 0.25


def fine_detail(images: Tensor) -> Tensor:
    """For each of the uint8 (batch, channels, height, width): the logarithm of how far its pixels lie from the mean of
    their neighbours, in grey levels. Blur lowers it and noise raises it, also where a network sees neither."""
    images = images.float()
    around = F.avg_pool2d(F.pad(images, [1] * 4, "replicate"), 3, stride=1)
    return (images - around).square().mean((1, 2, 3)).sqrt().log1p()


def spectrum_noise(images: Tensor, seeds: Sequence[int]) -> Tensor:
    """Noise with the mean colour and the spectrum of each of the uint8 (batch, channels, height, width). Its phases are
    random, and the same in all channels."""
    sides = images.shape[2:]
    white = torch.stack([torch.randn(1, *sides, generator=generator_for("noise", seed)) for seed in seeds])
    phases = torch.fft.rfft2(white).sgn()
    phases[..., 0, 0] = 1
    return torch.fft.irfft2(torch.fft.rfft2(images.cpu().float()) * phases, sides).round().clamp(0, 255).byte()


def measure_real(images: Tensor, extractor: Extractor, shapes: Shapes) -> dict[str, Tensor]:
    """All that any score needs of real uint8 (batch, channels, height, width) pictures."""
    small = thumbnails(images, shapes.common_square, _SIDE_FOR_REPEATS)
    return extractor(images) | {"detail": fine_detail(images), "small": small}


def feature_store(run: Path | None, extractor: Extractor, shapes: Shapes) -> PictureStore:
    way = [extractor.fingerprint[key] for key in ("name", "weights")]
    return PictureStore(run, "features", way, shapes, lambda images, _: measure_real(images, extractor, shapes))


class Measured(NamedTuple):
    """What is kept of a set of real pictures. Each tensor has a row for each picture."""

    features: Tensor
    detail: Tensor
    labels: Tensor
    small: Tensor
    """Thumbnails, by which versions and bursts are known."""

    @classmethod
    def of(cls, pictures: Pictures, store: PictureStore) -> "Measured":
        rows = store.rows(pictures)
        return cls(rows["main"], rows["detail"], pictures.labels[rows["indices"]], rows["small"])


class Yardsticks:
    """The features of a `reference`, of `real` pictures that it lacks, and of `noise`, with their distances.

    Args:
        reference: The pictures that distances are taken to. A part of them serves where they are many.
        held_out: Other real pictures. Without two of them, a tenth of the reference is set aside, if that makes two.
        features: The store of the extractor's features, which other work may share.
        along_with: Other stores to fill while the pictures are read.
    """

    def __init__(
        self,
        reference: Pictures,
        held_out: Pictures | None,
        extractor: Extractor,
        shapes: Shapes,
        features: PictureStore,
        along_with: Sequence[tuple[PictureStore, Pictures]] = (),
    ) -> None:
        reference = reference.in_turns()
        self.is_held_out = held_out is not None and len(held_out) >= 2
        if held_out is not None and self.is_held_out:
            real = held_out.in_turns().only(torch.arange(min(len(held_out), MOST_REAL)))
        else:
            reference, real = _set_aside(reference)
        reference = reference.only(torch.arange(min(len(reference), MOST_REFERENCE)))
        larger = max(reference, real, key=len)
        scrambled = larger.only(torch.arange(min(len(larger), max(USUAL_NOISE, len(real)))))

        def measure_noise(images: Tensor, digests: np.ndarray) -> dict[str, Tensor]:
            return measure_real(spectrum_noise(images, digests.tolist()), extractor, shapes)

        noise = PictureStore(features.run, "noise", features.way, shapes, measure_noise)
        fill([*along_with, (features, reference), (noise, scrambled)])
        self.extractor = extractor
        self.reference, self.noise = Measured.of(reference, features), Measured.of(scrambled, noise)
        self.real = Measured.of(real, features) if len(real) >= 2 else None

        self.distance = KernelDistance(self.reference.features, _bursts(self.reference, extractor.device))
        self.noise_distance, self.real_distance = self.distance(self.noise.features), None
        if self.real and len((groups := _bursts(self.real, extractor.device, self.reference)).unique()) > 1:
            self.real_distance = self.distance(self.real.features, groups)


def _bursts(pictures: Measured, device: torch.device, others: Measured | None = None) -> Tensor:
    """A group's number for each picture. A few pictures need `others` of their kind to show what is unusually near.

    A group that holds much of the set is no burst, but a chain of pictures that are each like the next.
    """
    small, count = torch.cat([pictures.small, *([others.small] if others else [])]), len(pictures.small)
    groups = torch.from_numpy(groups_of(small, range(count), device))
    is_chained = groups.bincount()[groups] > _LARGEST_BURST * len(small)
    return groups.where(~is_chained, len(small) + torch.arange(len(small)))[:count]


def _set_aside(pictures: Pictures) -> tuple[Pictures, Pictures]:
    """The pictures without a tenth of each class, and that tenth. They come and go `in_turns`."""
    labels = pictures.own_labels
    place_in_class = torch.empty_like(labels)
    counts = labels.unique(return_counts=True)[1]
    place_in_class[labels.argsort(stable=True)] = torch.cat([torch.arange(count) for count in counts.tolist()])
    is_aside = place_in_class % _ONE_IN == _ONE_IN // 2
    is_aside &= is_aside.cumsum(0) <= MOST_REFERENCE // _ONE_IN
    if is_aside.sum() < 2:
        is_aside[:] = False
    return pictures.only(~is_aside), pictures.only(is_aside)
