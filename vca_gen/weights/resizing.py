"""Carries a trained model to another image size, by stretching its positions over the new grid of tokens."""

import logging
import math
from dataclasses import replace

import torch

from vca_gen.diffusion.objective import has_flow
from vca_gen.models.config import ModelConfig
from vca_gen.models.embeddings import position_table
from vca_gen.runtime.errors import UserError
from vca_gen.weights.card import LoadedWeights

log = logging.getLogger(__name__)


def stretched_from(source: ModelConfig, grid: tuple[int, int]) -> tuple[int, int] | None:
    """`ModelConfig.stretched_from` for a model on `grid` that starts from `source`, which may be stretched itself."""
    first = source.stretched_from or source.grid
    return None if first == grid else first


def shift_factor(source: ModelConfig, input_size: tuple[int, ...]) -> float:
    """The factor on the time shift at a new size (Esser et al.'s SD3). More pixels need more noise to hide a shape."""
    return math.sqrt(math.prod(input_size) / math.prod(source.input_size))


def at_image_size(loaded: LoadedWeights, size: int) -> LoadedWeights:
    """The same weights as a model that draws `size` pixels, with no further training."""
    card, source = loaded.card, loaded.card.model
    if any(side * size % (card.image_size * source.patch_size) for side in source.input_size):
        raise UserError(
            f"--image-size {size} must be a multiple of {card.image_size // source.grid[0]} for this model."
        )
    height, width = (side * size // card.image_size for side in source.input_size)
    grid = height // source.patch_size, width // source.patch_size
    model = source.replace(input_size=(height, width), stretched_from=stretched_from(source, grid))
    tensors = dict(loaded.tensors)
    if "pos_embed" in tensors:
        table, usual = tensors["pos_embed"].float(), position_table(source.grid, source.width, source.stretched_from)
        if table.shape != usual.shape or not torch.allclose(table, usual, atol=0.01):
            raise UserError(f"{loaded.path} has a position table of its own, so it draws only {card.image_size} px.")
        tensors["pos_embed"] = position_table(grid, model.width, model.stretched_from)
    shift = card.flow.time_shift * (shift_factor(source, model.input_size) if has_flow(model.family) else 1)
    resized = replace(
        loaded,
        tensors=tensors,
        card=card.replace(model=model, image_size=size, flow=card.flow.replace(time_shift=shift)),
    )
    try:
        resized.check_fit()
    except UserError:
        raise UserError(
            f"{model.description} has weights for each position, so it draws only {card.image_size} px. "
            f"Fine-tune it with --init-from and --image-size {size}."
        ) from None
    log.warning(
        "This model was trained at %d px, and has never seen %d px. For good pictures, fine-tune it with --init-from.",
        card.image_size, size,
    )  # fmt: skip
    return resized
