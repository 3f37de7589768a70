"""Tries a path on one real block for each mixer, at the job's batch: its numbers, their repeatability, its time."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.rotary import grid_positions
from vca_gen.bench.timing import interleaved_times
from vca_gen.models.backbone import Backbone
from vca_gen.models.network import TRANSFORMER, build_network
from vca_gen.ops.backend import HasKernels, set_backend
from vca_gen.recipes.routing import random_route
from vca_gen.recipes.teacher import Teacher
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import Precision, computing_in, tf32
from vca_gen.selfcheck.paths import FastPath, Finding, Job, Trial
from vca_gen.trials.measures import ROUNDING, relative_error

_PLAIN = FastPath(backend="reference")
Results = dict[str, Tensor]


class _NoMixer(nn.Module):
    """An identity in place of a mixer with no fused kernel, so that the repeatability test covers only kernels."""

    def forward(self, tokens: Tensor, *_place: Any) -> Tensor:
        return tokens


class _WholeNetwork(nn.Module):
    """Wraps a plugin's whole backbone as if it were one block, since its parts are unknown."""

    def __init__(self, model: Backbone) -> None:
        super().__init__()
        self.model = model

    def compile(self, **_options: Any) -> None:  # type: ignore[override]
        self.model.compile_blocks()

    def forward(self, x: Tensor, condition: Tensor, *_place: Any) -> Tensor:
        config = self.model.config
        t = condition[:, 0].detach().sigmoid() * (999 if config.family == "DiT" else 1)
        output = self.model(x, t, torch.arange(len(x), device=x.device) % config.num_classes)
        return x + sum(output.split(config.in_channels, dim=1))


class _Subject:
    """The blocks that are tried, with their inputs. They keep PyTorch's default weights, because a fresh adaLN-Zero
    block multiplies every error by zero.

    With `routed`, the blocks see what a route's middle blocks do: one token of each 2 x 2 cell, at its old position.
    """

    def __init__(self, job: Job, device: torch.device, routed: bool = False) -> None:
        self.job, self.device = job, device
        torch.manual_seed(0)
        depth = min(job.model.depth, len(job.model.attention.split(",")))
        model = job.model.replace(depth=depth, early_head=None, class_tokens_after=0)
        is_ours = model.backbone == TRANSFORMER
        blocks: Any = Backbone(model).blocks if is_ours else nn.ModuleList([_WholeNetwork(build_network(job.model))])
        # Dropout would make the passes differ, so a plugin's backbone is tried in eval mode.
        self.blocks = blocks.to(device).train(job.training and is_ours)
        for parameter in self.blocks.parameters():
            if parameter.ndim == 1 or not parameter.any():  # A gain of 1 or a layer of zeros would hide an error.
                parameter.data += 0.1 * torch.randn_like(parameter)
        self.grid, self.positions = model.grid, None
        if routed:
            route = random_route(model.grid, job.batch, None).to(device)
            self.grid = model.grid[0] // 2, model.grid[1] // 2
            self.positions = grid_positions(model.grid, device)[0][route] if model.rope else None
        elif model.class_tokens and model.rope:
            self.positions = F.pad(grid_positions(model.grid, device), (0, 0, model.class_tokens, 0))
        shape = (
            (model.class_tokens + math.prod(self.grid), model.width)
            if is_ours
            else (model.in_channels, *model.input_size)
        )
        self.stream, self.upstream = torch.randn(2, job.batch, *shape, device=device)
        self.condition = torch.randn(job.batch, model.width, device=device)

    def work(self, path: FastPath, precision: Precision, kernels_only: bool = False) -> Callable[[], dict[str, Any]]:
        """A function that runs a copy of the blocks on `path`, and returns the output and any gradients."""
        blocks, training = copy.deepcopy(self.blocks), self.job.training
        set_backend(blocks, path.backend, path.tiles)
        for block in blocks:
            mixer = getattr(block, "attn", None) if kernels_only else None
            if mixer and not any(isinstance(each, HasKernels) and each.tiles for each in mixer.modules()):
                block.attn = _NoMixer()
            if path.compile:
                block.compile(dynamic=False)
        inputs = {name: getattr(self, name).clone().requires_grad_(training) for name in ("stream", "condition")}
        leaves = inputs | {name: each for name, each in blocks.named_parameters() if each.requires_grad}

        def run() -> dict[str, Any]:
            stream = inputs["stream"]
            with torch.set_grad_enabled(training), computing_in(precision, self.device):
                for block in blocks:
                    stream = block(stream, inputs["condition"], self.grid, self.positions)
            if not training:
                return {"output": stream}
            with tf32(precision != "fp32"):
                gradients = torch.autograd.grad(stream, list(leaves.values()), self.upstream, materialize_grads=True)
            return {"output": stream.detach()} | dict(zip(leaves, gradients, strict=True))

        return run

    def results(self, work: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Runs `work`, and returns the tensors to compare, less what the residual connection merely passes through. A
        layer's gradients are joined into one vector: the error of a lone scalar is a single random draw, and would
        often be twice as large on one path as on another."""
        found = work()
        results = {"the output": found.pop("output") - self.stream}
        layers = defaultdict(list)
        for name, gradient in found.items():
            gradient = gradient - self.upstream if name == "stream" else gradient
            layers[f"the gradient of {name.rpartition('.')[0].partition('.')[2] or name}"].append(gradient.flatten())
        return results | {name: torch.cat(gradients) for name, gradients in layers.items()}


def _repeats(subject: _Subject, path: FastPath) -> bool:
    """Whether two runs of the kernels over NaN-filled memory give the same bits. A race or a stray read would not."""
    work = subject.work(path.replace(compile=False), subject.job.precision, kernels_only=True)
    torch.use_deterministic_algorithms(True, warn_only=True)  # It also fills every new tensor with NaN.
    try:
        first, second = work(), work()
    finally:
        torch.use_deterministic_algorithms(False)
    return all(torch.equal(first[name], second[name]) for name in first)


def _judge(found: Results, plain: Results, exact: Results, precision: Precision) -> Finding:
    """Compares `found` with the fp32 results, `exact`. Each may have twice the plain path's error, plus rounding."""
    errors = {
        name: (relative_error(found[name], exact[name]), relative_error(plain[name], exact[name])) for name in exact
    }
    shares = {name: ours / (2 * usual + ROUNDING[precision]) for name, (ours, usual) in errors.items()}
    for name, share in shares.items():
        if not share <= 1:
            ours, usual = errors[name]
            return Finding(problem=f"it gets {name} wrong by {ours:.2g}, where the plain path errs by {usual:.2g}")
    return Finding(error_share=max(shares.values()))


def _try_subject(trial: Trial, subject: _Subject) -> Finding:
    precision = trial.job.precision
    candidate = subject.work(trial.candidate, precision)
    works: list[Any] = [candidate, subject.work(_PLAIN, precision), subject.work(_PLAIN, "fp32")]
    found, plain, exact = map(subject.results, works)
    if (finding := _judge(found, plain, exact, precision)).problem:
        return finding
    del exact, plain, found
    if trial.candidate.tiles != trial.base.tiles and not _repeats(subject, trial.candidate):
        return Finding(problem="two runs on the same input gave different results")
    works = [subject.work(trial.base, precision), candidate]
    timed = [Graphed(work) for work in works] if trial.base.cuda_graph else works
    base_ms, ms = interleaved_times(timed, subject.device)
    return finding.replace(base_ms=base_ms, ms=ms)


def _try_teacher(name: str, trial: Trial, device: torch.device) -> Finding:
    """Checks the alignment teacher's features under compilation, since it is compiled whenever the model is."""
    job, teacher = trial.job, Teacher(name, trial.job.model.grid)
    images = torch.randint(256, (job.batch, 3, 64, 64), dtype=torch.uint8, device=device)

    def features(precision: Precision, path: FastPath) -> Results:
        teacher.prepare(device, precision, path.compile)
        return {"the teacher's features": teacher(images)}

    exact, plain = features("fp32", _PLAIN), features(job.precision, _PLAIN)
    return _judge(features(job.precision, trial.candidate), plain, exact, job.precision)


def try_blocks(trial: Trial, device: torch.device) -> Finding:
    """Runs a block trial on each token grid that the job uses, dense and routed. The times are averaged by the share of
    blocks on each grid."""
    job, recipes = trial.job, trial.job.objective.recipes
    routed_share = (
        len(job.model.routed_blocks) / job.model.depth if recipes.route and job.model.backbone == TRANSFORMER else 0
    )
    weighted = []
    for routed, share in ((False, 1 - routed_share), (True, routed_share)):
        if share:
            finding = _try_subject(trial, _Subject(job, device, routed))
            if finding.problem:
                return finding.replace(problem=finding.problem + " on a route's half grid" * routed)
            weighted.append((share, finding))
    if trial.candidate.compile and not trial.base.compile and (teacher := recipes.teacher_of(job.model)):
        if (finding := _try_teacher(teacher, trial, device)).problem:
            return finding
        weighted.append((0, finding))
    return Finding(
        base_ms=sum(share * finding.base_ms for share, finding in weighted),
        ms=sum(share * finding.ms for share, finding in weighted),
        error_share=max(finding.error_share for _, finding in weighted),
    )
