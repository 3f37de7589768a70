"""One optimiser step: forward, backward, AdamW and the EMA, with no host sync, so that it can be one CUDA graph."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vca_gen.diffusion.objective import Objective
from vca_gen.models.backbone import Backbone
from vca_gen.ops.backend import describe_backend, set_backend
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import DTYPES, computing_in, tf32
from vca_gen.training.ema import MovingAverage
from vca_gen.training.guard import Guard
from vca_gen.training.recipe import Recipe
from vca_gen.training.speed import SpeedConfig


class Batch(NamedTuple):
    """One process's slice of a step."""

    data: Tensor
    noise: Tensor
    t: Tensor
    labels: Tensor


def example_losses(model: nn.Module, objective: Objective, batch: Batch, speed: SpeedConfig) -> Tensor:
    data, noise, t, labels = batch
    noised = objective.noised(data, noise, t)
    with computing_in(speed.precision, data.device):
        output = model(noised, t, labels)
    return objective.loss(output.float(), data, noise, t)


class TrainStep:
    """`distribute` wraps the model in DDP, and is given when there are several processes. `speed` must be resolved,
    and `tiles` names the kernels that the self-check chose."""

    def __init__(
        self,
        model: Backbone,
        objective: Objective,
        recipe: Recipe,
        speed: SpeedConfig,
        distribute: Callable[[nn.Module], nn.Module] | None = None,
        tiles: Mapping[str, str] | None = None,
    ) -> None:
        self.model, self.objective, self.recipe, self.speed = model.train(), objective, recipe, speed
        device = model.pos_embed.device
        set_backend(model, speed.backend, tiles)
        self.backend = describe_backend(model, device, DTYPES[speed.precision])
        self.ema = MovingAverage(model, compiled=bool(speed.compile))
        self.guard = Guard(device, scales_loss=speed.precision == "fp16")
        self._ranks = dist.get_world_size() if distribute else 1
        self._lr, self._ema_share, self._loss, self.grad_norm = (torch.zeros((), device=device) for _ in range(4))
        self.window = torch.zeros(2, dtype=torch.float64, device=device)
        """This process's sum of losses, and their count, since the loop last cleared it."""

        self._trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trained.values(), self._lr, recipe.betas, weight_decay=recipe.weight_decay,
            fused=True, capturable=device.type == "cuda",
        )  # fmt: skip
        for parameter in self._trained.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}

        model.activation_checkpointing = speed.activation_checkpointing
        if speed.compile:
            model.compile_blocks()
        self._network = distribute(model) if distribute and not speed.cuda_graph else model
        self._run: Callable[..., None] = self._whole_step
        if speed.cuda_graph and distribute:
            self._shared = torch.zeros(sum(parameter.numel() for parameter in self._trained.values()), device=device)
            self._halves = Graphed(self._pack_gradients), Graphed(self._update)
            self._run = self._step_around_all_reduce
        elif speed.cuda_graph:
            self._run = Graphed(self._whole_step)

    def __call__(self, step: int, batch: Batch) -> None:
        self._lr.fill_(self.recipe.lr_at(step))
        self._ema_share.fill_(1 - self.recipe.ema_decay_at(step))
        self._run(*batch)

    def _whole_step(self, *batch: Tensor) -> None:
        self._accumulate(Batch(*batch))
        self._update()

    def _step_around_all_reduce(self, *batch: Tensor) -> None:
        """The collective stays outside both graphs, so they hold nothing that one GPU cannot test."""
        self._halves[0](*batch)
        dist.all_reduce(self._shared)
        self._halves[1]()

    def _pack_gradients(self, *batch: Tensor) -> None:
        self._accumulate(Batch(*batch))
        parameters = list(self._trained.values())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        torch.cat([gradient.flatten() for gradient in gradients], out=self._shared).div_(self._ranks)
        for parameter, slot in zip(parameters, self._shared.split([each.numel() for each in parameters]), strict=True):
            parameter.grad = slot.view_as(parameter)

    def _accumulate(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        self._loss.zero_()
        size = self.speed.micro_batch_size or len(batch.data)
        pieces = list(zip(*(tensor.split(size) for tensor in batch), strict=True))
        for piece in pieces:
            last = piece is pieces[-1]
            with nullcontext() if last else getattr(self._network, "no_sync", nullcontext)():
                # Ranks are averaged afterwards, and their slices need not be equal.
                losses = example_losses(self._network, self.objective, Batch(*piece), self.speed)
                loss = losses.sum() * (self._ranks / self.recipe.global_batch_size)
                with tf32(self.speed.precision != "fp32"):
                    (loss * self.guard.loss_scale).backward()
            self._loss += loss.detach()

    @torch.no_grad()
    def _update(self) -> None:
        """Every rank holds the same gradient by now, so all skip a bad step together."""
        guard, limit = self.guard, self.recipe.max_grad_norm
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / guard.loss_scale
        finite = norm.isfinite()
        # Fused AdamW divides by grad_scale, and does nothing at all where found_inf is set.
        divisor = guard.loss_scale * (norm / limit).clamp(min=1) if limit else guard.loss_scale
        vars(self._optimizer).update(
            found_inf=(~finite).float(), grad_scale=divisor if limit or guard.scales_loss else None
        )
        self._optimizer.step()
        self.ema.update(self._ema_share * finite)
        self.window += torch.stack([torch.where(finite, self._loss, 0), finite])
        self.grad_norm.copy_(norm)
        guard.record(finite)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Live tensors, by group: save them, or copy into them."""
        moments = {
            f"{name}.{key}": tensor
            for name, parameter in self._trained.items()
            for key, tensor in self._optimizer.state[parameter].items()
        }
        weights = {"raw": self.model.state_dict(), "ema": self.ema.current().state_dict()}
        return weights | {"optimizer": moments, "guard": self.guard.state()}
