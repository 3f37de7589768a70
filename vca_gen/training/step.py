"""One training step: the loss, its gradients, the optimiser and the averages. It can be one CUDA graph."""

import functools
from collections.abc import Callable
from contextlib import nullcontext

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from vca_gen.attention.backend import describe_backend, set_backend
from vca_gen.diffusion.objective import Batch
from vca_gen.models.config import TRANSFORMER
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.devices import DTYPES, Precision, computing_in, resolve_precision, tf32, widest_float
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import derive_seed
from vca_gen.runtime.selfcheck.speedups import SpeedupConfig, Speedups
from vca_gen.training.averages import MovingAverage
from vca_gen.training.distributed import distribute, keeps_state
from vca_gen.training.loss import MOST_LOSSES, Loss
from vca_gen.training.optimizers import OPTIMIZERS, OptimizationConfig, freeze_all_but

_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000


class SpeedConfig(SpeedupConfig):
    """How a step is computed. None of this changes anything but rounding, so all of it may change on resuming."""

    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU, or accelerate's --mixed_precision. fp16 scales the loss."""
    micro_batch_size: PositiveInt | None = None
    """The most images a process takes at a time. Gradients add up to the global batch."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""


class LossScaler:
    """Adjusts fp16's dynamic loss scale, and in any format counts the steps skipped for a non-finite gradient."""

    def __init__(self, device: torch.device, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self.loss_scale = torch.tensor(_FIRST_SCALE if scales_loss else 1.0, device=device)
        self.skipped, self.streak, self._clean_steps = (torch.tensor(0, device=device) for _ in range(3))

    def record(self, finite: Tensor) -> None:
        self.skipped += ~finite
        # An overflow that a smaller loss scale can still fix is routine, so it does not count towards stopping.
        self.streak.copy_(torch.where(finite, 0, self.streak + (self.loss_scale <= 1)))
        if self.scales_loss:
            self._clean_steps.copy_(torch.where(finite, self._clean_steps + 1, 0))
            growth = torch.where(self._clean_steps % _GROWTH_INTERVAL == 0, 2.0, 1.0)
            self.loss_scale.mul_(torch.where(finite, growth, 0.5)).clamp_(min=1)

    def state(self) -> dict[str, Tensor]:
        scaling = {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps} if self.scales_loss else {}
        return {"skipped": self.skipped, "streak": self.streak} | scaling


class _Forward(nn.Module):
    """The model and the loss as one module, so that DDP sees one forward pass and the parameters of both."""

    def __init__(self, model: Backbone, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(self.model, batch)


class TrainStep:
    """One training step: the losses and gradients, the optimiser's update and the moving averages.

    `ranks` is given where the step is shared between processes. With a process that works alone, it takes the same
    stages without their collectives, which is how the self-check tries them. `lr_at` gives a step's learning rate,
    where a run's schedule decides that.
    """

    def __init__(
        self,
        model: Backbone,
        loss: Loss,
        settings: OptimizationConfig,
        speed: SpeedConfig,
        speedups: Speedups,
        ranks: Processes | None = None,
        lr_at: Callable[[int], float] | None = None,
    ) -> None:
        device = model.device
        self.model, self.loss, self.settings, self.speedups = model.train(), loss.to(device).train(), settings, speedups
        self.precision, self._micro_batch_size = resolve_precision(speed.precision, device), speed.micro_batch_size
        self._ranks, self._lr_at = ranks or Processes(device), lr_at or settings.lr_at
        freeze_all_but(model, settings.trainable)
        set_backend(model, speedups.backend, speedups.tiles)
        self.backend = describe_backend(model, device, DTYPES[self.precision])
        self.averages = {
            name: MovingAverage(model, decay, speedups.compile) for name, decay in settings.decays().items()
        }
        self.ema = self.averages["ema"]
        self.scaler = LossScaler(device, scales_loss=self.precision == "fp16")
        self._finite = torch.ones((), dtype=torch.bool, device=device)
        self._divisor = torch.ones((), device=device) if settings.max_grad_norm or self.scaler.scales_loss else None
        self._lr, self.grad_norm = (torch.zeros((), device=device) for _ in range(2))
        self._losses = torch.zeros(MOST_LOSSES, device=device)
        self.loss_names = ["loss"]
        self.loss_totals = torch.zeros(MOST_LOSSES + 1, dtype=widest_float(device), device=device)
        """This process's totals since the loop last cleared them: [`loss`, count of finite steps, other losses...]."""

        named = dict(model.named_parameters())
        named |= {f"objective.{name}": each for name, each in loss.by_stored_name(nn.Module.named_parameters).items()}
        self._trained = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        self.optimizer = OPTIMIZERS[settings.optimizer].build(self._trained, settings, self._lr)
        self._optimizer_shares = self.optimizer.divide_work(ranks.rank, ranks.count) if ranks else None

        for term in loss.terms:
            term.prepare(device, self.precision, speedups.compile)
        model.activation_checkpointing = speed.activation_checkpointing
        if speedups.compile:
            model.compile_blocks()
        forward = _Forward(model, loss)
        uses_ddp = self._ranks.is_joined and not speedups.cuda_graph
        self._forward = distribute(forward, device) if uses_ddp else forward
        self._synced_module = forward if ranks and keeps_state(forward) else None
        self._splits_graph = bool(ranks and speedups.cuda_graph)
        if self._splits_graph:
            self._shared = torch.zeros(sum(parameter.numel() for parameter in self._trained.values()), device=device)
        self._extras: list[str] = []
        self._runners: dict[tuple[int, ...], Callable[..., None]] = {}

    def _runner_for(self, batch: Batch) -> Callable[..., None]:
        """The function that takes a step on the batch's tensors. Each shape needs CUDA graphs of its own, and so do
        other extras, as when a recipe ends. The graphs of the old extras are then freed."""
        if not self.speedups.cuda_graph:
            return self._whole_step
        if self._extras != list(batch.extras):
            self._extras, self._runners = list(batch.extras), {}
        shape = tuple(batch.data.shape[1:])
        if shape not in self._runners:
            self._runners[shape] = (
                self._graphs_around_collectives() if self._splits_graph else Graphed(self._whole_step)
            )
        return self._runners[shape]

    def __call__(self, step: int, batch: Batch) -> None:
        self._lr.fill_(self._lr_at(step))
        for average in self.averages.values():
            average.prepare(step)
        self._batch = batch  # A CUDA graph takes flat tensors, and this gives them their form again.
        run = self._runner_for(batch)
        if self.model.config.backbone == TRANSFORMER:
            run(*batch.tensors())
        else:
            # A plugin's backbone may draw from torch's generator, as dropout does, and must still resume exactly.
            with torch.random.fork_rng(devices=[self._lr.device] if self._lr.is_cuda else []):
                torch.manual_seed(derive_seed(self.settings.global_seed, "backbone", step, self._ranks.rank))
                run(*batch.tensors())
        if self._synced_module:
            self._ranks.copy_from_main(self._synced_module.buffers())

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

    def _accumulate(self, *tensors: Tensor) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
        self._losses.zero_()
        pieces = self._batch.with_tensors(tensors).split(self._micro_batch_size or len(tensors[0]))
        # Scale by the global batch, since the ranks' gradients are averaged afterwards and their slices may be unequal.
        share = self._ranks.count / self.settings.global_batch_size
        without_all_reduce = getattr(self._forward, "no_sync", nullcontext)
        for piece in pieces:
            with nullcontext() if piece is pieces[-1] else without_all_reduce():
                with computing_in(self.precision, piece.data.device):
                    losses = self._forward(piece)
                self.loss_names = ["loss", *sorted(losses.keys() - {"loss"})]
                sums = [losses[name].float().sum() * share for name in self.loss_names]
                with tf32(self.precision != "fp32"):
                    (sums[0] * self.scaler.loss_scale).backward()
            self._losses[: len(sums)] += torch.stack(sums).detach()

    @torch.no_grad()
    def _begin_update(self) -> None:
        """Computes the gradient's norm, its finiteness and the divisor that unscales and clips it. Every rank holds the
        same gradient by now, so all skip a bad step together."""
        scale, limit = self.scaler.loss_scale, self.settings.max_grad_norm
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        norm = self.grad_norm.copy_(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale)
        self._finite.copy_(norm.isfinite())
        if self._divisor is not None:
            self._divisor.copy_(scale * (norm / limit).clamp(min=1) if limit else scale)
        if self._optimizer_shares is not None:
            self.optimizer.compute_share(self._finite, self._divisor)

    @torch.no_grad()
    def _finish_update(self) -> None:
        finite = self._finite
        self.optimizer.step(self._finite, self._divisor)
        for average in self.averages.values():
            average.update(finite)
        losses = torch.where(finite, self._losses, 0)
        self.loss_totals += torch.cat([losses[:1], finite[None], losses[1:]])
        self.scaler.record(finite)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors of the training state, by group, for a checkpoint to save or to restore in place."""
        averages = {name: average.current().tensors() for name, average in self.averages.items()}
        groups = {
            "raw": self.model.tensors(),
            **averages,
            "optimizer": self.optimizer.state(),
            "guard": self.scaler.state(),
        }
        if own := self.loss.by_stored_name(lambda module: module.state_dict().items()):
            groups["objective"] = own
        return groups
