"""Tells weights that a mixer set itself from PyTorch's defaults, so that initialisation leaves the former alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_WATCHED: tuple[Any, ...] = (nn.Linear, nn.Embedding)


def _signature(parameter: Tensor) -> tuple[float, float]:
    return parameter.detach().sum().item(), parameter.detach().norm().item()


@contextmanager
def watching_defaults() -> Iterator[Callable[[nn.Module], list[Tensor]]]:
    """Yields a function that lists the parameters changed since PyTorch initialised them, for a model built inside.

    It compares values, since a write through `.data`, the usual way to set a bias, leaves no other trace.
    """
    first_values: set[tuple[float, float]] = set()
    originals = [kind.reset_parameters for kind in _WATCHED]

    def noting(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def reset_and_note(layer: nn.Module) -> None:
            reset(layer)
            first_values.update(map(_signature, layer.parameters()))

        return reset_and_note

    def set_by_hand(model: nn.Module) -> list[Tensor]:
        layers = [layer for layer in model.modules() if isinstance(layer, _WATCHED)]
        return [each for layer in layers for each in layer.parameters() if _signature(each) not in first_values]

    for kind, reset in zip(_WATCHED, originals, strict=True):
        kind.reset_parameters = noting(reset)
    try:
        yield set_by_hand
    finally:
        for kind, reset in zip(_WATCHED, originals, strict=True):
            kind.reset_parameters = reset
