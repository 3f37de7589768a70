"""Chooses the samples that an export's README shows, and checks them for copies."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import ClassIndex, caption
from vca_gen.diffusion.families import has_flow
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.models.estimates import estimated_seconds
from vca_gen.runtime.errors import UserError, side_job
from vca_gen.runtime.progress import unlogged
from vca_gen.sampling.copy_filter import CopyFilter
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.request import resolve_sampling
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.exporters.readme_scores import may_copy

log = logging.getLogger(__name__)
_MOST_SECONDS, _MOST_PICTURES = 180, 100_000


def _labels_for_readme(weights: LoadedWeights, device: torch.device) -> list[ClassIndex]:
    """Eight labels, or four for a slow model, spread over its classes.

    There are none where samples would show training pictures, need a condition, or take many minutes.
    """
    card = weights.card
    seconds_each = 25 * estimated_seconds(card.model, 2, False, device).plain
    needs_conditions = card.model.conditions and not card.trained_without_conditions
    if may_copy(weights) or needs_conditions or 4 * seconds_each > _MOST_SECONDS:
        return []
    return card.spread_classes(8 if 8 * seconds_each < _MOST_SECONDS / 4 else 4)


def default_protocol(card: ModelCard) -> dict[str, Any]:
    """How an export with that card draws by default, as an evaluation would record it."""
    scale = card.default_guidance()
    with unlogged():
        sampling = resolve_sampling(SamplerConfig.parse({}), card, [scale]).model_dump(mode="json")
    flow = card.sampling_flow.model_dump() if has_flow(card.model.family) else None
    return sampling | {"cfg_scale": scale, "image_size": card.image_size, "flow": flow, "guide": None}


def grid_for_readme(
    weights: LoadedWeights, draw: Callable[[Sequence[int]], Tensor], device: torch.device, is_known_to_be_new: bool
) -> Image.Image | None:
    """A grid of samples that are unlike every training picture, or None.

    `draw` gives uint8 (batch, channels, height, width) samples of some labels. Where the training pictures cannot be
    had, they are shown only if `is_known_to_be_new` says that others were searched for copies, and none was found.
    """
    labels, copies = _labels_for_readme(weights, device), None
    if not labels:
        return None
    try:
        copies = CopyFilter(weights, device, _MOST_PICTURES)
    except UserError as error:
        if not is_known_to_be_new:
            log.info("The README shows no samples, since they cannot be checked for copies. %s", error)
            return None
    with side_job("grid of samples for the README"), unlogged():
        images = draw(labels)
        are_new = copies.are_new(images) if copies else [True] * len(labels)
        shown = [index for index, is_new in enumerate(are_new) if is_new]
        if 2 * len(shown) > len(labels):
            captions = [caption(weights.card.class_names[labels[index]]) for index in shown]
            return draw_grid([to_pil(images[index]) for index in shown], captions, 4)
    return None
