"""Editing in latent space: starting from a noised picture (Meng et al.'s SDEdit), inpainting and inversion."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vca_gen.diffusion.ddpm import CLEAN, Schedule, respace
from vca_gen.diffusion.families import FAMILIES
from vca_gen.diffusion.flow import FlowConfig, path_at
from vca_gen.diffusion.flow_solvers import (
    TimedFunction,
    Trajectory,
    Velocity,
    at_unit_noise,
    sampling_times,
    take_steps,
)

StepCallback = Callable[[int, float, Tensor], Tensor]
"""Takes a step's number, the noise level that it reached and its result, and returns the state to go on from."""


@dataclass
class Edit(Trajectory):
    """The trajectory of one batch that starts from known latents, keeps part of them, or reports its steps."""

    family: str
    flow: FlowConfig
    known: Tensor | None = None
    """The clean latents, as (batch, channels, height, width)."""
    strength: float = 1.0
    """The noise level to start from."""
    redrawn: Tensor | None = None
    """True where new content goes, as (batch, 1, height, width)."""
    callback: StepCallback | None = None

    def __post_init__(self) -> None:
        self._steps_taken = 0
        self._alpha_bars = Schedule().alpha_bar.tolist()

    def _level(self, t: float) -> float:
        return max(0.0, FAMILIES[self.family].noise_level(t))

    def _noised(self, t: float) -> Tensor:
        """The known latents at time t, always under the starting noise."""
        assert self.known is not None
        if self.family == "DiT":
            alpha_bar = 1.0 if t == CLEAN else self._alpha_bars[int(t)]
            return math.sqrt(alpha_bar) * self.known + math.sqrt(1 - alpha_bar) * self._noise
        point = path_at(self.flow.path_type, torch.tensor(t, dtype=torch.float64))
        return float(point.data_weight) / self.flow.noise_scale * self.known + float(point.noise_weight) * self._noise

    def begin(self, noise: Tensor, times: Sequence[float]) -> tuple[Tensor, list[float]]:
        self._noise = noise
        if self.known is None or self.strength == 1:
            return noise, list(times)
        start = FAMILIES[self.family].time_at(min(self.strength, self._level(times[0])))
        direction = -1 if self.family == "DiT" else 1
        return self._noised(start), [start, *(t for t in times if direction * (t - start) > 1e-9)]

    def after_step(self, x: Tensor, t: float) -> Tensor:
        if self.redrawn is not None:
            x = torch.where(self.redrawn, x, self._noised(t))
        if self.callback:
            x = self.callback(self._steps_taken, self._level(t), self.flow.noise_scale * x) / self.flow.noise_scale
        self._steps_taken += 1
        return x


def _invert_chain(network: TimedFunction, data: Tensor, steps: int) -> Tensor:
    """DDIM backwards. Each step's noise is estimated where it starts, and then again where that estimate leads."""
    times = respace(steps)
    alpha_bars, x = [1.0, *Schedule(times).alpha_bar.tolist()], data
    for t, (before, after) in zip(times, itertools.pairwise(alpha_bars), strict=True):
        growth, reached = math.sqrt(after / before), x
        for _ in range(2):
            noise = network(reached, t)[:, : x.shape[1]]
            reached = growth * x + (math.sqrt(1 - after) - growth * math.sqrt(1 - before)) * noise
        x = reached
    return x


def invert(network: TimedFunction, data: Tensor, family: str, flow: FlowConfig, steps: int) -> Tensor:
    """The noise from which a deterministic sampler draws `data`. It calls the network twice in each step."""
    if family == "DiT":
        return _invert_chain(network, data, steps)
    field = Velocity(at_unit_noise(network, flow.noise_scale), flow, noise=lambda: torch.zeros_like(data))
    return take_steps(field, data / flow.noise_scale, sampling_times(flow, steps)[::-1], "heun")
