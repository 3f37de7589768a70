"""The registry of samplers. Ours are registered beside their solvers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from vca_gen.diffusion.flow import AsText, FlowConfig
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import Strength

SAMPLERS = Registry("sampler")
DiffusionForm = Literal["constant", "sbdm", "sigma", "linear", "decreasing", "increasing-decreasing"]


@dataclass(frozen=True)
class SamplerTraits:
    """What is known of a sampler before it runs."""

    families: tuple[str, ...] = ("SiT",)
    calls: Callable[[Any], int | None] = lambda _config: None
    """Its network calls for one batch under a `SamplerConfig`, where they are known beforehand."""
    reads: tuple[str, ...] = ()
    """The sampler-specific fields of `SamplerConfig` that it reads."""
    stepwise: bool = False
    """Whether it follows `velocity.trajectory`, which editing and step callbacks need."""
    check: Callable[[FlowConfig, int], None] = lambda _flow, _steps: None
    """Raises where it cannot sample that flow in that many steps."""


def register_sampler(name: str, options: type[Settings] = NoOptions, **traits: Any) -> Callable[[Builder], Builder]:
    """A decorator for a function of (velocity, x, times, options) that returns the last x.

    It starts from x, noise as (batch, channels, height, width). `times` holds N + 1 floats, from noise to data.

    Args:
        name: What `--sampler` calls it.
        options: The class of its `--sampler-options`.
        **traits: The fields of `SamplerTraits`, such as `families=("DiT",)`.
    """
    return SAMPLERS.register(name, options, SamplerTraits(**traits))


class SolverConfig(Settings):
    """The options of the built-in samplers.

    Each is a flag of its own, so these samplers are given the whole `SamplerConfig`, which inherits these fields.
    """

    atol: PositiveFloat = 1e-6
    """dopri5: absolute tolerance."""
    rtol: PositiveFloat = 1e-3
    """dopri5: relative tolerance."""
    diffusion_form: DiffusionForm = "sigma"
    """SDE: the form of the diffusion coefficient."""
    diffusion_norm: Strength = 1.0
    """SDE: the scale of the diffusion coefficient."""
    last_step: Annotated[Literal["mean", "euler", "tweedie", "none"], AsText] = "mean"
    """SDE: the noiseless last step."""
    last_step_size: Annotated[float, Field(ge=0, lt=0.9)] = 0.04
    """SDE: that step's length."""

    @property
    def has_last_step(self) -> bool:
        return self.last_step != "none" and self.last_step_size > 0


def once_a_step(config: Any) -> int:
    """The `calls` of a sampler that calls the network once in each step."""
    return config.num_sampling_steps
