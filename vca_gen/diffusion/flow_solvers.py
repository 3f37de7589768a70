"""What a sampler is given, and SiT's ODE and SDE solvers. Each evaluation of a drift calls the network once."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vca_gen.diffusion.flow import LEAST_NOISE_LEVEL, FlowConfig, PathPoint, path_at, shifted
from vca_gen.diffusion.samplers import SolverConfig, once_a_step, register_sampler
from vca_gen.runtime.devices import widest_float
from vca_gen.runtime.errors import UserError

# A function of the state and the time: a network's output, a velocity or an SDE's drift.
TimedFunction = Callable[[Tensor, float], Tensor]
_SINGULAR_MARGIN = 1e-3
_SDE_OPTIONS = ("diffusion_form", "diffusion_norm", "last_step", "last_step_size")


class Trajectory:
    """The plain trajectory, which runs the whole way from noise and leaves each step's result as it is.

    Editing replaces it. Times are the model's own: a flow's rise from 0 to 1, and a DiT's fall from 999 to -1, which
    stands for clean data.
    """

    def begin(self, noise: Tensor, times: Sequence[float]) -> tuple[Tensor, list[float]]:
        """The first state and the times left to visit. All but the first of those are a tail of `times`."""
        return noise, list(times)

    def after_step(self, x: Tensor, t: float) -> Tensor:
        """The state to go on from, once a step has reached x at time t."""
        return x


PLAIN = Trajectory()


@dataclass
class Velocity:
    """What a sampler is given. `velocity(x, t)` is the guided velocity of a batch at one time, a float."""

    network: Callable[..., Tensor]
    """The guided output itself, as a function of x and t. It is all that applies to a DiT."""
    config: FlowConfig
    noise: Callable[[], Tensor]
    """Gives a fresh draw in the batch's shape, from each image's own stream."""
    family: str = "SiT"
    trajectory: Trajectory = PLAIN

    def point(self, t: float) -> PathPoint:
        return path_at(self.config.path_type, torch.tensor(t, dtype=torch.float64))

    def __call__(self, x: Tensor, t: float) -> Tensor:
        if self.config.prediction == "velocity":
            return self.network(x, t)
        if self.config.prediction == "data":
            return (self.network(x, t) - x) / max(1 - t, LEAST_NOISE_LEVEL)
        return self.velocity_and_score(x, t)[0]

    def velocity_and_score(self, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        point = self.point(t)
        data_weight, noise_weight, data_rate, noise_rate = map(float, point)
        if self.config.prediction in ("velocity", "data"):
            velocity, determinant = self(x, t), data_rate * noise_weight - data_weight * noise_rate
            return velocity, (data_weight * velocity - data_rate * x) / (noise_weight * determinant)
        output = self.network(x, t)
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


def take_steps(field: Velocity, x: Tensor, times: Sequence[float], method: str) -> Tensor:
    """Steps through those times by `euler`, `heun`, or JiT's `heun_euler`, whose last step alone is Euler's."""
    x, times = field.trajectory.begin(x, times)
    for now, then in itertools.pairwise(times):
        heun = method == "heun" or (method == "heun_euler" and then != times[-1])
        x = field.trajectory.after_step(_advance(field, x, now, then, heun), then)
    return x


@register_sampler("euler", SolverConfig, stepwise=True, calls=once_a_step)
@register_sampler("heun", SolverConfig, stepwise=True, calls=lambda config: 2 * config.num_sampling_steps)
@register_sampler("heun_euler", SolverConfig, stepwise=True, calls=lambda config: 2 * config.num_sampling_steps - 1)
def _solve_ode(field: Velocity, x: Tensor, times: Sequence[float], options: Any) -> Tensor:
    return take_steps(field, x, times, options.sampler)


@register_sampler("dopri5", SolverConfig, reads=("atol", "rtol"))
def _dopri5(field: Velocity, x: Tensor, times: Sequence[float], options: SolverConfig) -> Tensor:
    from torchdiffeq import odeint

    start, end = times[0], times[-1]
    ends = torch.tensor([start, end], dtype=widest_float(x.device), device=x.device)
    # Left alone, the solver steps past the end and interpolates back, and there the field is undefined.
    return odeint(
        lambda t, state: field(state, min(float(t), end)),
        x,
        ends,
        method="dopri5",
        atol=options.atol,
        rtol=options.rtol,
        options={"step_t": ends[1:], "dtype": ends.dtype},
    )[-1]


def _sde_heun_calls(config: Any) -> int:
    """Two in each step, but for a noiseless last one."""
    return 2 * config.num_sampling_steps - int(config.has_last_step)


@register_sampler("sde", SolverConfig, stepwise=True, calls=once_a_step, reads=_SDE_OPTIONS)
@register_sampler("sde_heun", SolverConfig, stepwise=True, calls=_sde_heun_calls, reads=_SDE_OPTIONS)
def _solve_sde(field: Velocity, x: Tensor, times: Sequence[float], solver: Any) -> Tensor:
    """Integrates the SDE from noise to data, by Euler-Maruyama or Heun. The steps include the noiseless last one."""
    flow, heun = field.config, solver.sampler == "sde_heun"
    start, end, steps = times[0], times[-1], len(times) - 1
    if solver.has_last_step and steps < 2:
        raise UserError("An SDE with a last step needs --num-sampling-steps of 2 or more.")
    if solver.diffusion_form == "sbdm" and flow.path_type != "vp":
        start = start or flow.sample_eps or _SINGULAR_MARGIN  # The score's weight is infinite at 0.
    if solver.has_last_step:
        end = 1 - solver.last_step_size
    elif heun and end == 1:
        end -= flow.sample_eps or _SINGULAR_MARGIN  # Heun evaluates at t = 1, where a velocity gives no score.

    def drift(state: Tensor, t: float) -> Tensor:
        velocity, score = field.velocity_and_score(state, t)
        return velocity + field.diffusion(t, solver) * score

    noisy_steps = steps - 1 if solver.has_last_step else steps
    x, times = field.trajectory.begin(x, _times_between(start, end, noisy_steps, flow.time_shift))
    for now, then in itertools.pairwise(times):
        kick = math.sqrt(2 * field.diffusion(now, solver) * (then - now)) * field.noise()
        if heun:
            x = _advance(drift, x + kick, now, then, heun=True)
        else:
            x = _advance(drift, x, now, then, heun=False) + kick
        x = field.trajectory.after_step(x, then)
    if not solver.has_last_step:
        return x
    end = max(end, times[0])  # A very weak edit starts within the last step.
    if solver.last_step == "tweedie":
        point = field.point(end)
        x = (x + float(point.noise_weight) ** 2 * field.velocity_and_score(x, end)[1]) / float(point.data_weight)
    else:
        x = _advance(drift if solver.last_step == "mean" else field, x, end, 1.0, heun=False)
    return field.trajectory.after_step(x, 1.0)


def takes_own_margin(config: Any) -> bool:
    """Whether the sampler of a `SamplerConfig` keeps `sample_eps` from an end even where the path is not singular."""
    if config.sampler not in ("sde", "sde_heun"):
        return False
    return config.diffusion_form == "sbdm" or (config.sampler == "sde_heun" and not config.has_last_step)
