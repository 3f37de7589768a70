"""Rough estimates of a model's time and memory on a device, which size an automatic run and its self-check.

They come from counts and never from a clock, so that the same command on the same machine always gives the same plan.
"""

import math
from typing import NamedTuple

import torch

from vca_gen.models.config import ModelConfig
from vca_gen.runtime.devices import is_before_ampere

# One CPU thread's floating-point operations a second, and the share of the time that the speed-ups leave.
_CPU_FLOPS, _CPU_FAST_SHARE = 4e10, 0.7
# At this width, a CPU's work between a block's matrix products takes as long as they do.
_CPU_WIDTH_OF_EQUAL_OVERHEAD = 100
# Convolutions run nearer to a CPU's peak than its products do, and take this share of their time.
_CPU_SHARE_OF_A_STEM = 0.5
# The host's work on a batch, which a GPU's step waits for however small the model is.
_GPU_LEAST_STEP_SECONDS = 5e-3
# On a GPU most of the time goes on moving activations, so the rate is in operations for each byte of bandwidth. At the
# given width, the work between a block's matrix products takes as long as they do.
_GPU_FLOPS_A_BYTE, _GPU_WIDTH_OF_EQUAL_OVERHEAD, _GPU_FAST_SHARE = 165, 2500, 0.5
# A plain M2 or M3 has this bandwidth. Apple's GPUs get no compilation, and older cards of NVIDIA's get no kernels.
_USUAL_BANDWIDTH, _APPLE_BANDWIDTH, _APPLE_FLOPS_A_BYTE, _FAST_SHARE_WITHOUT_KERNELS = 1e12, 1e11, 60, 0.65
# The least that one pass of one block takes, which is the host's time to launch it.
_CPU_LAUNCH_SECONDS, _GPU_LAUNCH_SECONDS = 1e-3, 1.9e-3
# What a GPU spends between the kernels of one such pass, even in a graph.
_GPU_GAP_SECONDS = 1.5e-4
# What the plain form keeps for the backward pass, for each value of each block's stream, in fp32 and in half precision.
_BYTES_KEPT_A_VALUE, _BYTES_KEPT_IN_HALF = 98, 66
DECODER_WORK = 4.7e6
"""The multiply-adds of Stable Diffusion's decoder, for each pixel."""


class Seconds(NamedTuple):
    """The time of one batch with no speed-up, with one, and with all."""

    plain: float
    graphed: float
    """With a CUDA graph and nothing else, which takes away the host's time."""
    fast: float


def _gpu_flops(device: torch.device) -> float:
    """From the bandwidth of its memory, which transfers twice in each cycle. Not every GPU reports its clock."""
    if device.type == "mps":
        return _APPLE_FLOPS_A_BYTE * _APPLE_BANDWIDTH
    gpu = torch.cuda.get_device_properties(device)
    kilohertz = getattr(gpu, "memory_clock_rate", 0)
    return _GPU_FLOPS_A_BYTE * (2 * 1000 * kilohertz * gpu.memory_bus_width / 8 if kilohertz else _USUAL_BANDWIDTH)


def block_work(model: ModelConfig) -> int:
    """About the multiply-adds of all the blocks, for one image."""
    return 12 * model.depth * model.width**2 * math.prod(model.grid)


def _stem_places(model: ModelConfig) -> list[tuple[int, int]]:
    """The number of places in each level of the stem, and its channels."""
    return [(math.prod(model.grid) * 4 ** (len(model.stem) - level), own) for level, own in enumerate(model.stem)]


def stem_work(model: ModelConfig) -> int:
    """The same for the stem, which has four 3 x 3 convolutions at each level."""
    return sum(4 * 9 * places * channels**2 for places, channels in _stem_places(model))


def estimated_seconds(model: ModelConfig, images: int, training: bool, device: torch.device) -> Seconds:
    passes = 3 if training else 1  # A backward pass costs two forward ones.
    block_passes = passes * (model.depth + len(model.stem))
    blocks, stem = block_work(model), stem_work(model)
    flops, sped_up = 2 * passes * images * (blocks + stem), blocks / (blocks + stem)
    if device.type == "cpu":
        plain = max(flops / (_CPU_FLOPS * torch.get_num_threads()), block_passes * _CPU_LAUNCH_SECONDS)
        return Seconds(plain, plain, plain * (1 - sped_up * (1 - _CPU_FAST_SHARE)))
    overhead = 1 + _GPU_WIDTH_OF_EQUAL_OVERHEAD / model.width
    busy = block_passes * _GPU_GAP_SECONDS + overhead * flops / _gpu_flops(device)
    plain = max(busy, block_passes * _GPU_LAUNCH_SECONDS)
    if device.type == "mps":
        return Seconds(plain, plain, plain)
    fast_share = _FAST_SHARE_WITHOUT_KERNELS if is_before_ampere(device) else _GPU_FAST_SHARE
    return Seconds(plain, busy, busy * (1 - sped_up * (1 - fast_share)))


def affordable_steps(model: ModelConfig, images: int, seconds: float, device: torch.device) -> int:
    """The training steps that one process takes in that time, on that many images each."""
    step = estimated_seconds(model, max(1, images), True, device)
    if device.type != "cpu":
        return max(1, int(seconds / max(step.fast, _GPU_LEAST_STEP_SECONDS)))
    blocks, stem = block_work(model), stem_work(model)
    with_overhead = blocks * (1 + _CPU_WIDTH_OF_EQUAL_OVERHEAD / model.width) + _CPU_SHARE_OF_A_STEM * stem
    return max(1, int(seconds / (step.plain * with_overhead / (blocks + stem))))


def decoding_seconds(pixels: int, device: torch.device) -> float:
    flops = _gpu_flops(device) if device.type != "cpu" else _CPU_FLOPS * torch.get_num_threads()
    return 2 * DECODER_WORK * pixels / flops


def activation_bytes(model: ModelConfig, in_half: bool = False, checkpointing: bool = False) -> int:
    """What training keeps of one image for the backward pass. Under checkpointing that is each block's input, and all
    of the block or the stem that is being computed again."""
    stream, of_the_stem = model.width * math.prod(model.grid), sum(map(math.prod, _stem_places(model)))
    each = _BYTES_KEPT_IN_HALF if in_half else _BYTES_KEPT_A_VALUE
    if checkpointing:
        return 4 * model.depth * stream + each * max(stream, of_the_stem)
    return each * (model.depth * stream + of_the_stem)
