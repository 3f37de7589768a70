"""The settings of sampling, and the call of the sampler that they name."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import field_validator
from torch import Tensor

from vca_gen.diffusion.ddpm import respace
from vca_gen.diffusion.families import FAMILIES
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_solvers import PLAIN, TimedFunction, Trajectory, Velocity, at_unit_noise, sampling_times
from vca_gen.diffusion.guidance import GUIDANCE, GuidanceConfig, Share
from vca_gen.diffusion.samplers import SAMPLERS, SamplerTraits, SolverConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.limits import SamplingSteps
from vca_gen.runtime.settings.names import respelt


class SamplerConfig(GuidanceConfig, SolverConfig):
    """The settings of sampling: the sampler, its steps and the guidance."""

    sampler: str | None = None
    """Either family: dpmpp (default), unipc. DiT: ddpm or ddim. SiT: heun, euler, heun_euler, dopri5, sde or sde_heun.
    A model may bring its own default. A plugin may add others."""
    sampler_options: dict[str, Any] = {}
    """The options of a plugin's sampler, as name=value."""
    num_sampling_steps: SamplingSteps = 250
    """The number of solver steps. The default sampler takes 25, and a model may bring its own number. Heun calls the
    network twice in each, and dopri5 picks its own number."""
    eta: Share = 0.0
    """DDIM: how much fresh noise each step adds."""
    clip_denoised: bool | None = None
    """DiT: clamp each estimate of the data to [-1, 1]. By default on for pixels and off for latents."""

    @field_validator("sampler")
    @classmethod
    def _as_registered(cls, name: str | None) -> str | None:
        if not isinstance(name, str):  # evaluate's settings check a list's items one by one.
            return name
        return SAMPLERS.require(respelt(name, SAMPLERS))

    @property
    def traits(self) -> SamplerTraits:
        return SAMPLERS[str(self.sampler)].traits

    def resolved(self, family: str, in_pixels: bool) -> "SamplerConfig":
        """A plain `SamplerConfig` of these settings, checked against the model's family and with defaults filled in."""
        usual = FAMILIES[family].samplers
        name = self.sampler or usual[0]
        if family not in SAMPLERS[name].traits.families:
            raise UserError(f"--sampler {name} is not for a {family} model. Use {', '.join(usual)}.")
        if family == "DiT":
            respace(self.num_sampling_steps)  # It raises for a count that the chain does not allow.
        filled: dict[str, Any] = {
            "sampler": name,
            "guidance_options": GUIDANCE[self.guidance].with_defaults(self.guidance_options),
        }
        if self.clip_denoised is None:
            filled["clip_denoised"] = in_pixels and family == "DiT"
        if SAMPLERS[name].options is not SolverConfig:
            filled["sampler_options"] = SAMPLERS[name].with_defaults(self.sampler_options)
        elif self.sampler_options:
            raise UserError(f"--sampler {name} takes its options as flags of their own, not as --sampler-options.")
        return self.section(SamplerConfig).replace(**filled)

    def idle_options(self) -> list[str]:
        """The names of the options that only other samplers read."""
        return sorted({name for part in SAMPLERS.values() for name in part.traits.reads} - set(self.traits.reads))

    def parts(self) -> list[str]:
        """The registered parts that these settings name, each as `kind name`."""
        return [f"sampler {self.sampler}", f"guidance {self.guidance}"]


def integrate(
    field: TimedFunction,
    noise: Tensor,
    draw: Callable[[], Tensor],
    flow: FlowConfig,
    config: SamplerConfig,
    family: str = "SiT",
    trajectory: Trajectory = PLAIN,
) -> Tensor:
    """Carries noise to data with the sampler that `config` names. `family` matters where both have that sampler."""
    sampler = SAMPLERS[str(config.sampler)]
    options = config if sampler.options is SolverConfig else sampler.options.parse(config.sampler_options)
    velocity = Velocity(at_unit_noise(field, flow.noise_scale), flow, draw, family, trajectory)
    return flow.noise_scale * sampler.build(velocity, noise, sampling_times(flow, config.num_sampling_steps), options)


@torch.no_grad()
def solve(
    network: TimedFunction, noise: Tensor, sampler: str, steps: int = 250, flow: FlowConfig | None = None,
    generator: torch.Generator | None = None, family: str = "SiT", **options: Any,
) -> Tensor:  # fmt: skip
    """Carries noise to data under any function, with no model class, guidance or VAE around it.

    Args:
        network: Takes the batch and one time. Under `ddpm` and `ddim` it gives DiT's output, and else SiT's.
        noise: The start, as (batch, channels, height, width).
        sampler: Any name that `--sampler` takes.
        steps: The number of solver steps.
        flow: What a SiT's output means. By default the velocity on a linear path.
        generator: A CPU generator, for the noise that a stochastic sampler adds.
        family: Whose output it is, under `dpmpp` and `unipc`.
        **options: The sampler's own, such as `eta` or `diffusion_form`.
    """
    config = SamplerConfig.parse({"sampler": sampler, "num_sampling_steps": steps} | options)
    config.refuse_idle(config.idle_options(), f"on --sampler {config.sampler}")

    def draw() -> Tensor:
        return torch.randn(noise.shape, generator=generator).to(noise)

    return integrate(network, noise, draw, flow or FlowConfig(), config, family)
