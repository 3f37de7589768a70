"""ODE and SDE solvers for SiT. Each evaluation of a drift calls the network once."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vca_gen.diffusion.flow import (
    LEAST_NOISE_LEVEL,
    FlowConfig,
    PathPoint,
    path_at,
    shifted,
    unknown_prediction,
)
from vca_gen.diffusion.samplers import SolverConfig, once_a_step, register_sampler
from vca_gen.diffusion.trajectory import PLAIN, Trajectory
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.precision import widest_float

# A function of the state and the time: a network's output, a velocity or an SDE's drift.
TimedFunction = Callable[[Tensor, float], Tensor]
_SINGULAR_MARGIN = 1e-3
_SDE_OPTIONS = ("diffusion_form", "diffusion_norm", "last_step", "last_step_size")


class FlowField:
    """Velocity and score, from a network that predicts either or the noise."""

    def __init__(self, network: TimedFunction, config: FlowConfig, trajectory: Trajectory = PLAIN) -> None:
        self.network, self.config, self.trajectory = network, config, trajectory

    def point(self, t: float) -> PathPoint:
        return path_at(self.config.path_type, torch.tensor(t, dtype=torch.float64))

    def velocity(self, x: Tensor, t: float) -> Tensor:
        if self.config.prediction == "data":
            return (self.network(x, t) - x) / max(1 - t, LEAST_NOISE_LEVEL)
        return self.network(x, t) if self.config.prediction == "velocity" else self.velocity_and_score(x, t)[0]

    def velocity_and_score(self, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        by_velocity = self.config.prediction in ("velocity", "data")
        output, point = (self.velocity if by_velocity else self.network)(x, t), self.point(t)
        data_weight, noise_weight, data_rate, noise_rate = map(float, point)
        if by_velocity:
            determinant = data_rate * noise_weight - data_weight * noise_rate
            return output, (data_weight * output - data_rate * x) / (noise_weight * determinant)
        if self.config.prediction not in ("score", "noise"):
            raise unknown_prediction(self.config)
        score = output if self.config.prediction == "score" else -output / noise_weight
        return data_rate / data_weight * x + float(point.score_weight) * score, score

    def diffusion(self, t: float, solver: SolverConfig) -> float:
        """The diffusion coefficient w in dx = (velocity + w score) dt + sqrt(2 w) dW. The paper's w is twice this."""
        point, norm = self.point(t), solver.diffusion_norm
        return {
            "constant": norm,
            "sbdm": norm * float(point.score_weight),
            "sigma": norm * float(point.noise_weight),
            "linear": norm * (1 - t),
            "decreasing": (norm * math.cos(math.pi * t) + 1) ** 2 / 4,
            "increasing-decreasing": norm * math.sin(math.pi * t) ** 2,
        }[solver.diffusion_form]


class Velocity(FlowField):
    """What a sampler is given. `velocity(x, t)` is the guided velocity of a batch at one time, a float.

    A sampler that needs more has `velocity_and_score(x, t)`, `noise()` for a fresh draw in the batch's shape from each
    image's own stream, and `network(x, t)` for the guided output itself, which is all that applies to a DiT.
    """

    def __init__(
        self,
        network: TimedFunction,
        config: FlowConfig,
        noise: Callable[[], Tensor],
        family: str,
        trajectory: Trajectory = PLAIN,
    ) -> None:
        super().__init__(network, config, trajectory)
        self.noise, self.family = noise, family

    def __call__(self, x: Tensor, t: float) -> Tensor:
        return self.velocity(x, t)


def _times_between(start: float, end: float, count: int, shift: float) -> list[float]:
    if shift == 1:
        return torch.linspace(start, end, count + 1, dtype=torch.float64).tolist()
    return (start + (end - start) * shifted(torch.linspace(0, 1, count + 1, dtype=torch.float64), shift)).tolist()


def at_unit_noise(network: TimedFunction, noise_scale: float) -> TimedFunction:
    """The network in units of the noise's deviation, in which every solver works. Its output scales as x does."""
    if noise_scale == 1:
        return network
    return lambda x, *times: network(noise_scale * x, *times) / noise_scale


def sampling_times(flow: FlowConfig, steps: int) -> list[float]:
    """The `steps` + 1 times from noise to data, under the flow's time shift and clear of its singular ends."""
    return _times_between(*flow.time_range(flow.sample_eps, vp_default=_SINGULAR_MARGIN), steps, flow.time_shift)


def _advance(drift: TimedFunction, x: Tensor, now: float, then: float, heun: bool) -> Tensor:
    slope = drift(x, now)
    if heun:
        slope = (slope + drift(x + (then - now) * slope, then)) / 2
    return x + (then - now) * slope


def take_steps(field: FlowField, x: Tensor, times: Sequence[float], heun: bool) -> Tensor:
    """Euler's method or Heun's, through those times."""
    x, times = field.trajectory.begin(x, times)
    for now, then in itertools.pairwise(times):
        x = field.trajectory.after_step(_advance(field.velocity, x, now, then, heun), then)
    return x


@register_sampler("euler", SolverConfig, stepwise=True, calls=once_a_step)
def _euler(velocity: Velocity, x: Tensor, times: Sequence[float], _options: SolverConfig) -> Tensor:
    return take_steps(velocity, x, times, heun=False)


@register_sampler("heun", SolverConfig, stepwise=True, calls=lambda config: 2 * config.num_sampling_steps)
def _heun(velocity: Velocity, x: Tensor, times: Sequence[float], _options: SolverConfig) -> Tensor:
    return take_steps(velocity, x, times, heun=True)


@register_sampler("dopri5", SolverConfig, reads=("atol", "rtol"))
def _dopri5(velocity: Velocity, x: Tensor, times: Sequence[float], options: SolverConfig) -> Tensor:
    return solve_ode(velocity, x, "dopri5", len(times) - 1, options)


def solve_ode(field: FlowField, x: Tensor, method: str, steps: int, solver: SolverConfig) -> Tensor:
    start, end = field.config.time_range(field.config.sample_eps, vp_default=_SINGULAR_MARGIN)
    if method == "dopri5":
        from torchdiffeq import odeint

        times = torch.tensor([start, end], dtype=widest_float(x.device), device=x.device)
        # Left alone, the solver steps past the end and interpolates back, and there the field is undefined.
        return odeint(
            lambda t, state: field.velocity(state, min(float(t), end)),
            x,
            times,
            method="dopri5",
            atol=solver.atol,
            rtol=solver.rtol,
            options={"step_t": times[1:], "dtype": times.dtype},
        )[-1]
    return take_steps(field, x, sampling_times(field.config, steps), heun=method == "heun")


def solve_sde(
    field: FlowField, x: Tensor, draw: Callable[[], Tensor], heun: bool, steps: int, solver: SolverConfig
) -> Tensor:
    """Integrates the SDE from noise to data, by Euler-Maruyama or Heun. `steps` includes the noiseless last step."""
    flow = field.config
    start, end = flow.time_range(flow.sample_eps, vp_default=_SINGULAR_MARGIN)
    has_last_step = solver.last_step != "none" and solver.last_step_size > 0
    if has_last_step and steps < 2:
        raise UserError("An SDE with a last step needs --num-sampling-steps of 2 or more.")
    if solver.diffusion_form == "sbdm" and flow.path_type != "vp":
        start = start or flow.sample_eps or _SINGULAR_MARGIN  # The score's weight is infinite at 0.
    if has_last_step:
        end = 1 - solver.last_step_size
    elif heun and end == 1:
        end -= flow.sample_eps or _SINGULAR_MARGIN  # Heun evaluates at t = 1, where a velocity gives no score.

    def drift(state: Tensor, t: float) -> Tensor:
        velocity, score = field.velocity_and_score(state, t)
        return velocity + field.diffusion(t, solver) * score

    x, times = field.trajectory.begin(x, _times_between(start, end, steps - has_last_step, flow.time_shift))
    for now, then in itertools.pairwise(times):
        kick = math.sqrt(2 * field.diffusion(now, solver) * (then - now)) * draw()
        x = _advance(drift, x + kick, now, then, heun=True) if heun else _advance(drift, x, now, then, False) + kick
        x = field.trajectory.after_step(x, then)
    if not has_last_step:
        return x
    end = max(end, times[0])  # A very weak edit starts within the last step.
    if solver.last_step == "tweedie":
        point = field.point(end)
        x = (x + float(point.noise_weight) ** 2 * field.velocity_and_score(x, end)[1]) / float(point.data_weight)
    else:
        x = _advance(drift if solver.last_step == "mean" else field.velocity, x, end, 1.0, heun=False)
    return field.trajectory.after_step(x, 1.0)


def _sde_heun_calls(config: Any) -> int:
    return 2 * config.num_sampling_steps - (config.last_step != "none" and config.last_step_size > 0)


@register_sampler("sde", SolverConfig, stepwise=True, calls=once_a_step, reads=_SDE_OPTIONS)
def _sde(velocity: Velocity, x: Tensor, times: Sequence[float], options: SolverConfig) -> Tensor:
    return solve_sde(velocity, x, velocity.noise, False, len(times) - 1, options)


@register_sampler("sde_heun", SolverConfig, stepwise=True, calls=_sde_heun_calls, reads=_SDE_OPTIONS)
def _sde_heun(velocity: Velocity, x: Tensor, times: Sequence[float], options: SolverConfig) -> Tensor:
    return solve_sde(velocity, x, velocity.noise, True, len(times) - 1, options)
