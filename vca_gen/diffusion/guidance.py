"""Guidance rules, by name: how the model's output is pushed away from a weaker prediction."""

from collections.abc import Callable

from torch import Tensor

from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings import Settings

GUIDANCE = Registry("guidance")


def register_guidance(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a function of (conditional, unconditional, scale, noise_level, options) that returns the guided
    prediction. The two predictions are (batch, channels, height, width). `scale` is `--cfg-scale`, and `noise_level`
    runs from 1, pure noise, to 0. It is not called at a scale of 1 or outside `--guidance-interval`.

    Args:
        name: What `--guidance` calls it.
        options: The class of its `--guidance-options`.
    """
    return GUIDANCE.register(name, options)


@register_guidance("cfg")
def classifier_free(
    conditional: Tensor, unconditional: Tensor, scale: float, _level: float, _options: Settings
) -> Tensor:
    return unconditional + scale * (conditional - unconditional)
