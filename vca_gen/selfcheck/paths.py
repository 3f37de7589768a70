"""What the self-check speaks of: a job, the ways to compute it, and a trial of one way against another."""

import math
from typing import Literal

import torch

from vca_gen.models.config import ModelConfig
from vca_gen.ops.backend import Backend
from vca_gen.recipes.config import ObjectivePlan
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.precision import Precision
from vca_gen.runtime.settings import Settings

# Estimates, not measurements: the plain path's rate, its cost of launching one block's forward pass, and about twice
# the time that checking and compiling take.
_PLAIN_FLOPS, _SECONDS_A_BLOCK, _SECONDS_THAT_REPAY = 1e14, 1.5e-3, 300


class FastPath(Settings):
    """One way to compute a model, with nothing left to decide."""

    compile: bool = False
    cuda_graph: bool = False
    backend: Backend = "auto"
    tiles: dict[str, str] = {}
    """For each kernel that `auto` takes, the way to launch it."""

    def describe(self) -> str:
        kernels = ", ".join(f"{name} kernel ({tiles})" for name, tiles in self.tiles.items())
        kernels = "all kernels" if self.backend == "triton" else kernels or "no kernels"
        return f"{'' if self.compile else 'not '}compiled, {'' if self.cuda_graph else 'not '}graphed, {kernels}"


class FastPathConfig(Settings):
    backend: Backend = "auto"
    """Plain PyTorch or the fused kernels. auto takes each kernel that the self-check finds right and faster."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the blocks. auto leaves it to the self-check, which runs before a long job on a GPU."""
    cuda_graph: bool | Literal["auto"] = "auto"
    """Replay the work as a CUDA graph. auto leaves it to the self-check."""

    def asked_path(self, device: torch.device) -> FastPath:
        """What was switched on by hand, which is taken on trust. All that is left to `auto` is off."""
        if self.cuda_graph is True and device.type != "cuda":
            raise UserError("--cuda-graph needs a GPU.")
        return FastPath(compile=self.compile is True, cuda_graph=self.cuda_graph is True, backend=self.backend)


class Job(Settings):
    """All of a job that its fast path depends on."""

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

    def repays_checking(self, images: int, device: torch.device) -> bool:
        """Whether putting this many images through the model takes long enough."""
        model, passes = self.model, 3 if self.training else 1
        flops = 2 * 12 * model.width**2 * math.prod(model.grid) * self.batch
        seconds = images / self.batch * passes * model.depth * max(flops / _PLAIN_FLOPS, _SECONDS_A_BLOCK)
        return device.type == "cuda" and seconds > _SECONDS_THAT_REPAY


class Trial(Settings):
    scope: Literal["blocks", "step"]
    """One block for each mixer, or the whole step."""
    job: Job
    base: FastPath
    candidate: FastPath


class Finding(Settings):
    problem: str | None = None
    """Why the candidate may not be used, whatever its speed."""
    lasting: bool = True
    """Whether another try would find the same, so that it may be cached."""
    timed_out: bool = False
    """A busy machine can cause that too, so it is cached for a day only."""
    base_ms: float = 0
    ms: float = 0
    error_share: float = 0
    """The largest error, as a share of what is allowed."""
