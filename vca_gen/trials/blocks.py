"""Tries a path on one real block for each mixer, at the job's batch: its numbers, their repeatability, its time."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vca_gen.models.backbone import Backbone
from vca_gen.ops.backend import HasKernels, set_backend
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import Precision, computing_in, tf32
from vca_gen.selfcheck.paths import FastPath, Finding, Job, Trial
from vca_gen.trials.measures import ROUNDING, interleaved_times, relative_error

_PLAIN = FastPath(backend="reference")


class _NoMixer(nn.Module):
    def forward(self, tokens: Tensor, *_place: Any) -> Tensor:
        return tokens


class _Subject:
    """It keeps PyTorch's default weights, because a fresh adaLN-Zero block multiplies every error by zero."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        torch.manual_seed(0)
        model = job.model.replace(depth=min(job.model.depth, len(job.model.attention.split(","))))
        self.blocks: Any = Backbone(model).blocks.to(device).train(job.training)
        for parameter in self.blocks.parameters():
            if parameter.ndim == 1:  # A gain of exactly 1 would hide one that is left out.
                parameter.data += 0.1 * torch.randn_like(parameter)
        self.stream, self.upstream = torch.randn(2, job.batch, math.prod(model.grid), model.width, device=device)
        self.condition = torch.randn(job.batch, model.width, device=device)

    def work(self, path: FastPath, precision: Precision, kernels_only: bool = False) -> Callable[[], dict[str, Any]]:
        """The pass, which gives the output and in training each gradient."""
        blocks, training = copy.deepcopy(self.blocks), self.job.training
        set_backend(blocks, path.backend, path.tiles)
        for block in blocks:
            if kernels_only and not any(isinstance(each, HasKernels) and each.tiles for each in block.attn.modules()):
                block.attn = _NoMixer()
            if path.compile:
                block.compile(dynamic=False)
        inputs = {name: getattr(self, name).clone().requires_grad_(training) for name in ("stream", "condition")}
        leaves = inputs | {name: each for name, each in blocks.named_parameters() if each.requires_grad}

        def run() -> dict[str, Any]:
            stream = inputs["stream"]
            with torch.set_grad_enabled(training), computing_in(precision, self.device):
                for block in blocks:
                    stream = block(stream, inputs["condition"], self.job.model.grid)
            if not training:
                return {"output": stream}
            with tf32(precision != "fp32"):
                gradients = torch.autograd.grad(stream, list(leaves.values()), self.upstream, materialize_grads=True)
            return {"output": stream.detach()} | dict(zip(leaves, gradients, strict=True))

        return run

    def results(self, work: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Without what the residual stream merely passes on, and with a layer's gradients as one vector: alone,
        a scalar's error is one random draw, and would often be twice another's."""
        found = work()
        results = {"the output": found.pop("output") - self.stream}
        layers = defaultdict(list)
        for name, gradient in found.items():
            gradient = gradient - self.upstream if name == "stream" else gradient
            layers[f"the gradient of {name.rpartition('.')[0].partition('.')[2] or name}"].append(gradient.flatten())
        return results | {name: torch.cat(gradients) for name, gradients in layers.items()}


def _repeats(subject: _Subject, path: FastPath) -> bool:
    """Whether the kernels give the same bits twice over NaN-filled memory, as a race or a stray read would not."""
    work = subject.work(path.replace(compile=False), subject.job.precision, kernels_only=True)
    torch.use_deterministic_algorithms(True, warn_only=True)  # It also fills every new tensor with NaN.
    try:
        first, second = work(), work()
    finally:
        torch.use_deterministic_algorithms(False)
    return all(torch.equal(first[name], second[name]) for name in first)


def try_blocks(trial: Trial, device: torch.device) -> Finding:
    subject, precision = _Subject(trial.job, device), trial.job.precision
    candidate = subject.work(trial.candidate, precision)
    exact, plain, found = map(
        subject.results, (subject.work(_PLAIN, "fp32"), subject.work(_PLAIN, precision), candidate)
    )
    errors = {
        name: (relative_error(found[name], exact[name]), relative_error(plain[name], exact[name])) for name in exact
    }
    shares = {name: ours / (2 * usual + ROUNDING[precision]) for name, (ours, usual) in errors.items()}
    for name, share in shares.items():
        if not share <= 1:
            ours, usual = errors[name]
            return Finding(problem=f"it gets {name} wrong by {ours:.2g}, where the plain path errs by {usual:.2g}")
    del exact, plain, found
    if trial.candidate.tiles != trial.base.tiles and not _repeats(subject, trial.candidate):
        return Finding(problem="two runs on the same input gave different results")
    works: list[Any] = [subject.work(trial.base, precision), candidate]
    base_ms, ms = interleaved_times([Graphed(work) for work in works] if trial.base.cuda_graph else works, device)
    return Finding(base_ms=base_ms, ms=ms, error_share=max(shares.values()))
