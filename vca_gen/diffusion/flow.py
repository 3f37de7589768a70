"""SiT's interpolants and objective (Ma et al., arXiv 2401.08740).

Time runs from 0, noise, to 1, data, as in SiT's code and against its paper: x = a(t) data + s(t) noise.
"""

import math
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from vca_gen.runtime.settings import Settings

AnyCase = BeforeValidator(lambda value: str(value).lower())
Margin = Annotated[float, Field(ge=0, lt=0.5)]
_BETA_MIN, _BETA_RANGE = 0.1, 19.9


class FlowConfig(Settings):
    path_type: Annotated[Literal["linear", "gvp", "vp"], AnyCase] = "linear"
    """SiT: the path from noise to data."""
    prediction: Annotated[Literal["velocity", "noise", "score"], AnyCase] = "velocity"
    """SiT: what the network predicts."""
    loss_weight: Annotated[Literal["none", "velocity", "likelihood"], AnyCase] = "none"
    """SiT: the weight of a noise or score loss."""
    train_eps: Margin | None = None
    """SiT: how far training stays from the path's singular ends."""
    sample_eps: Margin | None = None
    """SiT: how far sampling stays from the path's singular ends."""

    def time_range(self, eps: float | None, vp_default: float) -> tuple[float, float]:
        if self.path_type == "vp":
            return 0.0, 1 - (eps or vp_default)
        return (0.0, 1.0) if self.prediction == "velocity" else (eps or 1e-3, 1 - (eps or 1e-3))


class PathPoint(NamedTuple):
    """a, s and their time derivatives."""

    a: Tensor
    s: Tensor
    da: Tensor
    ds: Tensor

    @property
    def g(self) -> Tensor:
        """The score's coefficient in the velocity."""
        return self.da / self.a * self.s**2 - self.s * self.ds


def path_at(path_type: str, t: Tensor) -> PathPoint:
    if path_type == "linear":
        return PathPoint(t, 1 - t, torch.ones_like(t), -torch.ones_like(t))
    if path_type == "gvp":
        sine, cosine = torch.sin(math.pi / 2 * t), torch.cos(math.pi / 2 * t)
        return PathPoint(sine, cosine, math.pi / 2 * cosine, -math.pi / 2 * sine)
    log_a = -_BETA_RANGE * (1 - t) ** 2 / 4 - _BETA_MIN * (1 - t) / 2
    a, s = log_a.exp(), (-torch.expm1(2 * log_a)).sqrt()
    da = a * (_BETA_RANGE * (1 - t) + _BETA_MIN) / 2
    return PathPoint(a, s, da, -a * da / s)


class FlowObjective:
    def __init__(self, config: FlowConfig) -> None:
        self.config = config

    def times(self, uniform: Tensor) -> Tensor:
        start, end = self.config.time_range(self.config.train_eps, vp_default=1e-5)
        return start + (end - start) * uniform

    def noised(self, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        point = path_at(self.config.path_type, t.view(-1, 1, 1, 1))
        return point.a * data + point.s * noise

    def loss(self, output: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        point = path_at(self.config.path_type, t.view(-1, 1, 1, 1))
        if self.config.prediction == "velocity":
            return (output - point.da * data - point.ds * noise).square().mean((1, 2, 3))
        error = (output - noise if self.config.prediction == "noise" else point.s * output + noise).square()
        if self.config.loss_weight == "velocity":
            error = error * (point.g / point.s) ** 2
        elif self.config.loss_weight == "likelihood":
            error = error * point.g / point.s**2
        return error.mean((1, 2, 3))
