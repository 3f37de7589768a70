"""The samplers, by name. Ours are registered as a plugin's are."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vca_gen.diffusion.ddpm import sample_chain
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_solvers import FlowField, SolverConfig, TimedFunction, solve_ode, solve_sde, take_steps
from vca_gen.diffusion.multistep import MULTISTEP, check_multistep, solve_diffusion, solve_flow
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings import Settings

REGISTRY = Registry("sampler")


class Velocity(FlowField):
    """What a sampler is given. `velocity(x, t)` is the guided velocity of a batch at one time, a float.

    A sampler that needs more has `velocity_and_score(x, t)`, `noise()` for a fresh draw in the batch's shape from each
    image's own stream, and `network(x, t)` for the guided output itself, which is all that applies to a DiT.
    """

    def __init__(self, network: TimedFunction, config: FlowConfig, noise: Callable[[], Tensor], family: str) -> None:
        super().__init__(network, config)
        self.noise, self.family = noise, family

    def __call__(self, x: Tensor, t: float) -> Tensor:
        return self.velocity(x, t)


@dataclass(frozen=True)
class SamplerTraits:
    """What is known of a sampler before it runs."""

    families: tuple[str, ...] = ("SiT",)
    calls: Callable[[Any], int | None] = lambda _config: None
    """Its network calls for one batch under a `SamplerConfig`, where they are known beforehand."""
    reads: tuple[str, ...] = ()
    """The fields of `SamplerConfig` that it reads, of those that only some samplers do."""
    check: Callable[[FlowConfig, int], None] = lambda _flow, _steps: None
    """Raises where it cannot sample that flow in that many steps."""


_TRAITS: dict[str, SamplerTraits] = {}


def register_sampler(name: str, options: type[Settings] = NoOptions, **traits: Any) -> Callable[[Builder], Builder]:
    """A decorator for a function of (velocity, x, times, options) that returns the last x.

    It starts from x, noise as (batch, channels, height, width). `times` holds N + 1 floats, from noise to data.

    Args:
        name: What `--sampler` calls it.
        options: The class of its `--sampler-options`.
        **traits: The fields of `SamplerTraits`, such as `families=("DiT",)`.
    """
    add = REGISTRY.register(name, options)

    def register(sampler: Builder) -> Builder:
        add(sampler)
        _TRAITS[name] = SamplerTraits(**traits)
        return sampler

    return register


def traits_of(name: str) -> SamplerTraits:
    REGISTRY[name]  # It raises for an unknown name.
    return _TRAITS[name]


def _steps(config: Any) -> int:
    return config.num_sampling_steps


def _sde_heun_calls(config: Any) -> int:
    return 2 * _steps(config) - (config.last_step != "none" and config.last_step_size > 0)


def _dopri5(velocity: Velocity, x: Tensor, times: Sequence[float], options: SolverConfig) -> Tensor:
    return solve_ode(velocity, x, "dopri5", len(times) - 1, options)


def _sde(velocity: Velocity, x: Tensor, times: Sequence[float], options: SolverConfig, heun: bool) -> Tensor:
    return solve_sde(velocity, x, velocity.noise, heun, len(times) - 1, options)


def _chain(velocity: Velocity, x: Tensor, times: Sequence[float], options: Any, ddim: bool) -> Tensor:
    eta = options.eta if ddim else None
    return sample_chain(velocity.network, x, velocity.noise, len(times) - 1, eta, bool(options.clip_denoised))


def _multistep(velocity: Velocity, x: Tensor, times: Sequence[float], options: Any, name: str) -> Tensor:
    if velocity.family == "SiT":
        return solve_flow(velocity.network, x, name, len(times) - 1, velocity.config)
    return solve_diffusion(velocity.network, x, name, len(times) - 1, bool(options.clip_denoised))


# Our samplers' options have flags of their own, so they are given the whole SamplerConfig, which is a SolverConfig.
_ours = functools.partial(register_sampler, options=SolverConfig, calls=_steps)
_SDE_OPTIONS = ("diffusion_form", "diffusion_norm", "last_step", "last_step_size")
_ours("ddpm", families=("DiT",), reads=("clip_denoised",))(functools.partial(_chain, ddim=False))
_ours("ddim", families=("DiT",), reads=("clip_denoised", "eta"))(functools.partial(_chain, ddim=True))
_ours("heun", calls=lambda config: 2 * _steps(config))(lambda field, x, times, _: take_steps(field, x, times, True))
_ours("euler")(lambda field, x, times, _: take_steps(field, x, times, False))
_ours("dopri5", calls=lambda _: None, reads=("atol", "rtol"))(_dopri5)
_ours("sde", reads=_SDE_OPTIONS)(functools.partial(_sde, heun=False))
_ours("sde_heun", calls=_sde_heun_calls, reads=_SDE_OPTIONS)(functools.partial(_sde, heun=True))
for _name in MULTISTEP:
    _traits: dict[str, Any] = {"families": ("DiT", "SiT"), "reads": ("clip_denoised",), "check": check_multistep}
    _ours(_name, **_traits)(functools.partial(_multistep, name=_name))
