"""The optimiser's settings and schedules. The defaults are the papers', except for the EMA's warm-up."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from vca_gen.runtime.limits import BatchSize, Seed
from vca_gen.runtime.settings import Count, Settings, as_items
from vca_gen.weights.posthoc import TRACKED_WIDTHS, decay_at, exponent_of

Fraction = Annotated[float, Field(ge=0, lt=1)]


class OptimizationConfig(Settings):
    """The settings of the batch, the optimiser, the learning-rate schedule, the EMA, label dropout and flips."""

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
    lr_schedule: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from zero."""
    decay_steps: Count | None = None
    """Where the cosine ends. By default the length that the run was first given."""
    min_lr_ratio: Fraction = 0.1
    """The cosine's floor, as a share of --lr."""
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
    label_dropout: Fraction = 0.1
    """The share of examples trained with no class, which guidance needs."""
    condition_dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of examples trained without their conditions, which --condition-scale needs."""
    flip: bool = True
    """Mirror half of the images."""

    def lr_at(self, step: int) -> float:
        """The learning rate at a step, counted from 0."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.lr_schedule == "constant" or self.decay_steps is None:
            return self.lr
        progress = min(1, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2)

    def ema_decay_at(self, step: int) -> float:
        return min(self.ema_decay, (1 + step) / (10 + step)) if self.ema_warmup else self.ema_decay

    def decays(self) -> dict[str, Callable[[int], float]]:
        """For each average of the weights that the run keeps, its decay at a step."""
        tracked = TRACKED_WIDTHS if self.posthoc_ema else {}
        return {"ema": self.ema_decay_at} | {
            name: partial(decay_at, exponent_of(width)) for name, width in tracked.items()
        }

    def ema_initial_share(self, steps: int) -> float:
        if not self.ema_warmup:
            return self.ema_decay**steps
        # A warmed-up average has forgotten its start long before the hundredth step.
        return math.prod(self.ema_decay_at(step) for step in range(min(steps, 100)))
