"""Flow maps, which draw in one or two network calls (Geng et al.'s MeanFlow and improved MeanFlow).

A flow map u(x, t, r) is the mean velocity from time t to r. It obeys u = v + (r - t) D, where v is the velocity and D
is the derivative of u along the flow. Training regresses u on that right side, with guidance folded into v.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from vca_gen.diffusion.families import ObjectiveSite, register_objective
from vca_gen.diffusion.flow import FlowObjective, shifted
from vca_gen.diffusion.objective import Batch
from vca_gen.diffusion.samplers import once_a_step, register_sampler
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.forward_mode import forward_derivative
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.settings.limits import SamplingSteps

FLOW_MAP = "flow-map"
BARE_FLOW_MAP = {"objective": FLOW_MAP, "sampling": {"sampler": FLOW_MAP, "num_sampling_steps": 2, "cfg_scale": 1}}
"""The card's fields for a flow map whose weights come without one."""
_LEAST_ERROR = 0.01


class FlowMapOptions(Settings):
    """The options of --objective flow-map."""

    cfg_scale: float = Field(1.0, ge=1)
    """The guidance that is folded into the model. It cannot be changed when sampling."""
    guidance_from: float = Field(0.0, ge=0, le=1)
    """Guide only from this time on, where 0 is pure noise."""
    start_mean: float = -0.4
    """The mean logit of an interval's start."""
    end_mean: float = 1.2
    """The mean logit of its end."""
    weight_power: float = Field(1.0, ge=0, le=1)
    """Each example's squared error is divided by this power of itself, which tames the large ones."""
    steps: SamplingSteps = 2
    """The network calls that sampling takes by default."""


def require_repeatable(model: torch.nn.Module) -> None:
    """Raises for layers under which the derivative's pass would not see the function that is being trained."""
    for name, layer in model.named_modules():
        drops = isinstance(layer, torch.nn.modules.dropout._DropoutNd) and layer.p > 0
        if drops or isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            raise UserError(f"--objective {FLOW_MAP} cannot train a model with {type(layer).__name__}, as in {name}.")


def _by_example(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def derivative_along_flow(
    flow_map: Callable[[Tensor, Tensor], Tensor], x: Tensor, t: Tensor, velocity: Tensor
) -> Tensor:
    """The total derivative of `flow_map(x, t)` in t as x moves at `velocity`. It is exact, and carries no gradient."""
    return forward_derivative(flow_map, (x, t), (velocity, torch.ones_like(t))).float()


@register_objective(FLOW_MAP, FlowMapOptions)
class FlowMapObjective(FlowObjective):
    """The MeanFlow objective. Every other example trains on an interval, and the rest on the plain velocity (r = t)."""

    model_fields = {"flow_map": True}

    def __init__(self, site: ObjectiveSite, options: FlowMapOptions) -> None:
        super().__init__(site.flow)
        if (site.flow.path_type, site.flow.prediction) != ("linear", "velocity"):
            raise UserError(f"--objective {FLOW_MAP} needs --path-type linear and --prediction velocity.")
        self.options, self.no_class = options, site.num_classes

    def sampling(self) -> dict[str, Any]:
        return {"sampler": FLOW_MAP, "num_sampling_steps": self.options.steps, "cfg_scale": self.options.cfg_scale}

    def draw(self, size: int, generator: torch.Generator | None, step: int) -> dict[str, Tensor]:
        means = torch.tensor([self.options.start_mean, self.options.end_mean])
        ends = shifted((means + torch.randn(size, 2, generator=generator)).sigmoid(), self.config.time_shift)
        return {"interval": ends.sort().values, "has_interval": (torch.arange(size) + step) % 2 == 0}

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        options, labels, has_interval = self.options, batch.labels, batch.extras["has_interval"]
        t, end = (torch.where(has_interval, each, batch.t) for each in batch.extras["interval"].unbind(1))
        x = self.noised(batch.data, batch.noise, t)
        # Any contiguous slice of a batch has at most this many intervals, and a fixed count keeps the step one graph.
        rows = has_interval.int().argsort(descending=True, stable=True)[: (len(x) + 1) // 2]
        on_rows = functools.partial(model, rows=rows) if batch.inputs else model
        with torch.no_grad():
            own_velocity = on_rows(x[rows], t[rows], labels[rows], end=t[rows]).float()
            if options.cfg_scale != 1:  # Before the pass that is trained, so that its activations are not yet held.
                unconditional = model(x, t, torch.full_like(labels, self.no_class), end=t).float()
        # Along the model's own velocity, which is far less noisy than one example's.
        derivative = derivative_along_flow(
            lambda state, time: on_rows(state, time, labels[rows], end=end[rows]), x[rows], t[rows], own_velocity
        )
        output = model(x, t, labels, end=end).float()
        target = (batch.data - batch.noise).index_add(0, rows, _by_example(end - t)[rows] * derivative)
        if options.cfg_scale != 1:
            conditional = output.detach().index_copy(0, rows, own_velocity)
            is_guided = (t >= options.guidance_from) & (labels != self.no_class)
            strength = (1 - 1 / options.cfg_scale) * is_guided
            target = target + _by_example(strength) * (conditional - unconditional)
        error = (output - target).square().mean((1, 2, 3))
        weight = (error.detach() + _LEAST_ERROR / output[0].numel()) ** -options.weight_power
        return {"loss": weight * error, "error": error}


@register_sampler(FLOW_MAP, stepwise=True, calls=once_a_step)
def jump(velocity: Any, x: Tensor, times: Sequence[float], _options: Settings) -> Tensor:
    """Samples a flow map, with one network call for each step."""
    x, times = velocity.trajectory.begin(x, times)
    for now, then in itertools.pairwise(times):
        x = velocity.trajectory.after_step(x + (then - now) * velocity.network(x, now, then), then)
    return x
