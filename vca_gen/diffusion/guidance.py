"""Guidance: what stands between a sampler and the network, and pushes its prediction away from a weaker one."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator
from torch import Tensor

from vca_gen.diffusion.families import FAMILIES
from vca_gen.diffusion.flow import AsText
from vca_gen.diffusion.flow_solvers import TimedFunction
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings.base import Settings, as_items
from vca_gen.runtime.settings.limits import Strength

LabelledNetwork = Callable[..., Tensor]
"""Called as (x, t, labels). Any keywords go on to the model."""
Share = Annotated[float, Field(ge=0, le=1)]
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


class GuidanceConfig(Settings):
    """The settings of guidance, but for its strength, which is --cfg-scale."""

    cfg_channels: Annotated[Literal["all", "3"], AsText] = "all"
    """Guide every channel, or the first three as the original scripts do."""
    guidance: str = "cfg"
    """The rule of guidance, whose strength is --cfg-scale. A plugin may add others."""
    guidance_options: dict[str, Any] = {}
    """That rule's options, as name=value."""
    guidance_interval: Annotated[tuple[Share, Share], BeforeValidator(as_items)] = (0.0, 1.0)
    """Guide only between these noise levels: 0 is clean and 1 is pure noise."""
    internal_guidance: Strength = 1.0
    """For a model with an early head: push away from its output by this factor, within the same call. 1 is none."""
    condition_scale: Strength = 1.0
    """For a model with conditions: push away from its output without them by this factor. 1 is none."""

    @field_validator("guidance", mode="before")
    @classmethod
    def _a_rule_and_no_scale(cls, name: Any) -> Any:
        if str(name).replace(".", "").isdecimal():
            raise ValueError("it names a rule. Did you mean --cfg-scale?")
        return GUIDANCE.require(name)

    @field_validator("guidance_interval")
    @classmethod
    def _ordered(cls, interval: tuple[float, float]) -> tuple[float, float]:
        if isinstance(interval, tuple) and interval[0] > interval[1]:
            raise ValueError("the lower level comes first")
        return interval


def internally_guided(final: Tensor, early: Tensor, factor: float, channels: int) -> Tensor:
    """early + factor (final - early), on the first `channels`. A DiT's further ones are its variance, and stay."""
    pushed = early[:, :channels].float().lerp(final[:, :channels], factor)
    return torch.cat([pushed, final[:, channels:]], dim=1)


def guided(
    network: LabelledNetwork,
    family: str,
    labels: Tensor,
    no_class: int,
    scale: float,
    config: GuidanceConfig,
    weak: LabelledNetwork | None = None,
    without_conditions: LabelledNetwork | None = None,
) -> TimedFunction:
    """The network with guidance applied, as a function of x, (batch, channels, height, width), and one time.

    Its output is pushed away from that for `no_class`, or from a `weak` model's for the same class. Where guidance is
    off, that second output is never computed. `without_conditions` is the network with its conditions dropped, from
    which `condition_scale` pushes away, as in InstructPix2Pix.
    """
    null_labels = torch.full_like(labels, no_class)
    both_labels = torch.cat([labels, null_labels])
    low, high = config.guidance_interval
    rule = GUIDANCE[config.guidance].build
    options = GUIDANCE[config.guidance].options.parse(config.guidance_options)
    if config.condition_scale == 1:
        without_conditions = None

    def field(x: Tensor, t: float, end: float | None = None) -> Tensor:
        times, noise_level = x.new_full((len(x),), t), FAMILIES[family].noise_level(t)
        if end is not None:  # A model that steps to a second time has learned its guidance.
            return network(x, times, labels, end=torch.full_like(times, end))
        is_in_interval = low - 1e-9 <= noise_level <= high + 1e-9
        if not is_in_interval or (scale == 1 and not without_conditions):
            return network(x, times, labels)
        classless = None
        if scale == 1:
            conditional = network(x, times, labels)
        elif weak:
            conditional, weaker = network(x, times, labels), weak(x, times, labels)
        else:
            conditional, classless = network(torch.cat([x, x]), times.repeat(2), both_labels).chunk(2)
            weaker = classless
        count = x.shape[1] if config.cfg_channels == "all" else min(3, x.shape[1])
        pushed = conditional[:, :count]
        if scale != 1:
            pushed = rule(pushed, weaker[:, :count], scale, noise_level, options)
        if without_conditions:
            if classless is None:
                classless = network(x, times, null_labels)
            gain = classless - without_conditions(x, times, null_labels)
            pushed = pushed + (config.condition_scale - 1) * gain[:, :count]
        return torch.cat([pushed, conditional[:, count:]], dim=1)

    return field
