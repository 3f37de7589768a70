"""Picks a sampler, and puts classifier-free guidance between it and the network."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator
from torch import Tensor

from vca_gen.diffusion.flow import AnyCase, FlowConfig
from vca_gen.diffusion.flow_solvers import TimedFunction, Velocity, at_unit_noise, sampling_times
from vca_gen.diffusion.objective import FAMILIES
from vca_gen.diffusion.samplers import REGISTRY, SolverConfig, traits_of
from vca_gen.diffusion.trajectory import PLAIN, Trajectory
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.limits import SamplingSteps
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings import Settings, as_items

Network = Callable[..., Tensor]
"""Called as (x, t, labels), and for a flow map also with the time that its step ends at."""
Share = Annotated[float, Field(ge=0, le=1)]
SAMPLERS = {family: objective.samplers for family, objective in FAMILIES.items()}
"""The built-in samplers of each family. The first is the default."""


GUIDANCE = Registry("guidance")


def register_guidance(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a function of (conditional, unconditional, scale, noise_level, options) that returns the guided
    prediction. The two predictions are (batch, channels, height, width). `scale` is `--cfg-scale`, and `noise_level`
    runs from 1, pure noise, to 0. It is not called at a scale of 1 or outside `--guidance-interval`.

    Args:
        name: What `--guidance` calls it.
        options: The class of its `--guidance-options`.
    """
    return GUIDANCE.register(name, options)


@register_guidance("cfg")
def classifier_free(
    conditional: Tensor, unconditional: Tensor, scale: float, _level: float, _options: Settings
) -> Tensor:
    return unconditional + scale * (conditional - unconditional)


class SamplerConfig(SolverConfig):
    """The settings of sampling: the sampler, its steps and the guidance."""

    sampler: str | None = None
    """DiT: ddpm (default) or ddim. SiT: heun (default), euler, dopri5, sde or sde_heun. Both: dpmpp or unipc, in some
    20 steps. A flow map takes flow-map. A plugin may add others."""
    sampler_options: dict[str, Any] = {}
    """The options of a plugin's sampler, as name=value."""
    num_sampling_steps: SamplingSteps = 250
    """The number of solver steps. Heun calls the network twice in each, and dopri5 picks its own number. A flow map
    has a default of its own."""
    cfg_channels: Annotated[Literal["all", "3"], AnyCase] = "all"
    """Guide every channel, or the first three as the original scripts do."""
    guidance: str = "cfg"
    """The rule of guidance, whose strength is --cfg-scale. A plugin may add others."""
    guidance_options: dict[str, Any] = {}
    """That rule's options, as name=value."""
    guidance_interval: Annotated[tuple[Share, Share], BeforeValidator(as_items)] = (0.0, 1.0)
    """Guide only between these noise levels: 0 is clean and 1 is pure noise."""
    internal_guidance: float = Field(1.0, ge=0)
    """For a model with an early head: push away from its output by this factor, within the same call. 1 is none."""
    condition_scale: float = Field(1.0, ge=0)
    """For a model with conditions: push away from its output without them by this factor. 1 is none."""
    eta: Share = 0.0
    """DDIM: how much fresh noise each step adds."""
    clip_denoised: bool | None = None
    """DiT: clamp each estimate of the data to [-1, 1]. By default on for pixels and off for latents."""

    @field_validator("sampler")
    @classmethod
    def _as_registered(cls, name: str | None) -> str | None:
        if not isinstance(name, str) or name in REGISTRY:  # evaluate's settings check a list's items one by one.
            return name
        known = {each.lower().replace("-", "_"): each for each in REGISTRY}
        traits_of(name := known.get(name.lower().replace("-", "_"), name))  # It raises for an unknown one.
        return name

    @field_validator("guidance", mode="before")
    @classmethod
    def _a_rule_and_no_scale(cls, name: Any) -> Any:
        if str(name).replace(".", "").isdecimal():
            raise ValueError("it names a rule. Did you mean --cfg-scale?")
        return GUIDANCE[name] and name

    @field_validator("guidance_interval")
    @classmethod
    def _ordered(cls, interval: tuple[float, float]) -> tuple[float, float]:
        if isinstance(interval, tuple) and interval[0] > interval[1]:
            raise ValueError("the lower level comes first")
        return interval

    def resolved(self, family: str, in_pixels: bool) -> "SamplerConfig":
        """A plain `SamplerConfig` of these settings, checked against the model's family and with defaults filled in."""
        sampler = self.sampler or SAMPLERS[family][0]
        if family not in traits_of(sampler).families:
            raise UserError(f"--sampler {sampler} is not for a {family} model. Use {', '.join(SAMPLERS[family])}.")
        FAMILIES[family].check_sampling_steps(self.num_sampling_steps)
        clip = (in_pixels and FAMILIES[family].clips_pixels) if self.clip_denoised is None else self.clip_denoised
        filled: dict[str, Any] = {"sampler": sampler, "clip_denoised": clip}
        filled["guidance_options"] = GUIDANCE.options_of(self.guidance, self.guidance_options)
        if REGISTRY[sampler][1] is not SolverConfig:
            filled["sampler_options"] = REGISTRY.options_of(sampler, self.sampler_options)
        elif self.sampler_options:
            raise UserError(f"--sampler {sampler} takes its options as flags of their own, not as --sampler-options.")
        return SamplerConfig.parse(self.part(SamplerConfig) | filled)

    def planned_calls(self) -> int | None:
        """Network calls for one batch, where they are known beforehand."""
        return traits_of(self.sampler).calls(self) if self.sampler else self.num_sampling_steps

    def idle_options(self, sampler: str | None) -> list[str]:
        """The names of the options that differ from their defaults, but that `sampler` does not read."""
        of_some = {name for each in REGISTRY for name in traits_of(each).reads}
        return [name for name in self.changed(SamplerConfig) if name in of_some - set(traits_of(str(sampler)).reads)]

    def parts(self) -> list[str]:
        """The registered parts that these settings name, each as `kind name`."""
        return [f"sampler {self.sampler}", f"guidance {self.guidance}"]


def guided(
    network: Network,
    family: str,
    labels: Tensor,
    null_label: int,
    scale: float,
    config: SamplerConfig,
    weak: Network | None = None,
    without_conditions: Network | None = None,
) -> TimedFunction:
    """The network with guidance applied, as a function of x and t.

    Its output is pushed away from the unconditional one, or from a `weak` model's for the same class. Where guidance is
    off, that second output is never computed. `without_conditions` is the network with its conditions dropped, from
    which `condition_scale` pushes away, as in InstructPix2Pix.
    """
    both_labels = torch.cat([labels, torch.full_like(labels, null_label)])
    low, high = config.guidance_interval
    rule, options = GUIDANCE[config.guidance][0], GUIDANCE[config.guidance][1].parse(config.guidance_options)

    def field(x: Tensor, t: float, end: float | None = None) -> Tensor:
        if end is not None:  # A flow map's step, which has its guidance inside.
            return network(x, x.new_full((len(x),), t), labels, x.new_full((len(x),), end))
        noise_level, times = FAMILIES[family].noise_level(t), x.new_full((len(x),), t)
        inside = low - 1e-9 <= noise_level <= high + 1e-9
        count = x.shape[1] if config.cfg_channels == "all" else min(3, x.shape[1])
        classless = None
        if scale == 1 or not inside:
            conditional = network(x, times, labels)
            pushed = conditional[:, :count]
        else:
            if weak:
                conditional, unconditional = (each(x, times, labels) for each in (network, weak))
            else:
                conditional, classless = network(torch.cat([x, x]), times.repeat(2), both_labels).chunk(2)
                unconditional = classless
            pushed = rule(conditional[:, :count], unconditional[:, :count], scale, noise_level, options)
        if inside and without_conditions and config.condition_scale != 1:
            no_class = both_labels[len(x) :]
            classless = network(x, times, no_class) if classless is None else classless
            gain = (classless - without_conditions(x, times, no_class))[:, :count]
            pushed = pushed + (config.condition_scale - 1) * gain
        elif scale == 1 or not inside:
            return conditional
        return torch.cat([pushed, conditional[:, count:]], dim=1)

    return field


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
    assert config.sampler is not None
    sampler, options = REGISTRY[config.sampler]
    own = config if options is SolverConfig else options.parse(config.sampler_options)
    scale = flow.noise_scale
    velocity = Velocity(at_unit_noise(field, scale), flow, draw, family, trajectory)
    data = sampler(velocity, noise, sampling_times(flow, config.num_sampling_steps), own)
    return data if scale == 1 else scale * data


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
