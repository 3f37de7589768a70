"""The work that the benchmark times. Weights keep PyTorch's default initialisation, since zeros run faster."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vca_gen.attention.projected import ProjectedMixer
from vca_gen.attention.registry import Site, create_attention
from vca_gen.bench.timing import Work
from vca_gen.diffusion.base import Batch, Objective
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.objective import objective_for
from vca_gen.generation.generator import Denoiser
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import build_network
from vca_gen.ops.backend import Backend, set_backend, why_no_kernels
from vca_gen.recipes.config import ObjectivePlan
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import DTYPES, computing_in, resolve_precision, tf32
from vca_gen.selfcheck.decide import log_fallbacks, self_check
from vca_gen.selfcheck.paths import FastPath, FastPathConfig, Job
from vca_gen.training.optimization import OptimizationConfig
from vca_gen.training.speed import SpeedConfig
from vca_gen.training.step import TrainStep, example_losses

Contender = Literal["vca-auto", "vca-fused", "vca-plain", "softmax", "original", "diffusers"]
OURS = ("vca-fused", "vca-plain", "softmax")


def why_no_kernels_here(device: torch.device) -> str | None:
    return why_no_kernels("triton", device, DTYPES[resolve_precision("auto", device)])


def _backend(contender: Contender, device: torch.device) -> Backend:
    """The backend for a contender. Our softmax model gets the fused adaLN too, so that VCA meets our best baseline."""
    return "reference" if contender == "vca-plain" or why_no_kernels_here(device) else "triton"


def attention_of(contender: Contender) -> dict[str, Any]:
    is_vca = contender.startswith("vca")
    return {"attention": "vca", "attention_options": {"pool": (8, 8)}} if is_vca else {"attention": "softmax"}


def mixer_pass(contender: Contender, shape: tuple[int, ...], backward: bool, device: torch.device) -> Work:
    """The work of one mixer pass, from the packed (batch, tokens, 3 * width) qkv to the input of `proj`. `shape` is
    (batch, tokens, width, heads)."""
    batch, tokens, width, heads = shape
    grid, precision, chosen = (math.isqrt(tokens),) * 2, resolve_precision("auto", device), attention_of(contender)
    mixer = create_attention(chosen["attention"], Site(width, heads, grid), chosen.get("attention_options")).to(device)
    assert isinstance(mixer, ProjectedMixer)
    set_backend(mixer, _backend(contender, device))
    qkv = torch.randn(batch, tokens, 3 * width, device=device, dtype=DTYPES[precision], requires_grad=backward)
    upstream = torch.randn_like(qkv[..., :width])
    inputs = [qkv, *(each for name, each in mixer.named_parameters() if not name.startswith(("qkv", "proj")))]
    mix = torch.compile(mixer.mix, dynamic=False) if qkv.is_cuda else mixer.mix

    def work() -> object:
        with torch.set_grad_enabled(backward), computing_in(precision, device):
            mixed = mix(qkv, grid)
        return torch.autograd.grad(mixed, inputs, upstream) if backward else mixed

    return Graphed(work) if qkv.is_cuda else work


class _DiffusersDiT(nn.Module):
    """diffusers' DiT at the size of one of our models, called as ours is."""

    def __init__(self, config: ModelConfig, compiled: bool) -> None:
        from diffusers import DiTTransformer2DModel

        super().__init__()
        self.network = DiTTransformer2DModel(
            num_attention_heads=config.num_heads,
            attention_head_dim=config.width // config.num_heads,
            in_channels=config.in_channels,
            out_channels=config.head_channels,
            num_layers=config.depth,
            sample_size=config.input_size[0],
            patch_size=config.patch_size,
        )
        for block in self.network.transformer_blocks if compiled else ():
            block.compile(dynamic=False)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        return self.network(x, t, y).sample


def _model(contender: Contender, config: ModelConfig, device: torch.device, compiled: bool = False) -> Any:
    with device:
        model = _DiffusersDiT(config, compiled) if contender == "diffusers" else build_network(config)
    set_backend(model, "reference")
    return model.to(device)


def synthetic_batch(config: ModelConfig, size: int, device: torch.device) -> tuple[Any, Batch]:
    objective = objective_for(config.family, FlowConfig(), device)
    data, noise = torch.randn(2, size, config.in_channels, *config.input_size, device=device)
    labels = torch.randint(config.num_classes, (size,), device=device)
    return objective, Batch(data, noise, objective.times(torch.rand(size, device=device)), labels)


def synthetic_batch_for(
    objective: Objective, config: ModelConfig, size: int, device: torch.device
) -> Callable[[], Batch]:
    """A function that returns the same random batch each time, with the extras from its images computed anew."""
    data, _, _, labels = synthetic_batch(config, size, device)[1]
    batch, images = (
        objective.batch(data, labels),
        torch.randint(256, (size, 3, 64, 64), dtype=torch.uint8, device=device),
    )
    return lambda: replace(
        batch, extras={**batch.extras, **(objective.extras_from_images(images, 0) if objective.wants_images(0) else {})}
    )


def our_training_step(
    config: ModelConfig, size: int, speed: SpeedConfig, device: torch.device, tiles: dict[str, str] | None = None,
    plan: ObjectivePlan | None = None, recipe: OptimizationConfig | None = None,
) -> Work:  # fmt: skip
    objective, steps = (plan or ObjectivePlan()).build(config, 0), itertools.count()
    model, recipe = _model("softmax", config, device), recipe or OptimizationConfig(global_batch_size=size)
    trainer = TrainStep(model, objective, recipe, speed.on_device(device), tiles=tiles)
    batch = synthetic_batch_for(objective, config, size, device)
    return lambda: trainer(next(steps), batch())


def _default_path(job: Job, device: torch.device) -> FastPath:
    verdict = self_check(job, FastPathConfig(), device)
    log_fallbacks(verdict)
    return verdict.path


def training_step(
    contender: Contender, config: ModelConfig, size: int, device: torch.device, compiled: bool = True
) -> Work:
    if contender == "vca-auto":
        path = _default_path(SpeedConfig().job(config, size, device), device)
        return our_training_step(config, size, SpeedConfig().on_path(path), device, path.tiles)
    if contender in OURS:
        fastest = SpeedConfig(backend=_backend(contender, device), compile=compiled, cuda_graph=device.type == "cuda")
        return our_training_step(config, size, fastest, device)
    objective, batch = synthetic_batch(config, size, device)
    model, is_original = _model(contender, config, device, compiled), contender == "original"
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    averages = copy.deepcopy([parameter.detach() for parameter in weights])
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0, fused=None if is_original else True)
    speed = SpeedConfig(precision="tf32" if is_original else resolve_precision("auto", device))

    def work() -> object:
        optimizer.zero_grad()
        loss = example_losses(model, objective, batch, speed).mean()
        with tf32(True):
            loss.backward()
        optimizer.step()
        with torch.no_grad():
            if not is_original:
                return torch._foreach_lerp_(averages, weights, 1e-4)
            # The original averages tensor by tensor, and reads the loss at every step.
            for average, weight in zip(averages, weights, strict=True):
                average.mul_(0.9999).add_(weight, alpha=1e-4)
        return loss.item()

    return work


def sampling_step(
    contender: Contender, config: ModelConfig, size: int, device: torch.device, compiled: bool = True
) -> Work:
    """One unguided call of the network."""
    _, (x, _, t, labels) = synthetic_batch(config, size, device)
    model = _model(contender, config, device, compiled).eval()
    if contender == "diffusers":
        dtype = DTYPES[resolve_precision("auto", device)]
        network, x = torch.no_grad()(model.to(dtype)), x.to(dtype)
    elif contender == "original":
        network = Denoiser(model, "tf32", "reference")
    elif contender == "vca-auto":
        job = Job(model=config, training=False, precision=resolve_precision("auto", device), batch=size)
        network = Denoiser.on_path(model, "auto", _default_path(job, device))
    else:
        network = Denoiser(model, "auto", _backend(contender, device), compiled, graphed=x.is_cuda)
    return lambda: network(x, t, labels)
