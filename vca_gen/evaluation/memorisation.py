"""--memorisation: the share of samples that copy a training image, beside that share for real images."""

import functools
import logging
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.memorisation import Matches, NearestImages, thumbnails
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.sampling.grid import draw_grid

log = logging.getLogger(__name__)
MOST_HELD_OUT = 10_000
_TRAINING_CHUNK = 2048
_PAIRS_SHOWN = 16
# Samples are called out when their share of copies passes the real images' by the first figure and by two standard
# errors. A share above the second is enough alone, since the real images' may be uncertain, or raised by duplicates.
_NOTABLE_EXCESS, _CERTAIN_SHARE = 0.02, 0.2
_LUMA = (0.299, 0.587, 0.114)


class _Thumbnails:
    """A set's thumbnails, decoded once into a temporary file, since ImageNet's take 4 GB."""

    def __init__(self, images: ImageSet) -> None:
        indices = []
        with tempfile.TemporaryFile() as file:
            for batch, own in images.batches():
                small = thumbnails(batch)
                file.write(small.numpy().tobytes())
                indices.append(own)
            file.flush()
            self._pixels = np.memmap(file, np.uint8, "r").reshape(-1, *small.shape[1:])
        self.indices = torch.cat(indices)

    def chunks(self, grey: bool) -> Iterator[Tensor]:
        """Yields them in chunks that are large enough for a quick matrix product, with one channel if `grey`."""
        for start in progress(range(0, len(self._pixels), _TRAINING_CHUNK), desc="looking for copies"):
            small = torch.from_numpy(self._pixels[start : start + _TRAINING_CHUNK].copy())
            if grey:
                small = (small * torch.tensor(_LUMA)[:, None, None]).sum(1, keepdim=True).round().byte()
            yield small


def _closest_pairs(samples: Tensor, matches: Matches, names: list[str], order: list[int]) -> Image.Image:
    images, captions = [], []
    for index, name in zip(order, names, strict=True):
        images += [to_pil(samples[index]), to_pil(matches.images[index])]
        captions += [f"sample {index}, ratio {matches.ratios[index]:.2f}", name]
    return draw_grid(images, captions, 8)


def _is_called_out(ours: Matches, real: Matches) -> bool:
    share, usual = ours.share_of_copies, real.share_of_copies
    count, real_count = len(ours.ratios), len(real.ratios)
    pooled = (share * count + usual * real_count) / (count + real_count)
    error = math.sqrt(pooled * (1 - pooled) * (1 / count + 1 / real_count))
    return share - usual > max(_NOTABLE_EXCESS, 2 * error) or share > _CERTAIN_SHARE


class CopyFinder:
    """Searches a training set for copies of samples. The held-out images are searched for only once.

    Where `held_out` is part of the training set itself, each of its images is left out of its own search.
    """

    def __init__(self, training: ImageSet, held_out: ImageSet, device: torch.device) -> None:
        if training.total < 3:
            raise UserError(
                f"--memorisation needs at least 3 training images, and {training.path} has {training.total}."
            )
        self._training, self._held_out, self._device = training, held_out, device
        self._leaves_out = held_out.describe() == training.describe()
        self._real_by_greyness: dict[bool, Matches] = {}

    @functools.cached_property
    def _training_thumbnails(self) -> _Thumbnails:
        return _Thumbnails(self._training)

    def _search(self, queries: Tensor, leaves_itself_out: bool = False) -> Matches:
        search = NearestImages(queries, self._device, leaves_itself_out)
        for small in self._training_thumbnails.chunks(grey=queries.shape[1] == 1):
            search.add(small)
        return search.matches()

    def _held_out_matches(self, grey: bool) -> Matches:
        if grey not in self._real_by_greyness:
            is_all_of_it = self._leaves_out and self._held_out.count == self._training.count
            real = self._training_thumbnails if is_all_of_it else _Thumbnails(self._held_out)
            self._real_by_greyness[grey] = self._search(torch.cat(list(real.chunks(grey))), self._leaves_out)
        return self._real_by_greyness[grey]

    def find(self, samples: Tensor) -> tuple[dict[str, float], dict[str, Any], Image.Image]:
        """The metrics, the facts for a result, and a picture of the closest pairs.

        `samples` holds their thumbnails, as uint8 (images, 3, height, width).
        """
        training = self._training
        grey = bool((samples == samples[:, :1]).all())  # A grey model may have learned from photographs in colour.
        samples = samples[:, :1] if grey else samples
        ours, real = self._search(samples), self._held_out_matches(grey)
        share, usual = ours.share_of_copies, real.share_of_copies
        if copies := _is_called_out(ours, real):
            log.warning(
                "This model copies its training images: %.1f%% of its samples do, against %.1f%% of real held-out "
                "images. A low distance says little about it.", 100 * share, 100 * usual,
            )  # fmt: skip
        if usual > _CERTAIN_SHARE:
            log.warning(
                "%.0f%% of the real held-out images have a copy in %s, so they are a poor yardstick.",
                100 * usual, training.path,
            )  # fmt: skip
        order = ours.ratios.argsort(stable=True)[:_PAIRS_SHOWN].tolist()
        nearest = self._training_thumbnails.indices[ours.places[order]]
        names = [training.name_of(index) for index in nearest.tolist()]
        facts: dict[str, Any] = {
            "copies_training_images": copies,
            "training_set": training.describe() | {"count": training.count},
            "held_out": "training images, each left out" if self._leaves_out else str(self._held_out.path),
            "closest": [
                {"sample": index, "training_image": name, "ratio": ours.ratios[index].item()}
                for index, name in zip(order, names, strict=True)
            ],
        }
        metrics = {"memorised": share, "memorised_held_out": usual}
        return metrics, facts, _closest_pairs(samples, ours, names, order)
