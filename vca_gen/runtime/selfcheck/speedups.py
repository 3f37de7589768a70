"""The self-check's types: the ways to compute a job, the job that it is handed, and a trial's finding."""

import gc
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings

Backend = Literal["auto", "reference", "triton"]


class Speedups(Settings):
    """One way to compute a model, with nothing left to decide."""

    compile: bool = False
    cuda_graph: bool = False
    backend: Backend = "auto"
    tiles: dict[str, str] = {}
    """The launch configuration of each kernel that `auto` takes, by the kernel's name."""

    @property
    def warms_up(self) -> bool:
        """Whether its first calls compile or capture something."""
        return self.compile or self.cuda_graph or self.backend == "triton" or bool(self.tiles)

    def describe(self) -> str:
        kernels = ", ".join(f"{name} kernel ({tiles})" for name, tiles in self.tiles.items()) or "no kernels"
        if self.backend == "triton":
            kernels = "all kernels"
        return f"{'' if self.compile else 'not '}compiled, {'' if self.cuda_graph else 'not '}graphed, {kernels}"


class SpeedupConfig(Settings):
    """The flags for the fused kernels, compilation and the CUDA graph. `auto` leaves each to the self-check."""

    backend: Backend = "auto"
    """Plain PyTorch or the fused kernels. auto takes each kernel that the self-check finds right and faster."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the blocks. auto leaves it to the self-check, which runs before a long job."""
    cuda_graph: bool | Literal["auto"] = "auto"
    """Replay the work as a CUDA graph. auto leaves it to the self-check."""

    def asked_speedups(self, device: torch.device) -> Speedups:
        """The speed-ups that the flags force, without the self-check. Each part left to `auto` is off."""
        if self.cuda_graph is True and device.type != "cuda":
            raise UserError("--cuda-graph needs a GPU.")
        return Speedups(compile=self.compile is True, cuda_graph=self.cuda_graph is True, backend=self.backend)

    def leaves_a_choice(self) -> bool:
        return "auto" in self.part(SpeedupConfig).values()


class Finding(Settings):
    """A trial's result: the candidate's problem, or else its error and the base's and its own times in milliseconds."""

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


class Kernel(NamedTuple):
    """A kernel that a job could use."""

    name: str
    tile_choices: Sequence[str]
    obstacle: str | None
    """Why it cannot run here, or None."""


class Job(Settings):
    """What the self-check is handed. Its fields are all that decides the speed-ups, since findings are cached by them.

    The job runs its own trials, and the self-check only chooses them and judges their findings.
    """

    def repays_checking(self, images: int, device: torch.device) -> bool:
        """Whether compilation and the kernels would save more time than their check takes, on `images` images in one
        process."""
        raise NotImplementedError

    def repays_a_graph(self, images: int, device: torch.device) -> bool:
        """The same for a CUDA graph alone, which is quick to try."""
        raise NotImplementedError

    def as_tried(self, device: torch.device) -> "Job":
        """The job to run trials on, which may be smaller."""
        raise NotImplementedError

    def kernels(self, device: torch.device) -> list[Kernel]:
        raise NotImplementedError

    def at_other_shapes(self) -> dict[str, "Job"]:
        """The job at each further shape of input that it will see, by a description of that shape."""
        raise NotImplementedError

    def try_blocks(self, base: Speedups, candidate: Speedups, device: torch.device) -> Finding:
        """Checks the candidate's numbers on a few blocks, and times it against the base."""
        raise NotImplementedError

    def try_step(self, base: Speedups, candidate: Speedups, device: torch.device) -> Finding:
        """The same on a few steps of the whole model."""
        raise NotImplementedError


class Trial(NamedTuple):
    """A test of candidate speed-ups against a base on one job, for correctness and speed."""

    job: Job
    scope: Literal["blocks", "step"]
    base: Speedups
    candidate: Speedups

    def run(self, device: torch.device) -> Finding:
        torch.compiler.reset()  # Dynamo allows each function only a few variants, and every candidate is another.
        gc.collect()
        attempt = self.job.try_blocks if self.scope == "blocks" else self.job.try_step
        try:
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)
            torch.cuda.empty_cache()
            return attempt(self.base, self.candidate, device)
        except Exception as error:  # Any failure at all is a finding.
            cause = getattr(error, "inner_exception", error)  # The compiler wraps the error that says what is wrong.
            message = " ".join(str(cause).split())[:200]
            return Finding(problem=f"it failed ({type(cause).__name__}: {message})", lasting=False)
