"""The self-check's trials of a model: a few real blocks against fp32, and a few whole steps against the base."""

import copy
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.backend import HasKernels, set_backend, why_no_kernels
from vca_gen.attention.kernels.linear import KERNEL_NAME, ONEDNN, why_no_onednn
from vca_gen.attention.rotary import grid_positions
from vca_gen.models.building import empty_model
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.models.estimates import Seconds, estimated_seconds
from vca_gen.models.network import build_network
from vca_gen.models.transformer import Backbone, rotary_positions
from vca_gen.runtime.devices import DTYPES, Precision, computing_in, tf32
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.selfcheck.speedups import Finding, Job, Kernel, Speedups
from vca_gen.runtime.timing import Work, milliseconds_by_turns

_PLAIN = Speedups(backend="reference")
Results = dict[str, Tensor]
TRIAL_STEPS = 8
# A relative error that rounding alone can reach: two units in the last place, and for fp32 a long sum's worth.
ROUNDING = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.6e-2}
# The memory to decode 32 previews at 256 px. It must be left free, since nothing can borrow a CUDA graph's memory.
_SPARE_BYTES = 6 * 2**30
# A trial takes about twenty steps, which must fit its time limit on a slow device too.
_SECONDS_A_TRIAL_STEP = 3
# The time to check and compile a training job on each kind of device. A sampling job has no backward pass, and takes
# about half. A graph alone needs no compilation.
_SECONDS_TO_CHECK, _SECONDS_TO_CHECK_A_GRAPH = {"cuda": 480, "cpu": 120}, 40


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Infinite if either tensor is not finite."""
    gap = torch.linalg.vector_norm(found.float() - expected.float()).item()
    if gap == 0:
        return 0.0
    error = gap / max(torch.linalg.vector_norm(expected.float()).item(), 1e-30)
    return error if math.isfinite(error) else math.inf


def subsample(tensors: Iterable[Tensor]) -> Tensor:
    """Up to 4,096 evenly spaced values of each tensor, as one flat fp32 tensor."""
    return torch.cat([tensor.detach().flatten()[:: tensor.numel() // 4096 + 1].float() for tensor in tensors])


def judge(found: Results, plain: Results, exact: Results, precision: Precision) -> Finding:
    """Compares `found` with the fp32 results, `exact`. Each may have twice the plain form's error, plus rounding."""
    shares = []
    for name, expected in exact.items():
        ours, usual = relative_error(found[name], expected), relative_error(plain[name], expected)
        shares.append(ours / (2 * usual + ROUNDING[precision]))
        if not shares[-1] <= 1:  # It is NaN where both are infinite.
            return Finding(problem=f"it gets {name} wrong by {ours:.2g}, where the plain form errs by {usual:.2g}")
    return Finding(error_share=max(shares))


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
        t = condition[:, 0].detach().sigmoid() * config.last_time
        output = self.model(x, t, torch.arange(len(x), device=x.device) % config.num_classes)
        return x + sum(output.split(config.in_channels, dim=1))


class TrialBlocks:
    """The blocks that are tried, with their inputs. They keep PyTorch's default weights, because a fresh adaLN-Zero
    block multiplies every error by zero."""

    def __init__(self, job: "ModelJob", device: torch.device) -> None:
        self.job, self.device = job, device
        torch.manual_seed(0)
        model = job.model
        blocks: Any
        if model.backbone == TRANSFORMER:
            depth = min(model.depth, len(model.attention.split(",")))
            blocks = Backbone(model.replace(depth=depth, early_head=None, class_tokens_after=0, dropout=0)).blocks
            blocks.train(job.training)
            shape: tuple[int, ...] = model.class_tokens + math.prod(model.grid), model.width
        else:
            # Dropout would make the passes differ, so a plugin's backbone is tried in eval mode.
            blocks = nn.ModuleList([_WholeNetwork(build_network(model))]).eval()
            shape = model.in_channels, *model.input_size
        self.blocks = blocks.to(device)
        for parameter in self.blocks.parameters():
            if parameter.ndim == 1 or not parameter.any():  # A gain of 1 or a layer of zeros would hide an error.
                parameter.data += 0.1 * torch.randn_like(parameter)
        self.grid, self.positions = model.grid, rotary_positions(model, model.grid, device)
        if self.positions is not None:
            self.positions = F.pad(self.positions, (0, 0, model.class_tokens, 0))
        self.stream, self.upstream = torch.randn(2, job.batch, *shape, device=device)
        self.condition = torch.randn(job.batch, model.width, device=device)

    def keep_tokens(self, indices: Tensor, grid: tuple[int, int]) -> None:
        """Narrows the inputs to the (batch, tokens) `indices`, which form `grid` and keep their positions."""
        self.grid, count = grid, indices.shape[1]
        self.stream, self.upstream = self.stream[:, :count].contiguous(), self.upstream[:, :count].contiguous()
        if self.job.model.rope:
            self.positions = grid_positions(self.job.model.grid, self.device)[0][indices]

    def work(
        self, speedups: Speedups, precision: Precision, kernels_only: bool = False
    ) -> Callable[[], dict[str, Any]]:
        """A function that runs a copy of the blocks with `speedups`, and returns the output and any gradients."""
        blocks, training = copy.deepcopy(self.blocks), self.job.training
        set_backend(blocks, speedups.backend, speedups.tiles)
        for block in blocks:
            mixer = getattr(block, "attn", None) if kernels_only else None
            if mixer and not any(isinstance(each, HasKernels) and each.tiles for each in mixer.modules()):
                block.attn = _NoMixer()
            if speedups.compile:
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
        often be twice as large in one form as in another."""
        found = work()
        results = {"the output": found.pop("output") - self.stream}
        layers = defaultdict(list)
        for name, gradient in found.items():
            if name == "stream":
                gradient = gradient - self.upstream
            layer = name.rpartition(".")[0].partition(".")[2] or name  # 0.attn.qkv.weight gives attn.qkv.
            layers[f"the gradient of {layer}"].append(gradient.flatten())
        return results | {name: torch.cat(gradients) for name, gradients in layers.items()}

    def repeats(self, speedups: Speedups) -> bool:
        """Whether two runs of the kernels over NaN-filled memory give the same bits. A race or stray read would not."""
        work = self.work(speedups.replace(compile=False), self.job.precision, kernels_only=True)
        torch.use_deterministic_algorithms(True, warn_only=True)  # It also fills every new tensor with NaN.
        try:
            first, second = work(), work()
        finally:
            torch.use_deterministic_algorithms(False)
        return all(torch.equal(first[name], second[name]) for name in first)

    def attempt(self, base: Speedups, candidate: Speedups) -> Finding:
        precision = self.job.precision
        work = self.work(candidate, precision)
        finding = judge(
            self.results(work),
            self.results(self.work(_PLAIN, precision)),
            self.results(self.work(_PLAIN, "fp32")),
            precision,
        )
        if finding.problem:
            return finding
        if candidate.tiles != base.tiles and not self.repeats(candidate):
            return Finding(problem="two runs on the same input gave different results")
        works: list[Any] = [self.work(base, precision), work]
        base_ms, ms = milliseconds_by_turns(list(map(Graphed, works)) if base.cuda_graph else works)
        return finding.replace(base_ms=base_ms, ms=ms)


class ModelJob(Job):
    """A job that calls a model. Training and sampling each subclass it, and write `run_steps`."""

    training: ClassVar[bool]

    model: ModelConfig
    precision: Precision
    batch: int
    """Images through the model at a time, on one process."""

    def run_steps(self, model: Backbone, speedups: Speedups) -> tuple[Results, Work]:
        """Takes `TRIAL_STEPS` steps with those speed-ups. Returns what they gave, and one more step to be timed."""
        raise NotImplementedError

    def allowed_drift(self) -> float:
        """The relative error that the results of `run_steps` may have between two choices of speed-ups."""
        return ROUNDING[self.precision]

    def synthetic_examples(self, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Random inputs of the model, (size, channels, height, width), and random labels."""
        data = torch.randn(size, self.model.in_channels, *self.model.input_size, device=device)
        return data, torch.randint(self.model.num_classes, (size,), device=device)

    def seconds(self, device: torch.device) -> Seconds:
        return estimated_seconds(self.model, self.batch, self.training, device)

    def repays_checking(self, images: int, device: torch.device) -> bool:
        _, graphed, fast = self.seconds(device)
        return images / self.batch * (graphed - fast) > self._seconds_to_check(device)

    def _seconds_to_check(self, device: torch.device) -> float:
        return _SECONDS_TO_CHECK.get(device.type, math.inf) * (1 if self.training else 0.5)

    def self_check_seconds(self, images: int, device: torch.device) -> float:
        """About how long the self-check takes that a job on that many images gets, where no findings are cached."""
        if self.repays_checking(images, device):
            return self._seconds_to_check(device)
        return _SECONDS_TO_CHECK_A_GRAPH if self.repays_a_graph(images, device) else 0

    def repays_a_graph(self, images: int, device: torch.device) -> bool:
        plain, graphed, _ = self.seconds(device)
        return images / self.batch * (plain - graphed) > _SECONDS_TO_CHECK_A_GRAPH

    def as_tried(self, device: torch.device) -> Self:
        if device.type != "cpu":
            return self
        fitting = int(self.batch * _SECONDS_A_TRIAL_STEP / self.seconds(device).plain)
        return self.model_copy(update={"batch": min(self.batch, max(1, fitting))})

    def kernels(self, device: torch.device) -> list[Kernel]:
        dtype = DTYPES[self.precision]
        blocked = why_no_kernels("auto", device, dtype)
        modules = {each.kernel_name: each for each in empty_model(self.model).modules() if isinstance(each, HasKernels)}
        kernels = [Kernel(name, each.tile_choices, blocked or each.why_not_covered()) for name, each in modules.items()]
        if blocked and device.type == "cpu":
            tokens = self.batch * math.prod(self.model.grid)
            kernels.append(Kernel(KERNEL_NAME, [ONEDNN], why_no_onednn(device, dtype, tokens)))
        return kernels

    def at_other_shapes(self) -> dict[str, Job]:
        return {
            "the input of {} x {}".format(*sides): self.model_copy(update={"model": self.model.at_input_size(sides)})
            for sides in self.model.input_sizes[1:]
        }

    def try_blocks(self, base: Speedups, candidate: Speedups, device: torch.device) -> Finding:
        return TrialBlocks(self, device).attempt(base, candidate)

    def _outcome(self, speedups: Speedups, device: torch.device) -> tuple[Results, float, int]:
        """A fresh model's results, its milliseconds a step, and the bytes that spare GPU memory lacks."""
        gc.collect()
        torch.manual_seed(0)
        with device:
            model = build_network(self.model)
        results, work = self.run_steps(model.to(device), speedups)
        (milliseconds,) = milliseconds_by_turns([work])
        lacking = 0
        if speedups.cuda_graph and device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(device)
            lacking = min(_SPARE_BYTES, total // 4) - free
        return results, milliseconds, lacking

    def try_step(self, base: Speedups, candidate: Speedups, device: torch.device) -> Finding:
        # The two run one after the other, since two copies of the job may not fit on the GPU.
        expected, base_ms, _ = outcome = self._outcome(base, device)
        found, ms, lacking = outcome if candidate == base else self._outcome(candidate, device)
        errors = {name: relative_error(found[name], expected[name]) for name in expected}
        for name, error in errors.items():
            if error > self.allowed_drift():
                return Finding(problem=f"after {TRIAL_STEPS} steps it has {name} wrong by {error:.2g}", uncertain=True)
        if lacking > 0:
            problem = f"it leaves {lacking / 2**30:.1f} GiB too little for the VAE and the monitors"
            return Finding(problem=problem, lasting=False)
        return Finding(base_ms=base_ms, ms=ms, error_share=max(errors.values()) / self.allowed_drift())
