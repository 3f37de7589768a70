"""The GPUs on which `auto` may choose the Triton kernels and CUDA graphs."""

import torch

# Compute capabilities, such as (9, 0). Add one only after `make gpu-check` has passed on it.
CHECKED: tuple[tuple[int, int], ...] = ()


def is_checked(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in CHECKED
