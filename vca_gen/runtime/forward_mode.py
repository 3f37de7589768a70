"""A context in which a model can be differentiated in forward mode, which no fused or compiled code supports."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_active = False


def in_forward_mode() -> bool:
    """Whether `forward_mode` is active, in which case each fused op takes its plain path."""
    return _active


@contextmanager
def forward_mode() -> Iterator[None]:
    global _active
    before, _active = _active, True
    try:
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        _active = before
