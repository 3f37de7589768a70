"""Carries a trained model to another image size, by stretching its positions over the new grid of tokens."""

import logging
import math
from dataclasses import replace

import torch

from vca_gen.diffusion.families import has_flow
from vca_gen.models.config import ModelConfig
from vca_gen.models.layers import position_table
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.image_size import ImageSize, sides_of, size_of
from vca_gen.weights.card import LoadedWeights

log = logging.getLogger(__name__)


def shift_factor(source: ModelConfig, input_size: tuple[int, ...]) -> float:
    """The factor on the time shift at a new size (Esser et al.'s SD3). More pixels need more noise to hide a shape."""
    return math.sqrt(math.prod(input_size) / math.prod(source.input_size))


def at_image_size(loaded: LoadedWeights, size: ImageSize) -> LoadedWeights:
    """The same weights as a model that draws that size, with no further training."""
    card, source = loaded.card, loaded.card.model
    token_side = sides_of(card.image_size)[0] // source.grid[0]
    if not token_side or any(side % token_side for side in sides_of(size)):
        raise UserError(f"--image-size {size} must be a multiple of {token_side} for this model.")
    model = source.at_input_size([side // token_side * source.patch_size for side in sides_of(size)])
    is_trained = model.input_size in source.buckets
    tensors = dict(loaded.tensors)
    if "pos_embed" in tensors:
        table = tensors["pos_embed"].float().cpu()
        usual = position_table(source.grid, source.width, source.stretched_from)
        if table.shape != usual.shape or not torch.allclose(table, usual, atol=0.01):
            raise UserError(f"{loaded.path} has a position table of its own, so it draws only {card.image_size} px.")
        tensors["pos_embed"] = position_table(model.grid, model.width, model.stretched_from)
    flow, sampling = card.flow, dict(card.sampling)
    if has_flow(model.family) and not is_trained:
        factor = shift_factor(source, model.input_size)
        flow = flow.replace(time_shift=flow.time_shift * factor)
        if "time_shift" in sampling:
            sampling["time_shift"] *= factor
    resized = replace(loaded.with_card(model=model, image_size=size, flow=flow, sampling=sampling), tensors=tensors)
    try:
        resized.check_fit()
    except UserError:
        raise UserError(
            f"{model.description} has weights for each position, so it draws only {card.image_size} px. "
            f"Fine-tune it with --init-from and --image-size {size}."
        ) from None
    if not is_trained:
        stride = token_side // source.patch_size
        seen = [size_of(height * stride, width * stride) for height, width in source.buckets] or [card.image_size]
        log.warning(
            "This model was trained at %s px, and has never seen %s px. For good pictures, fine-tune it with "
            "--init-from.", ", ".join(map(str, seen)), size,
        )  # fmt: skip
    return resized
