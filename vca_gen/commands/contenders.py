"""The work that the benchmark times. Weights keep PyTorch's default initialisation, since zeros run faster."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vca_gen.attention.backend import set_backend, why_no_kernels
from vca_gen.attention.mixer import ProjectedMixer
from vca_gen.attention.registry import Site, create_attention
from vca_gen.diffusion.families import objective_for
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import build_network
from vca_gen.models.trials import ModelJob
from vca_gen.runtime.devices import DTYPES, computing_in, resolve_precision, tf32
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.selfcheck.decide import self_check
from vca_gen.runtime.selfcheck.speedups import Backend, SpeedupConfig, Speedups
from vca_gen.runtime.timing import Work, milliseconds_by_turns
from vca_gen.sampling.denoiser import Denoiser, SamplingJob
from vca_gen.training.trials import TrainingJob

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
    grid = (math.isqrt(tokens),) * 2
    precision, chosen = resolve_precision("auto", device), attention_of(contender)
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
        if compiled:
            for block in self.network.transformer_blocks:
                block.compile(dynamic=False)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        return self.network(x, t, y).sample


def _model(contender: Contender, config: ModelConfig, device: torch.device, compiled: bool = False) -> Any:
    with device:
        model = _DiffusersDiT(config, compiled) if contender == "diffusers" else build_network(config)
    set_backend(model, "reference")
    return model.to(device)


def _speedups(contender: Contender, job: ModelJob, device: torch.device, compiled: bool) -> Speedups:
    if contender == "vca-auto":
        selection = self_check(job, SpeedupConfig(), device)
        selection.log()
        return selection.speedups
    return Speedups(backend=_backend(contender, device), compile=compiled, cuda_graph=device.type == "cuda")


def training_step(
    contender: Contender, config: ModelConfig, size: int, device: torch.device, compiled: bool = True
) -> Work:
    job = TrainingJob(model=config, precision=resolve_precision("auto", device), batch=size)
    if contender not in ("original", "diffusers"):
        return job.step_to_time(_speedups(contender, job, device, compiled), size, device)
    objective = objective_for(config.family, FlowConfig(), device)
    batch = objective.batch(*job.synthetic_examples(size, device))
    model, is_original = _model(contender, config, device, compiled), contender == "original"
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    averages = [parameter.detach().clone() for parameter in weights]
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0, fused=None if is_original else True)

    def work() -> object:
        optimizer.zero_grad()
        with computing_in("tf32" if is_original else job.precision, device):
            loss = objective(model, batch)["loss"].mean()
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
    job = SamplingJob(model=config, precision=resolve_precision("auto", device), batch=size)
    x, labels = job.synthetic_examples(size, device)
    t = torch.randint(config.last_time, (size,), device=device)
    model = _model(contender, config, device, compiled).eval()
    if contender == "diffusers":
        dtype = DTYPES[job.precision]
        network, x = torch.no_grad()(model.to(dtype)), x.to(dtype)
    elif contender == "original":
        network = Denoiser(model, "tf32", Speedups(backend="reference"))
    else:
        network = Denoiser(model, "auto", _speedups(contender, job, device, compiled))
    return lambda: network(x, t, labels)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second, in one large product."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2000 * side**3 / milliseconds_by_turns([lambda: matrix @ matrix], 3)[0]
