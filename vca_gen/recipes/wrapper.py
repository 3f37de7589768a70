"""The base of a recipe: an objective around another, which changes one thing and passes on the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.runtime.errors import UserError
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

    def spread(self, uniform: Tensor) -> Tensor:
        return self.inner.spread(uniform)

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


def _feeds(output: Tensor, loss: Tensor) -> bool:
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node is output.grad_fn:
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


def trained_call(outputs: Sequence[Tensor], loss: Tensor, flag: str) -> int:
    """Which of an objective's calls of the model a recipe acts on: the first whose output the loss is trained through.
    An objective may also call the model for a target, under `no_grad` or detached."""
    places = [place for place, output in enumerate(outputs) if len(output) == len(loss)]
    if len(outputs) > 1 and loss.requires_grad:
        places = [place for place in places if _feeds(outputs[place], loss)]
    if not places:
        raise UserError(f"{flag} needs an objective that trains on a call of the model with one row for each example.")
    return places[0]
