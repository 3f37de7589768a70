"""Optimisers, with their settings and schedules. The defaults are the papers', except for the EMA's warm-up.

Every decision of an optimiser is made on the device, so that a step needs no host sync and can be a CUDA graph.
"""

import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from torch import Tensor, nn

from vca_gen.runtime.devices import is_full_featured
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.settings.base import Settings, as_items, as_list
from vca_gen.runtime.settings.limits import BatchSize, Seed
from vca_gen.weights.posthoc import TRACKED_WIDTHS, decay_at, exponent_of

Fraction = Annotated[float, Field(ge=0, lt=1)]
_FALLING_SHARE = 0.6


class OptimizationConfig(Settings):
    """The settings of the batch, the optimiser, the learning-rate schedule, the EMA, the classes' shares and flips."""

    global_batch_size: BatchSize = 256
    """Images in a step, over all processes."""
    global_seed: Seed = 0
    """Fixes the initial weights, data order, flips, times and noise."""
    lr: PositiveFloat = 1e-4
    """The learning rate."""
    optimizer: Annotated[str, AfterValidator(str.lower)] = "adamw"
    """adamw; muon, which takes the blocks' matrices and leaves the rest to AdamW; or a plugin's."""
    muon_lr_ratio: PositiveFloat = 10.0
    """Muon's learning rate, as a multiple of --lr."""
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    """What follows the warm-up. linear stays level for two fifths of the run and then falls, to the run's end even if
    that is moved later."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from zero."""
    decay_steps: PositiveInt | None = None
    """Where the rate's fall ends. By default at the end of the steps or minutes that the run was first given."""
    min_lr_ratio: Fraction = 0.1
    """Where that fall ends, as a share of --lr."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(as_items)] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the gradient to this norm."""
    ema_decay: Fraction = 0.9999
    """The decay of the weights' moving average."""
    ema_warmup: bool = True
    """Let the decay grow as (1 + step) / (10 + step), so that a short run's average is not its initial weights."""
    posthoc_ema: bool = False
    """Keep snapshots from which an average of any width can be made after the run, by --ema-width."""
    trainable: Annotated[list[str], BeforeValidator(as_list)] = []
    """With --init-from: train only the parameters whose names match one of these shell patterns, such as '*.bias'."""
    balance_classes: bool = False
    """Train on every class equally often, however few pictures it has. A small class is then copied sooner."""
    flip: bool | None = None
    """Mirror half of the images. By default only ImageNet's are, since a mirrored digit or letter is another one."""

    def lr_at(self, step: int) -> float:
        """The learning rate at a step, counted from 0."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.lr_schedule == "constant" or self.decay_steps is None:
            return self.lr
        if self.lr_schedule == "linear":
            left = (self.decay_steps - step) / (_FALLING_SHARE * self.decay_steps)
            return self.lr * min(1, max(self.min_lr_ratio, left))
        progress = min(1, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2)

    def ema_decay_at(self, step: int) -> float:
        return min(self.ema_decay, (1 + step) / (10 + step)) if self.ema_warmup else self.ema_decay

    def decays(self) -> dict[str, Callable[[int], float]]:
        """For each average of the weights that the run keeps, its decay at a step."""
        decays: dict[str, Callable[[int], float]] = {"ema": self.ema_decay_at}
        if self.posthoc_ema:
            decays |= {name: partial(decay_at, exponent_of(width)) for name, width in TRACKED_WIDTHS.items()}
        return decays

    def ema_initial_share(self, steps: int) -> float:
        """How much of the EMA is still the initial weights. One that warms up forgets them within a few steps."""
        return 0.0 if self.ema_warmup else self.ema_decay**steps


def freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
    """Leaves trainable only the parameters that a pattern matches, and raises for a pattern that matches none."""
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for pattern in patterns:
        if not fnmatch.filter(parameters, pattern):
            examples = ", ".join(dict.fromkeys(re.sub(r"\.\d+\..*|\..*", ".*", name) for name in parameters))
            raise UserError(f"--trainable '{pattern}' matches no parameter. The model has {examples}.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(not patterns or any(fnmatch.fnmatchcase(name, each) for each in patterns))


OPTIMIZERS = Registry("optimizer")


class Optimizer:
    """The base class of optimisers. A subclass implements `update` and `state`, and `step` undoes the changes to the
    parameters and the state when the gradient is not finite.

    Args:
        parameters: What is trained, by name.
        settings: The run's settings, such as `betas` and `weight_decay`.
        lr: The learning rate. It is a tensor that the trainer refills before each step, so never read it on the host.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimizationConfig, lr: Tensor) -> None:
        self.parameters, self.settings, self.lr = dict(parameters), settings, lr

    def update(self) -> None:
        """Moves each parameter by its `.grad`, in place."""
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """Every tensor that `update` keeps from step to step, by name. They must all exist from the start."""
        return {}

    def divide_work(self, rank: int, count: int) -> Tensor | None:
        """Splits a costly update among `count` ranks, and returns a (count, size) buffer, or None for no split.

        In each step the trainer then calls `compute_share`, which fills row `rank`, gathers the other rows, and calls
        `step`.
        """
        return None

    def compute_share(self, finite: Tensor, divisor: Tensor | None) -> None:
        """This rank's part of the work that `divide_work` divided. The arguments are those of `step`."""

    def step(self, finite: Tensor, divisor: Tensor | None) -> None:
        """Divides the gradients by `divisor` and updates. If `finite` is false, restores the parameters and state."""
        gradients = [each.grad for each in self.parameters.values() if each.grad is not None]
        if divisor is not None and gradients:
            torch._foreach_div_(gradients, divisor)
        live = [*self.parameters.values(), *self.state().values()]
        before = [tensor.clone() for tensor in live]
        self.update()
        for tensor, old in zip(live, before, strict=True):
            torch.where(finite, tensor, old, out=tensor)


def register_optimizer(name: str) -> Callable[[Builder], Builder]:
    """A decorator for a subclass of `Optimizer`.

    Args:
        name: What `--optimizer` calls it.
    """
    return OPTIMIZERS.register(name, NoOptions)


@register_optimizer("adamw")
class AdamW(Optimizer):
    """PyTorch's fused AdamW, with its state allocated up front so that a checkpoint can be restored in place."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimizationConfig, lr: Tensor) -> None:
        super().__init__(parameters, settings, lr)
        self._fused = torch.optim.AdamW(
            [{"params": list(parameters.values())}],  # As a group, it may be empty.
            lr,
            settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=lr.is_cuda,
        )
        for parameter in parameters.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._fused.state[parameter] = {"step": torch.zeros_like(lr), **moments}

    def state(self) -> dict[str, Tensor]:
        kept = self._fused.state
        return {f"{name}.{key}": tensor for name, each in self.parameters.items() for key, tensor in kept[each].items()}

    def update(self) -> None:
        self._fused.step()

    def step(self, finite: Tensor, divisor: Tensor | None) -> None:
        """The fused kernel itself divides by `grad_scale`, and does nothing where `found_inf` is set. That of MPS is
        not relied on for either."""
        if is_full_featured(self.lr.device):
            vars(self._fused).update(found_inf=(~finite).float(), grad_scale=divisor)
            self.update()
        else:
            super().step(finite, divisor)
