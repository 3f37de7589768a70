"""Keeps copies of training pictures out of the samples that are passed on to others."""

import math

import numpy as np
import torch
from torch import Tensor

from vca_gen.data.likeness.search import ALIKE_RATIO, nearest_pictures, thumbnails
from vca_gen.data.likeness.store import ThumbnailStore
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import unlogged
from vca_gen.runtime.storage.outputs import run_of
from vca_gen.weights.card import LoadedWeights
from vca_gen.weights.run_pictures import RunPictures


class CopyFilter:
    """Tells samples from the pictures that some weights' run was trained on. It raises if those cannot be had."""

    def __init__(self, weights: LoadedWeights, device: torch.device, most_pictures: float = math.inf) -> None:
        run, shapes = run_of(weights.path), weights.card.shapes()
        if run is None:
            raise UserError("These weights are not in their run's folder, which knows their training pictures.")
        with unlogged():
            pictures = RunPictures.open(run, {}, most_pictures)
        self.class_sizes = np.bincount(pictures.source.labels, minlength=len(weights.card.class_names)).tolist()
        """The pictures of each class, with those that were held out."""
        self._training, self._store, self._device = pictures.whole(shapes), ThumbnailStore(run, shapes), device

    def are_new(self, images: Tensor) -> list[bool]:
        """For uint8 (batch, channels, height, width) samples: whether each is unlike every training picture."""
        queries = thumbnails(images, self._store.shapes.common_square)
        matches = nearest_pictures(queries, self._store.chunks(self._training), self._device)
        return (matches.ratios[:, 0] >= ALIKE_RATIO).tolist()
