"""Optimisers whose every decision is made on the device, so that a step needs no host sync and can be a CUDA graph."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.training.optimization import OptimizationConfig

OPTIMIZERS = Registry("optimizer")


class Optimizer:
    """The base class of optimisers. A subclass implements `update` and `state`, and `step` undoes the changes to the
    parameters and the state when the gradient is not finite.

    Args:
        parameters: What is trained, by name.
        recipe: The run's settings, such as `betas` and `weight_decay`.
        lr: The learning rate. It is a tensor that the trainer refills before each step, so never read it on the host.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], recipe: OptimizationConfig, lr: Tensor) -> None:
        self.parameters, self.recipe, self.lr = dict(parameters), recipe, lr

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
        if divisor is not None:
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

    def __init__(self, parameters: Mapping[str, nn.Parameter], recipe: OptimizationConfig, lr: Tensor) -> None:
        super().__init__(parameters, recipe, lr)
        self._fused = torch.optim.AdamW(
            parameters.values(), lr, recipe.betas, weight_decay=recipe.weight_decay, fused=True, capturable=lr.is_cuda
        )
        for parameter in parameters.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._fused.state[parameter] = {"step": torch.zeros_like(lr), **moments}

    def state(self) -> dict[str, Tensor]:
        kept = self._fused.state
        return {f"{name}.{key}": tensor for name, each in self.parameters.items() for key, tensor in kept[each].items()}

    def step(self, finite: Tensor, divisor: Tensor | None) -> None:
        """The fused kernel itself divides by `grad_scale`, and does nothing where `found_inf` is set."""
        vars(self._fused).update(found_inf=(~finite).float(), grad_scale=divisor)
        self._fused.step()
