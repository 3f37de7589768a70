"""The base of a recipe: an objective around another, which changes one thing and passes on the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.runtime.precision import Precision


class Wrapper(Objective):
    def __init__(self, inner: Objective) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        return self.inner(model, batch)

    def draw(self, size: int, generator: torch.Generator | None, step: int) -> dict[str, Tensor]:
        return self.inner.draw(size, generator, step)

    def times(self, uniform: Tensor) -> Tensor:
        return self.inner.times(uniform)

    def wants_images(self, step: int) -> bool:
        return self.inner.wants_images(step)

    def look_at(self, images: Tensor) -> dict[str, Tensor]:
        return self.inner.look_at(images)

    def extras_from_images(self, images: Tensor, step: int) -> dict[str, Tensor]:
        if type(self).look_at is not Wrapper.look_at:  # A subclass that looks for itself.
            return self.look_at(images)
        return self.inner.extras_from_images(images, step)

    def prepare_frozen(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        self.inner.prepare_frozen(device, precision, compiled)
