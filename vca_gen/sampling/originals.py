"""The pictures and masks that a user gives to be edited, read and cropped to a model's size."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vca_gen.data.images import (
    FULL_RANGE,
    Decoding,
    Header,
    open_image,
    orientation_of_partner,
    to_array,
    turned,
    upright_rgb,
)
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.image_size import ImageSize, sides_of
from vca_gen.runtime.storage.files import user_path
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)
Picture = Image.Image | str | os.PathLike[str]
Pictures = Picture | Sequence[Picture]
USUAL_STRENGTH = 0.6
# A JPEG's ringing leaves a mask's black and white up to this many levels off.
_MASK_NOISE = 24


def opened_picture(picture: Picture, white_level: int = FULL_RANGE) -> Image.Image:
    if isinstance(picture, Image.Image):
        return upright_rgb(picture, Decoding(white_level=white_level))
    return open_image(user_path(picture), Decoding(white_level=white_level))


def _as_stored(picture: Picture) -> AbstractContextManager[Image.Image]:
    return nullcontext(picture) if isinstance(picture, Image.Image) else Image.open(user_path(picture))


def _erased_part(picture: Picture) -> Image.Image | None:
    """A mask of the picture's transparent pixels. None if it has none, or if they are only the background of a cut-out,
    which reaches all four corners. A border around a rectangle is there to be filled."""
    with _as_stored(picture) as stored:
        if not stored.has_transparency_data:
            return None
        erased = 255 - np.asarray(stored.convert("RGBA"))[..., 3]
        orientation = Header.of(stored).orientation
    is_kept = erased <= 127
    is_a_rectangle = is_kept.any() and is_kept.sum() == is_kept.any(0).sum() * is_kept.any(1).sum()
    if is_kept.all() or not (is_a_rectangle or is_kept[[0, 0, -1, -1], [0, -1, 0, -1]].any()):
        return None
    if orientation != 1:
        raise UserError("The picture has an erased part and an EXIF rotation. Save it upright, with no rotation.")
    return Image.fromarray(erased)


def _upright_mask(mask: Picture, picture: Picture, name: str) -> Image.Image:
    """The mask in grey, turned so that it lies on the upright picture."""
    image = opened_picture(mask)
    with _as_stored(mask) as stored, _as_stored(picture) as photo:
        photo_header = Header.of(photo)
        orientation = orientation_of_partner(photo_header, Header.of(stored))
        if stored.has_transparency_data and np.asarray(stored.convert("RGBA"))[..., 3].min() < 255:
            raise UserError(f"{name} has transparent pixels, which could mean either. Save it in black and white.")
    if orientation is None:
        raise UserError(
            f"{name} has no EXIF rotation and its picture has one, so it could match the picture as it is stored or "
            "as it is shown. Save both upright, with no rotation, and pass those as --image and --mask."
        )
    image, (height, width) = turned(image, orientation), photo_header.sides()
    if image.size != (width, height):
        raise UserError(f"{name} is {image.width} x {image.height}, and its picture is {width} x {height}.")
    return image.convert("L")


def _redrawn_shares(mask: Picture, picture: Picture, size: ImageSize) -> Tensor:
    """The mask's centre crop, from 0 to 1, as (1, height, width). A pixel takes the whitest that it covers, so that no
    thin stroke is averaged away."""
    name = "The mask" if isinstance(mask, Image.Image) else f"The mask {mask}"
    image, (rows, columns) = _upright_mask(mask, picture, name), sides_of(size)
    factor = min(image.height / rows, image.width / columns)
    height, width = max(1, round(rows * factor)), max(1, round(columns * factor))
    top, left = (image.height - height) // 2, (image.width - width) // 2
    levels = torch.from_numpy(np.array(image))[None, top : top + height, left : left + width].float()
    levels = F.adaptive_max_pool2d(levels, (rows, columns))
    if levels.max() <= 127:
        raise UserError(f"{name} has no white in its centre crop. White marks what is to be redrawn.")
    return levels.masked_fill(levels <= _MASK_NOISE, 0).masked_fill(levels >= 255 - _MASK_NOISE, 255) / 255


def one_or_each(pictures: Pictures, count: int, what: str) -> list[Picture]:
    listed: list[Any] = list(pictures) if isinstance(pictures, list | tuple) else [pictures]
    for picture in listed:
        if not isinstance(picture, Image.Image | str | os.PathLike):
            raise UserError(f"The {what} must be a PIL image or a file's path, not a {type(picture).__name__}.")
    if len(listed) not in (1, count):
        raise UserError(f"Give one {what}, or one for each of the {count} labels, not {len(listed)}.")
    return listed


def rows_of(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    """The rows for those images. A tensor with one row serves every image."""
    return tensor if len(tensor) == 1 else tensor[list(indices)]


@dataclass(frozen=True)
class Originals:
    """The pictures that numbered images start from: one for all of them, or one for each."""

    pixels: Tensor
    """uint8 (images, channels, height, width)."""
    redrawn: Tensor | None
    """The share of each pixel that new content takes, as (images, 1, height, width)."""
    strength: float

    def latents(self, indices: Sequence[int], autoencoder: Autoencoder, device: torch.device) -> Tensor:
        """The means of those images' posteriors, as (images, channels, height, width)."""
        with torch.no_grad():
            means = autoencoder.means(rows_of(self.pixels, indices).to(device))
        return means.expand(len(indices), -1, -1, -1)

    def redrawn_latents(self, indices: Sequence[int], stride: int, device: torch.device) -> Tensor | None:
        """True for each latent that covers any pixel to be redrawn."""
        if self.redrawn is None:
            return None
        return F.max_pool2d(rows_of(self.redrawn, indices).to(device), stride) > 0

    def pasted_over(self, images: Tensor, indices: Sequence[int]) -> Tensor:
        """The uint8 images with the user's own pixels outside the mask, since a VAE does not return them exactly."""
        if self.redrawn is None:
            return images
        redrawn, pixels = (rows_of(each, indices).to(images.device) for each in (self.redrawn, self.pixels))
        return torch.lerp(pixels.float(), images.float(), redrawn).round().byte()


def read_originals(
    card: ModelCard,
    autoencoder: Autoencoder,
    pictures: Pictures | None,
    masks: Pictures | None,
    strength: float | None,
    count: int,
) -> Originals | None:
    """Reads any originals of `count` images, and converts and crops them as the model's training did."""
    if pictures is None:
        if strength is not None or masks is not None:
            raise UserError("A strength or a mask needs a picture to edit. Pass --image.")
        return None
    size, white_level = card.image_size, card.hyperparameters.get("white_level", FULL_RANGE)
    given = one_or_each(pictures, count, "picture")
    images = [opened_picture(picture, white_level) for picture in given]
    if masks is None and strength != 0 and any(erased := [_erased_part(picture) for picture in given]):
        if not all(erased):
            raise UserError("Only some of the pictures have an erased part. Edit them apart, or give masks.")
        if strength not in (None, 1):
            raise UserError(
                "The picture has a transparent part, which could be erased or be its background. To redraw just that "
                "part, leave out --strength. To edit the whole picture, save it without transparency."
            )
        log.info("The picture's transparent part is redrawn, and the rest is kept.")
        masks = list(filter(None, erased))
    if strength is None:
        strength = USUAL_STRENGTH if masks is None else 1.0
    if not 0 <= strength <= 1:
        raise UserError(f"The strength runs from 0 to 1, and cannot be {strength}.")
    if any(image.size[::-1] != sides_of(size) for image in images):
        log.info("The model draws %s px, so the picture is scaled and cropped to that.", size)
    pixels = torch.from_numpy(np.stack([to_array(image, size, autoencoder.image_channels) for image in images]))
    if masks is None:
        if strength == 1:
            log.warning("At a strength of 1 and with no mask, the picture has no effect.")
        return Originals(pixels, None, strength)
    listed = one_or_each(masks, count, "mask")
    if len(listed) < len(given):
        listed *= count
    if len(given) < len(listed):
        given *= count
    redrawn = [_redrawn_shares(mask, picture, size) for mask, picture in zip(listed, given, strict=True)]
    return Originals(pixels, torch.stack(redrawn), strength)
