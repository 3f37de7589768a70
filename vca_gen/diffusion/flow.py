"""SiT's interpolants and objective (Ma et al., arXiv 2401.08740).

Time runs from 0, noise, to 1, data, as in SiT's code and against its paper: x is a weighted sum of the two.
"""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from vca_gen.diffusion.objective import Objective
from vca_gen.runtime.settings.base import Settings

# Other tools' files hold a choice such as none or 3 as Python's own value.
AsText = BeforeValidator(lambda value: str(value).lower())
Margin = Annotated[float, Field(ge=0, lt=0.5)]
_BETA_MIN, _BETA_RANGE = 0.1, 19.9
# Near the data, the velocity that an estimate of the data implies would grow without bound (Li and He's JiT).
LEAST_NOISE_LEVEL = 0.05


class FlowConfig(Settings):
    """What a SiT model's output means. It is saved with the weights, since its samplers need it."""

    path_type: Literal["linear", "gvp", "vp"] = "linear"
    """SiT: the path from noise to data."""
    prediction: Literal["velocity", "noise", "score", "data"] = "velocity"
    """SiT: what the network predicts. data suits pixels in large patches."""
    loss_weight: Annotated[Literal["none", "velocity", "likelihood"], AsText] = "none"
    """SiT: the weight of a noise or score loss."""
    train_eps: Margin | None = None
    """SiT: how far training stays from the path's singular ends."""
    sample_eps: Margin | None = None
    """SiT: how far sampling stays from the path's singular ends."""

    time_shift: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """SiT: above 1, training times and sampling steps crowd towards the noise."""
    noise_scale: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """SiT: the noise's standard deviation, in training and sampling. JiT has the image's side over 256."""

    @model_validator(mode="after")
    def _data_needs_a_linear_path(self) -> Self:
        if self.prediction == "data" and self.path_type != "linear":
            raise ValueError("--prediction data needs --path-type linear")
        if self.noise_scale != 1 and self.prediction == "score":
            raise ValueError("--noise-scale cannot go with --prediction score")
        return self

    @property
    def has_singular_end(self) -> bool:
        """Whether the velocity is undefined at an end of the path, so that times must keep a margin from it."""
        return self.path_type == "vp" or self.prediction not in ("velocity", "data")

    def refuse_idle_margin(self, asked: Settings, name: str) -> None:
        """Raises if `asked` gives the margin `name`, train_eps or sample_eps, and this flow would not follow it."""
        if self.has_singular_end and getattr(asked, name) == 0:
            asked.refuse_overruled([name], "at 0, since this path has a singular end")
        if not self.has_singular_end and getattr(asked, name):
            asked.refuse_overruled([name], "with a velocity or data prediction on a linear or GVP path")

    def time_range(self, eps: float | None, vp_default: float) -> tuple[float, float]:
        if self.path_type == "vp":
            return 0.0, 1 - (eps or vp_default)
        margin = (eps or 1e-3) if self.has_singular_end else 0.0
        return margin, 1 - margin

    def meaning(self) -> dict[str, Any]:
        """The settings that say what the model's output means."""
        return self.model_dump(include={"path_type", "prediction", "noise_scale"})


class PathPoint(NamedTuple):
    """The weights of data and noise at one time, and how fast each changes."""

    data_weight: Tensor
    noise_weight: Tensor
    data_rate: Tensor
    noise_rate: Tensor

    @property
    def score_weight(self) -> Tensor:
        """The score's coefficient in the velocity."""
        return self.data_rate / self.data_weight * self.noise_weight**2 - self.noise_weight * self.noise_rate


def path_at(path_type: str, t: Tensor) -> PathPoint:
    if path_type == "linear":
        return PathPoint(t, 1 - t, torch.ones_like(t), -torch.ones_like(t))
    if path_type == "gvp":
        sine, cosine = torch.sin(math.pi / 2 * t), torch.cos(math.pi / 2 * t)
        return PathPoint(sine, cosine, math.pi / 2 * cosine, -math.pi / 2 * sine)
    log_weight = -_BETA_RANGE * (1 - t) ** 2 / 4 - _BETA_MIN * (1 - t) / 2
    data_weight, noise_weight = log_weight.exp(), (-torch.expm1(2 * log_weight)).sqrt()
    data_rate = data_weight * (_BETA_RANGE * (1 - t) + _BETA_MIN) / 2
    return PathPoint(data_weight, noise_weight, data_rate, -data_weight * data_rate / noise_weight)


def shifted(t: Tensor, shift: float) -> Tensor:
    """The shifted time, at which the odds of the noise level, 1 - t, are multiplied by `shift`."""
    return t if shift == 1 else t / (t + shift * (1 - t))


class FlowObjective(Objective):
    """SiT's objective: the mean squared error of the velocity, the noise or the score along a path.

    Args:
        config: The path and the prediction. By default a linear path and the velocity.
    """

    family = "SiT"
    samplers = ("heun", "euler", "heun_euler", "dopri5", "sde", "sde_heun", "dpmpp", "unipc")

    def __init__(self, config: FlowConfig | None = None) -> None:
        super().__init__()
        self.config = config or FlowConfig()

    def batch_noise_deviation(self) -> float:
        return self.config.noise_scale

    @staticmethod
    def noise_level(t: float) -> float:
        return 1 - t

    @staticmethod
    def time_at(noise_level: float) -> float:
        return 1 - noise_level

    def shift_draws(self, uniform: Tensor) -> Tensor:
        return shifted(uniform, self.config.time_shift)

    def times(self, uniform: Tensor) -> Tensor:
        start, end = self.config.time_range(self.config.train_eps, vp_default=1e-5)
        return start + (end - start) * uniform

    def _point(self, t: Tensor) -> PathPoint:
        """The path at the (batch,) times, with each weight as (batch, 1, 1, 1)."""
        return path_at(self.config.path_type, t.view(-1, 1, 1, 1))

    def noised(self, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        point = self._point(t)
        return point.data_weight * data + point.noise_weight * noise

    def velocities(self, output: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted and the true velocity, for a model that outputs the velocity or the data."""
        point = self._point(t)
        if self.config.prediction == "velocity":
            return output, point.data_rate * data + point.noise_rate * noise
        noised, level = self.noised(data, noise, t), point.noise_weight.clamp(min=LEAST_NOISE_LEVEL)
        return (output - noised) / level, (data - noised) / level

    def loss(self, output: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        if self.config.prediction == "data":
            predicted, true = self.velocities(output, data, noise, t)
            return (predicted - true).square().mean((1, 2, 3))
        point = self._point(t)
        if self.config.prediction == "velocity":
            return (output - point.data_rate * data - point.noise_rate * noise).square().mean((1, 2, 3))
        if self.config.prediction == "noise":
            error = (output - noise).square()
        else:
            error = (point.noise_weight * output + noise).square()
        if self.config.loss_weight == "velocity":
            error = error * (point.score_weight / point.noise_weight) ** 2
        elif self.config.loss_weight == "likelihood":
            error = error * point.score_weight / point.noise_weight**2
        return error.mean((1, 2, 3))
