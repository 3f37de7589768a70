"""Devices and number formats: which ones a job gets, and the contexts that apply them."""

import functools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch._functorch import config as compiler_config

from vca_gen.runtime.errors import first_line
from vca_gen.runtime.launchers import launched_processes, launcher_precision
from vca_gen.runtime.selfcheck.probe import why_unlike_the_cpu

log = logging.getLogger(__name__)
Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def why_no_gpu() -> str | None:
    """Where the machine has an NVIDIA GPU that PyTorch cannot use, the reason."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    # A CUDA build counts GPUs through the driver even where it cannot use them. A CPU build counts none.
    has_gpu = torch.cuda.device_count() if torch.backends.cuda.is_built() else shutil.which("nvidia-smi")
    if not has_gpu:
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is what a build without CUDA raises.
        return first_line(error)
    return None


@functools.cache
def _warn_of_an_unusable_gpu() -> None:
    if reason := why_no_gpu():
        log.warning("Working on the CPU, because PyTorch %s cannot use the GPU: %s", torch.__version__, reason)


def default_device() -> torch.device:
    _warn_of_an_unusable_gpu()
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if _mps_can_be_trusted() else "cpu")


@functools.cache
def _mps_can_be_trusted() -> bool:
    """Apple's GPU does not take part in a job of several processes."""
    if not torch.backends.mps.is_available() or os.environ.get("VCA_GEN_NO_MPS") or launched_processes() > 1:
        return False
    with usual_torch_state():
        reason = why_unlike_the_cpu(torch.device("mps"))
    if reason:
        log.warning("Working on the CPU, because on Apple's GPU (MPS) %s.", reason)
    return reason is None


def is_full_featured(device: torch.device) -> bool:
    """Whether it is CUDA or the host. Any other device is taken to lack what MPS lacks: float64, adaptive pooling by
    uneven windows, and an AdamW that can skip a step."""
    return device.type in ("cuda", "meta") or device == torch.device("cpu")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if is_full_featured(device) else torch.float32


def device_for_statistics(device: torch.device) -> torch.device:
    """Where work in float64 is done for a job on that device."""
    return device if is_full_featured(device) else torch.device("cpu")


def moved_to(tensor: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    """The tensor on the device, in the widest float that it has if the tensor is of float64."""
    if tensor.dtype == torch.float64:
        tensor = tensor.to(widest_float(device))
    return tensor.to(device, non_blocking=non_blocking)


def memory_of(device: torch.device) -> int:
    """The bytes that a GPU has for a job."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.cuda.get_device_properties(device).total_memory


def is_before_ampere(device: torch.device) -> bool:
    """Whether it is an NVIDIA GPU such as a T4, which has no tf32 or bf16, and gets none of our kernels."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major < 8


def device_name(device: torch.device) -> str:
    if device.type == "mps":
        return "Apple's GPU (MPS)"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    if asked := launcher_precision():
        return cast(Precision, asked)
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def cast_linear_layers(model: torch.nn.Module, precision: Precision) -> None:
    """Casts a frozen model's linear layers once, which autocast would otherwise do in every call."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.to(DTYPES[precision])


def _fp32_switches() -> list[Any]:
    """PyTorch's fp32 precision switches: CUDA's matmul, cuDNN's two, and then oneDNN's two, through which a CPU may
    compute fp32 in bf16."""
    backends: Any = torch.backends
    of_cpu = [backends.mkldnn.matmul, backends.mkldnn.conv]
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, *of_cpu]


def _set_fp32_precisions(of_products: str, precisions: list[str]) -> None:
    """Sets the fp32 precisions through both of PyTorch's interfaces: reading the older raises while they disagree."""
    torch.set_float32_matmul_precision(of_products)
    torch.backends.cudnn.allow_tf32 = precisions[1] == "tf32"
    for switch, precision in zip(_fp32_switches(), precisions, strict=True):
        switch.fp32_precision = precision


def _older_switch(precisions: list[str]) -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has used the newer switches.
        return "high" if precisions[0] == "tf32" else "highest"


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 on a GPU, and holds a CPU to true fp32, whatever the caller has set."""
    before = [switch.fp32_precision for switch in _fp32_switches()]
    of_products = _older_switch(before)
    _set_fp32_precisions("high" if allowed else "highest", ["tf32" if allowed else "ieee"] * 3 + ["ieee"] * 2)
    try:
        yield
    finally:
        _set_fp32_precisions(of_products, before)


@contextmanager
def usual_torch_state() -> Iterator[None]:
    """Resets grad mode, the default dtype, CPU autocast and TF32, so that a job does not depend on what its caller has
    set. It also works as a decorator."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), tf32(False):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    dtype = DTYPES[precision]
    # A cached cast would be baked into a CUDA graph and go stale.
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
    # Backward passes run outside autocast. The compiler assumes otherwise, and would halve a layer's fp32 regions.
    with tf32(precision != "fp32"), autocast, compiler_config.patch(backward_pass_autocast="off"):
        yield


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
