"""Stands in for CUDA graphs on a CPU, as a --plugin or through `install`.

A trace fixes what a capture fixes: every Python value, every branch, and which tensors are read and written. So a
learning rate baked into the step, or a read of a loss on the host, fails here as it would on a GPU.
"""

from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from vca_gen.runtime.selfcheck.speedups import SpeedupConfig
from vca_gen.training import step


class Traced:
    def __init__(self, function, device=None):
        self.function, self.calls = function, 0

    def __call__(self, *inputs):
        self.calls += 1
        if self.calls == 1:
            self.function(*inputs)
        elif self.calls == 2:
            # A replay never reads the fake tensor that describes each node, and making those is most of a trace's time.
            with mock.patch("torch.fx.experimental.proxy_tensor.extract_val", lambda *_, **__: None):
                self.function = make_fx(lambda *given: self.function(*given))(*inputs)
        else:
            with torch.no_grad():
                self.function(*inputs)


def install(patch):
    asked_speedups = SpeedupConfig.asked_speedups
    patch(step, "Graphed", Traced)
    patch(SpeedupConfig, "asked_speedups", lambda *given: asked_speedups(*given).replace(cuda_graph=True))


if __name__.startswith("<plugin"):
    install(setattr)
