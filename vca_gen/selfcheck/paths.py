"""The self-check's types: a job, the ways to compute it, and a trial of one way against another."""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import field_validator

from vca_gen.models.config import ModelConfig
from vca_gen.ops.backend import Backend
from vca_gen.recipes.config import ObjectivePlan
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.precision import Precision
from vca_gen.runtime.settings import Settings


class _Costs(NamedTuple):
    """Rough figures for one kind of device, which decide only whether a job is long enough to check."""

    flops: float
    """The plain path's floating-point operations a second. For a CPU, those of one thread."""
    block_seconds: float
    """The least that one block's forward pass takes, which is the cost of launching it."""
    check_seconds: float
    """The time to check and compile a training job. A sampling job has no backward pass, and takes about half."""
    saving: float
    """The share of the time that the fast path saves."""


# The GPU figures are estimates. The CPU figures were measured on two cores.
_COSTS = {"cuda": _Costs(1e14, 1.5e-3, 480, 0.6), "cpu": _Costs(4e10, 1e-3, 120, 0.3)}
# A trial takes about twenty steps, which must fit its time limit on a slow device too.
_SECONDS_A_TRIAL_STEP = 3


class FastPath(Settings):
    """One way to compute a model, with nothing left to decide."""

    compile: bool = False
    cuda_graph: bool = False
    backend: Backend = "auto"
    tiles: dict[str, str] = {}
    """The launch configuration of each kernel that `auto` takes, by the kernel's name."""

    def describe(self) -> str:
        kernels = ", ".join(f"{name} kernel ({tiles})" for name, tiles in self.tiles.items())
        kernels = "all kernels" if self.backend == "triton" else kernels or "no kernels"
        return f"{'' if self.compile else 'not '}compiled, {'' if self.cuda_graph else 'not '}graphed, {kernels}"


class FastPathConfig(Settings):
    """The flags for the fused kernels, compilation and the CUDA graph. `auto` leaves each to the self-check."""

    backend: Backend = "auto"
    """Plain PyTorch or the fused kernels. auto takes each kernel that the self-check finds right and faster."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the blocks. auto leaves it to the self-check, which runs before a long job."""
    cuda_graph: bool | Literal["auto"] = "auto"
    """Replay the work as a CUDA graph. auto leaves it to the self-check."""

    def asked_path(self, device: torch.device) -> FastPath:
        """The path that the flags force, without the self-check. Each part left to `auto` is off."""
        if self.cuda_graph is True and device.type != "cuda":
            raise UserError("--cuda-graph needs a GPU.")
        return FastPath(compile=self.compile is True, cuda_graph=self.cuda_graph is True, backend=self.backend)

    def leaves_a_choice(self) -> bool:
        return "auto" in self.part(FastPathConfig).values()


class Job(Settings):
    """The properties of a training or sampling job that decide its fast path."""

    model: ModelConfig
    training: bool
    precision: Precision
    batch: int
    """Images through the model at a time, on one process."""
    accumulates: bool = False
    activation_checkpointing: bool = False
    shares_gradients: bool = False
    objective: ObjectivePlan = ObjectivePlan()
    optimizer: str = "adamw"
    posthoc_ema: bool = False
    clips_gradients: bool = False
    decays_weights: bool = False

    @field_validator("objective")
    @classmethod
    def _without_step_counts(cls, plan: ObjectivePlan) -> ObjectivePlan:
        """Clears the steps at which routing and alignment end. They affect no trial, so must not cause a cache miss."""
        return plan.replace(recipes=plan.recipes.replace(route_until=None, align_until=None))

    def plain_seconds(self, device: torch.device) -> float:
        """An estimate of the time that one batch takes on the plain path."""
        model, costs = self.model, _COSTS[device.type]
        flops = 2 * 12 * model.width**2 * math.prod(model.grid) * self.batch
        rate = costs.flops * (torch.get_num_threads() if device.type == "cpu" else 1)
        return (3 if self.training else 1) * model.depth * max(flops / rate, costs.block_seconds)

    def repays_checking(self, images: int, device: torch.device) -> bool:
        """Whether the fast path would save more time than the check takes, on `images` images in one process."""
        if device.type not in _COSTS:
            return False
        costs = _COSTS[device.type]
        saved = images / self.batch * self.plain_seconds(device) * costs.saving
        return saved > costs.check_seconds * (1 if self.training else 0.5)

    def as_tried(self, device: torch.device) -> "Job":
        """The job to run trials on: this one, but on a CPU with a batch small enough for a trial's time limit."""
        if device.type != "cpu":
            return self
        fitting = int(self.batch * _SECONDS_A_TRIAL_STEP / self.plain_seconds(device))
        return self.model_copy(update={"batch": min(self.batch, max(1, fitting))})


class Trial(Settings):
    """A test of a candidate path against a base path on one job, for correctness and speed."""

    scope: Literal["blocks", "step"]
    """One block for each mixer, or the whole step."""
    job: Job
    base: FastPath
    candidate: FastPath


class Finding(Settings):
    """A trial's result: the candidate's problem, or else its error and both paths' times in milliseconds."""

    problem: str | None = None
    """Why the candidate may not be used, whatever its speed."""
    lasting: bool = True
    """Whether another try would find the same, so that it may be cached."""
    timed_out: bool = False
    """Whether the trial ran out of time. A busy machine can cause that, so it is cached for a day only."""
    uncertain: bool = False
    """Whether chance may have caused the problem, as rounding can over several steps. It too is cached for a day."""
    base_ms: float = 0
    ms: float = 0
    error_share: float = 0
    """The largest error, as a share of what is allowed."""
