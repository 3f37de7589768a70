"""A --plugin whose mixer has a kernel for each way that one can go wrong. PLANTED lists those on offer."""

import os
import signal
import time

import torch

from vca_gen import ProjectedMixer, register_attention
from vca_gen.attention import backend
from vca_gen.attention.backend import HasKernels
from vca_gen.models.layers import Block
from vca_gen.models.trials import ModelJob


class _WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 0.9


@register_attention("planted")
class Planted(ProjectedMixer, HasKernels):
    kernel_name = "planted"

    def __init__(self, site, _options):
        super().__init__(site.dim, site.num_heads)
        self.tile_choices = tuple(os.environ["PLANTED"].split())
        self.whole_grid = site.grid

    def mix(self, qkv, grid):
        values = self.values(qkv)
        way = "plain" if self.why_plain(qkv.device, qkv.dtype) else self.tiles
        # These sleeps are the kernels' costs, far enough apart that no load on the machine reorders them.
        time.sleep({"plain": 0.04, "slow": 0.12, "hanging": 600}.get(way, 0) if qkv.device.type != "meta" else 0)
        if way == "crashing":
            os.kill(os.getpid(), signal.SIGSEGV)
        if way == "raising" or (way == "raising-on-odd-batches" and len(qkv) % 2):
            raise RuntimeError("out of shared memory")
        if way == "failing-in-a-whole-step" and not qkv.isfinite().all():
            raise RuntimeError("it cannot take NaN")
        if way == "wrong-under-routing" and grid != self.whole_grid:
            return values * 1.01
        if way == "racing":
            return values + 1e-6 * torch.randn_like(values)
        return values * 1.01 if way == "wrong" else _WrongGradient.apply(values) if way == "wrong-gradient" else values


# The planted kernels run on a CPU, as ours do in Triton's interpreter. The real adaLN kernel would only be slow there.
backend._INTERPRETED = True
Block.why_not_covered = lambda _: "it is not under test"
# So short a run would not repay the check, and the run is what is under test.
ModelJob.repays_checking = lambda *_: True
