"""--memorisation: the share of samples that copy a training image, beside that share for real images."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.generation.grid import draw_grid
from vca_gen.metrics.memorisation import Matches, NearestImages, thumbnails
from vca_gen.runtime.errors import UserError

log = logging.getLogger(__name__)
MOST_HELD_OUT, _TRAINING_CHUNK, _PAIRS = 10_000, 2048, 16
# Samples are called out when their share of copies passes the real images' by the first figure and by two standard
# errors. A share above the second is enough alone, since the real images' may be uncertain, or raised by duplicates.
_NOTABLE_EXCESS, _CERTAIN_SHARE = 0.02, 0.2
_LUMA = (0.299, 0.587, 0.114)


@dataclass
class Memorisation:
    """The outcome of one search."""

    metrics: dict[str, float]
    facts: dict[str, Any]
    picture: Image.Image
    """The samples that come closest to being copies, each beside its training image."""


def check_training_set(training: ImageSet) -> None:
    if training.total < 3:
        raise UserError(f"--memorisation needs at least 3 training images, and {training.path} has {training.total}.")


def _chunks(images: ImageSet, grey: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields thumbnails with their indices, in chunks that are large enough for a quick matrix product."""
    pending: list[tuple[Tensor, Tensor]] = []

    def joined() -> tuple[Tensor, Tensor]:
        small, indices = map(torch.cat, zip(*pending, strict=True))
        pending.clear()
        return thumbnails((small * torch.tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)) if grey else small, indices

    for batch, indices in images.batches():
        pending.append((thumbnails(batch), indices))
        if sum(len(each) for _, each in pending) >= _TRAINING_CHUNK:
            yield joined()
    if pending:
        yield joined()


def _closest_pairs(samples: Tensor, matches: Matches, names: list[str], order: list[int]) -> Image.Image:
    images = [to_pil(each[index]) for index in order for each in (samples, matches.images)]
    pairs = zip(order, names, strict=True)
    return draw_grid(
        images,
        [text for index, name in pairs for text in (f"sample {index}, ratio {matches.ratios[index]:.2f}", name)],
        8,
    )


def find_copies(samples: Tensor, training: ImageSet, held_out: ImageSet, device: torch.device) -> Memorisation:
    """Searches the training set once, for the samples' thumbnails and for the held-out images.

    Where `held_out` is part of the training set itself, each of its images is left out of its own search.
    """
    grey = bool((samples == samples[:, :1]).all())  # A grey model may have learned from photographs in colour.
    real, is_training = (
        torch.cat([small for small, _ in _chunks(held_out, grey)]),
        held_out.describe() == training.describe(),
    )
    searches, indices = [NearestImages(samples, device), NearestImages(real, device, is_training)], []
    for small, chunk_indices in _chunks(training, grey):
        indices.append(chunk_indices)
        for search in searches:
            search.add(small)
    ours, theirs = (search.matches() for search in searches)
    share, usual = ours.share_of_copies, theirs.share_of_copies
    pooled = (share * len(samples) + usual * len(real)) / (len(samples) + len(real))
    error = math.sqrt(pooled * (1 - pooled) * (1 / len(samples) + 1 / len(real)))
    copies = share - usual > max(_NOTABLE_EXCESS, 2 * error) or share > _CERTAIN_SHARE
    if copies:
        log.warning(
            "This model copies its training images: %.1f%% of its samples do, against %.1f%% of real held-out images. "
            "A low distance says little about it.", 100 * share, 100 * usual,
        )  # fmt: skip
    if usual > _CERTAIN_SHARE:
        log.warning(
            "%.0f%% of the real held-out images have a copy in %s, so they are a poor yardstick.",
            100 * usual,
            training.path,
        )
    order, places = ours.ratios.argsort(stable=True)[:_PAIRS].tolist(), torch.cat(indices)[ours.places]
    names = [training.name_of(int(places[index])) for index in order]
    closest = [
        {"sample": index, "training_image": name, "ratio": ours.ratios[index].item()}
        for index, name in zip(order, names, strict=True)
    ]
    facts: dict[str, Any] = {
        "copies_training_images": copies,
        "training_set": training.describe() | {"count": training.count},
    }
    facts |= {"held_out": "training images, each left out" if is_training else str(held_out.path), "closest": closest}
    metrics = {"memorised": share, "memorised_held_out": usual}
    return Memorisation(metrics, facts, _closest_pairs(samples, ours, names, order))
