"""Picks a sampler, and puts classifier-free guidance between it and the network."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator
from torch import Tensor

from vca_gen.diffusion.ddpm import DiffusionObjective, sample_chain
from vca_gen.diffusion.flow import AnyCase, FlowConfig
from vca_gen.diffusion.flow_solvers import FlowField, SolverConfig, TimedFunction, solve_ode, solve_sde
from vca_gen.diffusion.multistep import MULTISTEP, solve_diffusion, solve_flow
from vca_gen.diffusion.objective import FAMILIES, has_flow
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.limits import SamplingSteps
from vca_gen.runtime.settings import as_items

Network = Callable[[Tensor, Tensor, Tensor], Tensor]
Sampler = Literal["ddpm", "ddim", "euler", "heun", "dopri5", "sde", "sde_heun", "dpmpp", "unipc"]
Share = Annotated[float, Field(ge=0, le=1)]
SAMPLERS = {family: objective.samplers for family, objective in FAMILIES.items()}
_SAMPLERS_WITH_OPTION: dict[str, tuple[str, ...]] = {
    "eta": ("ddim",),
    "clip_denoised": DiffusionObjective.samplers,
    **dict.fromkeys(("atol", "rtol"), ("dopri5",)),
    **dict.fromkeys(("diffusion_form", "diffusion_norm", "last_step", "last_step_size"), ("sde", "sde_heun")),
}


class SamplerConfig(SolverConfig):
    sampler: Annotated[Sampler, AnyCase] | None = None
    """DiT: ddpm (default) or ddim. SiT: heun (default), euler, dopri5, sde or sde_heun. Both: dpmpp or unipc, in some
    20 steps."""
    num_sampling_steps: SamplingSteps = 250
    """The number of solver steps. Heun calls the network twice in each, and dopri5 picks its own number."""
    cfg_channels: Annotated[Literal["all", "3"], AnyCase] = "all"
    """Guide every channel, or the first three as the original scripts do."""
    guidance_interval: Annotated[tuple[Share, Share], BeforeValidator(as_items)] = (0.0, 1.0)
    """Guide only between these noise levels: 0 is clean and 1 is pure noise."""
    eta: Share = 0.0
    """DDIM: how much fresh noise each step adds."""
    clip_denoised: bool | None = None
    """DiT: clamp each estimate of the data to [-1, 1]. By default on for pixels and off for latents."""

    @field_validator("guidance_interval")
    @classmethod
    def _ordered(cls, interval: tuple[float, float]) -> tuple[float, float]:
        if interval[0] > interval[1]:
            raise ValueError("the lower level comes first")
        return interval

    def resolved(self, family: str, in_pixels: bool) -> "SamplerConfig":
        """These settings alone, checked against the model and with its defaults filled in."""
        sampler = self.sampler or SAMPLERS[family][0]
        if sampler not in SAMPLERS[family]:
            raise UserError(f"--sampler {sampler} is not for a {family} model. Use {', '.join(SAMPLERS[family])}.")
        FAMILIES[family].check_sampling_steps(self.num_sampling_steps)
        clip = (in_pixels and FAMILIES[family].clips_pixels) if self.clip_denoised is None else self.clip_denoised
        filled: dict[str, Any] = {"sampler": sampler, "clip_denoised": clip}
        return SamplerConfig.parse(self.part(SamplerConfig) | filled)

    def planned_calls(self) -> int | None:
        """Network calls for one batch, where they are known beforehand."""
        steps, has_last_step = self.num_sampling_steps, self.last_step != "none" and self.last_step_size > 0
        counts = {"dopri5": None, "heun": 2 * steps, "sde_heun": 2 * steps - has_last_step}
        return counts.get(str(self.sampler), steps)

    def idle_options(self, sampler: Sampler | None) -> list[str]:
        """Those that were changed from their defaults, and that `sampler` does not read."""
        changed = self.changed(SamplerConfig)
        return [name for name, readers in _SAMPLERS_WITH_OPTION.items() if name in changed and sampler not in readers]


def guided(
    network: Network,
    family: str,
    labels: Tensor,
    null_label: int,
    scale: float,
    config: SamplerConfig,
    weak: Network | None = None,
) -> TimedFunction:
    """The network as a function of x and t. It is pushed away from its own output for no class, or from a `weak`
    model's for the same class. Where guidance is off, that other output is never computed."""
    both_labels = torch.cat([labels, torch.full_like(labels, null_label)])
    low, high = config.guidance_interval

    def field(x: Tensor, t: float) -> Tensor:
        noise_level = FAMILIES[family].noise_level(t)
        if scale == 1 or not low - 1e-9 <= noise_level <= high + 1e-9:
            return network(x, x.new_full((len(x),), t), labels)
        if weak:
            conditional, unconditional = (each(x, x.new_full((len(x),), t), labels) for each in (network, weak))
        else:
            conditional, unconditional = network(torch.cat([x, x]), x.new_full((2 * len(x),), t), both_labels).chunk(2)
        count = x.shape[1] if config.cfg_channels == "all" else min(3, x.shape[1])
        pushed = unconditional[:, :count] + scale * (conditional[:, :count] - unconditional[:, :count])
        return torch.cat([pushed, conditional[:, count:]], dim=1)

    return field


def integrate(
    field: TimedFunction,
    noise: Tensor,
    draw: Callable[[], Tensor],
    flow: FlowConfig,
    config: SamplerConfig,
    family: str = "SiT",
) -> Tensor:
    """Carries noise to data with the sampler that `config` names. `family` matters where both have that sampler."""
    assert config.sampler is not None
    steps = config.num_sampling_steps
    if config.sampler in MULTISTEP:
        if has_flow(family):
            return solve_flow(field, noise, config.sampler, steps, flow)
        return solve_diffusion(field, noise, config.sampler, steps, bool(config.clip_denoised))
    if config.sampler in DiffusionObjective.samplers:
        eta = config.eta if config.sampler == "ddim" else None
        return sample_chain(field, noise, draw, steps, eta, bool(config.clip_denoised))
    if config.sampler.startswith("sde"):
        return solve_sde(FlowField(field, flow), noise, draw, config.sampler == "sde_heun", steps, config)
    return solve_ode(FlowField(field, flow), noise, config.sampler, steps, config)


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

    def draw() -> Tensor:
        return torch.randn(noise.shape, generator=generator).to(noise)

    return integrate(network, noise, draw, flow or FlowConfig(), config, family)
