"""DPM-Solver++ (2M) and UniPC, by diffusers' schedulers. Each step calls the network once.

Both are given the estimate of the data, so that one code serves DiT and a SiT of any prediction.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vca_gen.diffusion.ddpm import CLEAN, TRAINING_STEPS, Schedule
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_solvers import TimedFunction, Trajectory, Velocity
from vca_gen.diffusion.samplers import SolverConfig, once_a_step, register_sampler
from vca_gen.runtime.errors import UserError


def _scheduler(options: Any, **schedule: Any) -> Any:
    from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler

    kind = DPMSolverMultistepScheduler if options.sampler == "dpmpp" else UniPCMultistepScheduler
    scheduler = kind(TRAINING_STEPS, prediction_type="sample", solver_order=2, **schedule)
    scheduler.set_timesteps(options.num_sampling_steps)
    return scheduler


def _run(
    scheduler: Any,
    estimate: TimedFunction,
    sigma_at: Callable[[float], float],
    x: Tensor,
    grid: list[float],
    trajectory: Trajectory,
) -> Tensor:
    """Takes the scheduler's steps. `grid` holds their times as the model counts them, and the time of clean data.
    `sigma_at` gives the scheduler's measure of the noise at such a time."""
    x, times = trajectory.begin(x, grid)
    first = len(grid) - len(times)
    if times[0] != grid[first]:  # An edit starts between two steps.
        scheduler.sigmas[first] = sigma_at(times[0])
    scheduler.set_begin_index(first)  # Otherwise it finds its step by the timestep, which is truncated to an integer.
    for index, (now, then) in enumerate(itertools.pairwise(times), first):
        x = scheduler.step(estimate(x, now), scheduler.timesteps[index], x).prev_sample
        x = trajectory.after_step(x, then)
    return x


def check_multistep(flow: FlowConfig, steps: int) -> None:
    if flow.path_type != "linear":
        raise UserError(f"dpmpp and unipc follow a linear path, and this model's is {flow.path_type}. Use heun.")
    if steps >= TRAINING_STEPS:
        raise UserError(f"dpmpp and unipc take fewer than {TRAINING_STEPS} steps. About 20 are usual.")


def _solve_flow(velocity: Velocity, x: Tensor, options: Any) -> Tensor:
    scheduler = _scheduler(options, use_flow_sigmas=True, flow_shift=velocity.config.time_shift)

    def estimate(state: Tensor, t: float) -> Tensor:
        if velocity.config.prediction == "data":
            return velocity.network(state, t)
        return state + (1 - t) * velocity(state, t)

    grid = [1 - level for level in scheduler.sigmas.tolist()]
    return _run(scheduler, estimate, lambda t: 1 - t, x, grid, velocity.trajectory)


def _solve_diffusion(field: Velocity, x: Tensor, options: Any) -> Tensor:
    scheduler = _scheduler(options, beta_start=1e-4, beta_end=0.02, beta_schedule="linear")
    alpha_bars = Schedule().alpha_bar.tolist()

    def estimate(state: Tensor, t: float) -> Tensor:
        noise, alpha_bar = field.network(state, t)[:, : state.shape[1]], alpha_bars[int(t)]
        data = (state - (1 - alpha_bar) ** 0.5 * noise) / alpha_bar**0.5
        return data.clamp(-1, 1) if options.clip_denoised else data

    def sigma_at(t: float) -> float:
        return (1 / alpha_bars[int(t)] - 1) ** 0.5

    return _run(scheduler, estimate, sigma_at, x, [*scheduler.timesteps.tolist(), CLEAN], field.trajectory)


def _sample(field: Velocity, x: Tensor, _times: Sequence[float], options: Any) -> Tensor:
    """The schedulers choose their own times."""
    check_multistep(field.config, options.num_sampling_steps)
    if field.family == "SiT":
        return _solve_flow(field, x, options)
    return _solve_diffusion(field, x, options)


for _name in ("dpmpp", "unipc"):
    register_sampler(
        _name,
        SolverConfig,
        stepwise=True,
        families=("DiT", "SiT"),
        calls=once_a_step,
        reads=("clip_denoised",),
        check=check_multistep,
    )(_sample)
