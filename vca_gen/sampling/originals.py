"""The pictures and masks that a user gives to be edited, read and cropped to a model's size."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vca_gen.data.images import open_image, to_array, upright_rgb
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import user_path
from vca_gen.runtime.image_size import ImageSize, sides_of

log = logging.getLogger(__name__)
Picture = Image.Image | str | os.PathLike[str]
Pictures = Picture | Sequence[Picture]
USUAL_STRENGTH = 0.6


def opened_picture(picture: Picture) -> Image.Image:
    return upright_rgb(picture) if isinstance(picture, Image.Image) else open_image(user_path(picture))


def _is_opaque(picture: Picture) -> bool:
    if isinstance(picture, Image.Image):
        return not picture.has_transparency_data or np.asarray(picture.convert("RGBA"))[..., 3].min() == 255
    with Image.open(user_path(picture)) as image:
        return _is_opaque(image)


def one_or_each(pictures: Pictures, count: int, what: str) -> list[Picture]:
    listed: list[Any] = list(pictures) if isinstance(pictures, list | tuple) else [pictures]
    for picture in listed:
        if not isinstance(picture, Image.Image | str | os.PathLike):
            raise UserError(f"The {what} must be a PIL image or a file's path, not a {type(picture).__name__}.")
    if len(listed) not in (1, count):
        raise UserError(f"Give one {what}, or one for each of the {count} labels, not {len(listed)}.")
    return listed


def _redrawn_pixels(mask: Picture, sizes: set[tuple[int, int]], size: ImageSize) -> np.ndarray:
    """True where the mask's centre crop is nearer white than black, as (1, height, width)."""
    name = "The mask" if isinstance(mask, Image.Image) else f"The mask {mask}"
    image = opened_picture(mask)
    if not _is_opaque(mask):
        raise UserError(f"{name} has transparent pixels, which could mean either. Save it in black and white.")
    if others := sizes - {image.size}:
        width, height = min(others)
        raise UserError(f"{name} is {image.width} x {image.height}, and its picture is {width} x {height}.")
    redrawn = to_array(image, size, 1) > 127
    if not redrawn.any():
        raise UserError(f"{name} has no white in its centre crop. White marks what is to be redrawn.")
    return redrawn


@dataclass(frozen=True)
class Originals:
    """The pictures that numbered images start from. A tensor with one row serves every image."""

    pixels: Tensor
    """uint8 (images, channels, height, width)."""
    redrawn: Tensor | None
    """True where new content goes, as (images, 1, height, width)."""
    strength: float

    @classmethod
    def read(
        cls,
        pictures: Pictures,
        masks: Pictures | None,
        strength: float | None,
        count: int,
        size: ImageSize,
        channels: int,
    ) -> Self:
        """Reads the originals of `count` images, and crops them to `size` as training does."""
        if strength is None:
            strength = USUAL_STRENGTH if masks is None else 1.0
        if not 0 <= strength <= 1:
            raise UserError(f"The strength runs from 0 to 1, and cannot be {strength}.")
        images = [opened_picture(picture) for picture in one_or_each(pictures, count, "picture")]
        sizes = [image.size for image in images]
        if set(sizes) != {sides_of(size)[::-1]}:
            log.info("The model draws %s px, so the picture is scaled and cropped to that.", size)
        pixels = torch.from_numpy(np.stack([to_array(image, size, channels) for image in images]))
        if masks is None:
            if strength == 1:
                log.warning("At a strength of 1 and with no mask, the picture has no effect.")
            return cls(pixels, None, strength)
        listed = one_or_each(masks, count, "mask")
        redrawn = [
            _redrawn_pixels(mask, {sizes[index]} if len(listed) == len(sizes) else set(sizes), size)
            for index, mask in enumerate(listed)
        ]
        return cls(pixels, torch.from_numpy(np.stack(redrawn)), strength)

    @staticmethod
    def _rows(tensor: Tensor, indices: Sequence[int], device: torch.device) -> Tensor:
        return (tensor if len(tensor) == 1 else tensor[list(indices)]).to(device)

    def latents(self, indices: Sequence[int], autoencoder: Autoencoder, device: torch.device) -> Tensor:
        """The means of those images' posteriors, as (images, channels, height, width)."""
        with torch.no_grad():
            means = autoencoder.means(self._rows(self.pixels, indices, device))
        return means.expand(len(indices), -1, -1, -1)

    def redrawn_latents(self, indices: Sequence[int], stride: int, device: torch.device) -> Tensor | None:
        """True for each latent that covers any pixel to be redrawn."""
        if self.redrawn is None:
            return None
        return F.max_pool2d(self._rows(self.redrawn, indices, device).float(), stride) > 0

    def pasted_over(self, images: Tensor, indices: Sequence[int]) -> Tensor:
        """The uint8 images with the user's own pixels outside the mask, since a VAE does not return them exactly."""
        if self.redrawn is None:
            return images
        redrawn, pixels = (self._rows(each, indices, images.device) for each in (self.redrawn, self.pixels))
        return torch.where(redrawn, images, pixels)
