"""The base of a recipe. A recipe declares what it needs of the model's call, and adds a loss from that call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.precision import Precision


class ModelCall(NamedTuple):
    """What one call of the model gave."""

    output: Tensor
    """(batch, channels, height, width)."""
    stream: Tensor | None
    """The (batch, tokens, width) hidden state, where a recipe asked for one."""
    early: Tensor | None = None
    """The early head's output, where a recipe asked for it."""


class Recipe(Objective):
    """A wrapper around an objective, or around another recipe. A subclass overrides `needs` and `losses`, or `draw` or
    `times`. Everything else is delegated to `inner`."""

    def __init__(self, inner: Objective) -> None:
        super().__init__()
        self.inner = inner

    def needs(self, batch: Batch) -> dict[str, Any]:
        """Further arguments for each call of the model, such as `hidden` or `route`."""
        return {}

    def losses(self, trained: Callable[[], ModelCall], batch: Batch) -> dict[str, tuple[float, Tensor]]:
        """The losses to add, as {name: (weight, (batch,) loss)}. `trained()` returns the model call that the
        objective's own loss backpropagates through."""
        return {}

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        """Runs the objective once, with every recipe's `needs` added to its model calls, and adds the recipes' losses,
        the innermost first."""
        recipes, objective = [self], self.inner
        while isinstance(objective, Recipe) and type(objective).forward is Recipe.forward:
            recipes, objective = [objective, *recipes], objective.inner
        needs, calls = {name: each for recipe in recipes for name, each in recipe.needs(batch).items()}, []

        def call(*inputs: Tensor, **own: Any) -> Any:
            result = model(*inputs, **own | needs)
            calls.append(ModelCall(*result) if isinstance(result, tuple) else ModelCall(result, None))
            if own.get("hidden") is None:
                return calls[-1].output
            # The objective wants a hidden state of its own, which takes a second pass unless it is the same one.
            same = needs.get("hidden", own["hidden"]) == own["hidden"]
            return (result if same else model(*inputs, **needs | own))[:2]

        losses = objective(call, batch)
        plain = losses["loss"]
        for recipe in recipes:
            for name, (weight, loss) in recipe.losses(lambda: _trained_call(calls, plain), batch).items():
                losses = losses | {"loss": losses["loss"] + weight * loss, name: loss}
        return losses

    def batch_noise_deviation(self) -> float:
        return self.inner.batch_noise_deviation()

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
        if type(self).look_at is not Recipe.look_at:  # A subclass that overrides `look_at` computes its own extras.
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


def _trained_call(calls: Sequence[ModelCall], loss: Tensor) -> ModelCall:
    """The first call whose output the loss is trained through. An objective may also call the model for a target,
    under `no_grad` or detached."""
    fitting = [call for call in calls if len(call.output) == len(loss)]
    if len(calls) > 1 and loss.requires_grad:
        fitting = [call for call in fitting if _feeds(call.output, loss)]
    if not fitting:
        raise UserError(
            "These recipes need an objective that trains a call of the model with one row for each example."
        )
    return fitting[0]


def base_of(objective: Objective) -> Objective:
    """The objective under all of its recipes."""
    return base_of(objective.inner) if isinstance(objective, Recipe) else objective
