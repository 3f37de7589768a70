"""One training step: the objective, its gradients, the optimiser and the averages. It can be one CUDA graph."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.models.backbone import Backbone
from vca_gen.models.network import TRANSFORMER
from vca_gen.ops.backend import describe_backend, set_backend
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import DTYPES, computing_in, tf32
from vca_gen.runtime.seeds import derive_seed
from vca_gen.training import muon  # noqa: F401 (registers it)
from vca_gen.training.distributed import Ranks, keeps_state
from vca_gen.training.ema import Averages
from vca_gen.training.guard import Guard
from vca_gen.training.optimization import OptimizationConfig
from vca_gen.training.optimizers import OPTIMIZERS
from vca_gen.training.speed import SpeedConfig

_MOST_LOSSES = 16


def _conditioned(model: nn.Module, batch: Batch) -> Callable[..., Tensor]:
    return functools.partial(model, conditions=conditions) if (conditions := batch.conditions) else model


def example_losses(model: nn.Module, objective: Objective, batch: Batch, speed: SpeedConfig) -> Tensor:
    with computing_in(speed.precision, batch.data.device):
        return objective(_conditioned(model, batch), batch)["loss"]


class _Forward(nn.Module):
    """The model and the objective as one module, so that DDP sees one forward pass and the parameters of both."""

    def __init__(self, model: Backbone, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses, rows = self.objective(_conditioned(self.model, batch), batch), (len(batch.data),)
        whole = isinstance(losses, dict) and "loss" in losses and len(losses) <= _MOST_LOSSES
        if not whole or any(getattr(each, "shape", None) != rows for each in losses.values()):
            raise UserError(
                f"{type(self.objective).__name__} must return a dict of up to {_MOST_LOSSES} losses, one of them named "
                "'loss', each with one value an example."
            )
        # DDP waits for a gradient of every parameter, so one that the objective leaves idle gets one of zero.
        idle = sum(each.flatten()[0] * 0 for each in self.objective.parameters() if each.requires_grad)
        return losses | {"loss": losses["loss"] + idle} if isinstance(idle, Tensor) else losses


class TrainStep:
    """One training step: the losses and gradients, the optimiser's update and the moving averages.

    `distribute` wraps a module in DDP, and is given when there are several processes. `speed` must be resolved, and
    `tiles` names the kernels that the self-check chose. With `as_if_distributed`, one process takes the step in the
    stages that several would, so that the self-check can try them.
    """

    def __init__(
        self,
        model: Backbone,
        objective: Objective,
        recipe: OptimizationConfig,
        speed: SpeedConfig,
        distribute: Callable[[nn.Module], nn.Module] | None = None,
        tiles: Mapping[str, str] | None = None,
        as_if_distributed: bool = False,
    ) -> None:
        device = model.device
        self.model, self.objective, self.recipe, self.speed = model.train(), objective.to(device).train(), recipe, speed
        set_backend(model, speed.backend, tiles)
        self.backend = describe_backend(model, device, DTYPES[speed.precision])
        self.averages = Averages(model, recipe.decays(), compiled=bool(speed.compile))
        self.ema = self.averages["ema"]
        self.guard = Guard(device, scales_loss=speed.precision == "fp16")
        self._ranks, shares = Ranks(joined=distribute is not None), distribute is not None or as_if_distributed
        self._finite, self._divisor = torch.ones((), dtype=torch.bool, device=device), torch.ones((), device=device)
        self._lr, self.grad_norm = (torch.zeros((), device=device) for _ in range(2))
        self._losses = torch.zeros(_MOST_LOSSES, device=device)
        self.loss_names = ["loss"]
        self.loss_totals = torch.zeros(_MOST_LOSSES + 1, dtype=torch.float64, device=device)
        """This process's totals since the loop last cleared them: [`loss`, count of finite steps, other losses...]."""

        named = [*model.named_parameters(), *objective.named_parameters("objective")]
        self._trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        self.optimizer = OPTIMIZERS[recipe.optimizer][0](self._trained, recipe, self._lr)
        self._optimizer_shares = self.optimizer.divide_work(self._ranks.rank, self._ranks.count) if shares else None
        objective.prepare_frozen(device, speed.precision, bool(speed.compile))

        model.activation_checkpointing = speed.activation_checkpointing
        if speed.compile:
            model.compile_blocks()
        forward = _Forward(model, objective)
        self._forward = distribute(forward) if distribute and not speed.cuda_graph else forward
        self._extras: list[str] | None = None
        self._runners: dict[tuple[int, ...], Callable[..., None]] = {}
        self._buffers = forward.buffers if shares and keeps_state(forward) else tuple
        self._splits_graph = bool(speed.cuda_graph and shares)
        if self._splits_graph:
            self._shared = torch.zeros(sum(parameter.numel() for parameter in self._trained.values()), device=device)

    def _new_runner(self) -> Callable[..., None]:
        if self._splits_graph:
            return self._graphs_around_collectives()
        return Graphed(self._whole_step) if self.speed.cuda_graph else self._whole_step

    @property
    def window(self) -> Tensor:
        """The first release's name for the start of `loss_totals`."""
        return self.loss_totals[:2]

    def __call__(self, step: int, batch: Batch) -> None:
        self._lr.fill_(self.recipe.lr_at(step))
        self.averages.prepare(step)
        if self._extras != list(batch.extras):
            # Different extras, as when routing or alignment ends, mean different work, which needs a new CUDA graph.
            self._extras, self._runners = list(batch.extras), {}
        if (shape := tuple(batch.data.shape[1:])) not in self._runners:  # And so does each bucket's shape.
            self._runners[shape] = self._new_runner()
        with self._seeded(step):
            self._runners[shape](*batch, *batch.extras.values())
        self._ranks.copy_from_first(self._buffers())

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Seeds torch's global generator by the step and rank, so that a resumed run is exact even if a plugin's
        backbone draws from it, as dropout does. Our transformer draws nothing, and skips this."""
        if self.model.config.backbone == TRANSFORMER:
            yield
            return
        with torch.random.fork_rng(devices=[self._lr.device] * self._lr.is_cuda):
            torch.manual_seed(derive_seed(self.recipe.global_seed, "backbone", step, self._ranks.rank))
            yield

    def _whole_step(self, *tensors: Tensor) -> None:
        self._accumulate(*tensors)
        self._begin_update()
        if self._optimizer_shares is not None:
            self._ranks.gather_rows(self._optimizer_shares)
        self._finish_update()

    def _graphs_around_collectives(self) -> Callable[..., None]:
        """Builds a step of CUDA graphs with the collectives left between them, so one GPU can test all they hold."""
        device, optimizer_shares = self._lr.device, self._optimizer_shares

        def update() -> None:
            self._begin_update()
            self._finish_update()

        stages: list[Callable[[], None]]
        if optimizer_shares is None:
            stages = [Graphed(update, device)]
        else:
            gather = functools.partial(self._ranks.gather_rows, optimizer_shares)
            stages = [Graphed(self._begin_update, device), gather, Graphed(self._finish_update, device)]
        compute_gradients = Graphed(self._pack_gradients)

        def run(*tensors: Tensor) -> None:
            compute_gradients(*tensors)
            self._ranks.add_up(self._shared)
            for stage in stages:
                stage()

        return run

    def _pack_gradients(self, *tensors: Tensor) -> None:
        self._accumulate(*tensors)
        parameters = list(self._trained.values())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        torch.cat([gradient.flatten() for gradient in gradients], out=self._shared).div_(self._ranks.count)
        for parameter, slot in zip(parameters, self._shared.split([each.numel() for each in parameters]), strict=True):
            parameter.grad = slot.view_as(parameter)

    def _accumulate(self, data: Tensor, noise: Tensor, t: Tensor, labels: Tensor, *extras: Tensor) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
        self._losses.zero_()
        batch = Batch(data, noise, t, labels, dict(zip(self._extras or [], extras, strict=True)))
        pieces = batch.split(self.speed.micro_batch_size or len(data))
        # Scale by the global batch, since the ranks' gradients are averaged afterwards and their slices may be unequal.
        share = self._ranks.count / self.recipe.global_batch_size
        for piece in pieces:
            with nullcontext() if piece is pieces[-1] else getattr(self._forward, "no_sync", nullcontext)():
                with computing_in(self.speed.precision, data.device):
                    losses = self._forward(piece)
                self.loss_names = ["loss", *sorted(losses.keys() - {"loss"})]
                sums = [losses[name].float().sum() * share for name in self.loss_names]
                with tf32(self.speed.precision != "fp32"):
                    (sums[0] * self.guard.loss_scale).backward()
            self._losses[: len(sums)] += torch.stack(sums).detach()

    @torch.no_grad()
    def _begin_update(self) -> None:
        """Computes the gradient's norm, its finiteness and the divisor that unscales and clips it. Every rank holds the
        same gradient by now, so all skip a bad step together."""
        scale, limit = self.guard.loss_scale, self.recipe.max_grad_norm
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        norm = self.grad_norm.copy_(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale)
        self._finite.copy_(norm.isfinite())
        self._divisor.copy_(scale * (norm / limit).clamp(min=1) if limit else scale)
        if self._optimizer_shares is not None:
            self.optimizer.compute_share(*self._finite_and_divisor())

    def _finite_and_divisor(self) -> tuple[Tensor, Tensor | None]:
        return self._finite, self._divisor if self.recipe.max_grad_norm or self.guard.scales_loss else None

    @torch.no_grad()
    def _finish_update(self) -> None:
        finite = self._finite
        self.optimizer.step(*self._finite_and_divisor())
        self.averages.follow(finite)
        losses = torch.where(finite, self._losses, 0)
        self.loss_totals += torch.cat([losses[:1], finite[None], losses[1:]])
        self.guard.record(finite)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors of the training state, by group, for a checkpoint to save or to restore in place."""
        averages = {name: average.current().state_dict() for name, average in self.averages.items()}
        groups = {"raw": self.model.state_dict(), **averages, "optimizer": self.optimizer.state()}
        own = self.objective.state_dict()
        return groups | {"guard": self.guard.state()} | ({"objective": own} if own else {})
