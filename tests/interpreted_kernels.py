"""Run by test_kernels.py in a process of its own, since Triton picks its interpreter at import."""

import pytest
import torch
from kernel_checks import assert_within, block_errors, mixer_errors
from torch.utils.checkpoint import checkpoint

from vca_gen.ops.adaln import adaln_forward
from vca_gen.ops.vca_fused import vca_forward


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize(
    ("head_size", "grid", "pool", "options"),
    [
        (32, (4, 4), (2, 2), {}),
        (64, (2, 8), (8, 8), {"local": False}),
        (72, (7, 5), (3, 2), {"joint": False, "half_scale": True}),
        (72, (8, 8), (8, 8), {}),
    ],
)
def test_mixer(head_size, grid, pool, options, dtype, tolerance):
    assert_within(mixer_errors(head_size, grid, pool, dtype, **options), tolerance)


def test_tokens_split_over_programs():
    assert_within(mixer_errors(32, (19, 30), (7, 7), torch.float32, batch=1, heads=1), 1e-5)


def compiled(block, *inputs):
    return torch.compile(block, backend="aot_eager", fullgraph=True)(*inputs)


def recomputed(block, *inputs):
    return checkpoint(block, *inputs, use_reentrant=False)


@pytest.mark.parametrize("call", [compiled, recomputed])
def test_block_under_autocast(call):
    assert_within(block_errors(96, 3, (7, 5), torch.float16, call=call), 5e-3)


def test_the_ops_keep_their_contracts():
    shapes = [(1, 16, 96), (2, 4, 32), (2,), (2, 32), (10, 32)]
    torch.library.opcheck(
        vca_forward, (*(torch.rand(shape, requires_grad=True) for shape in shapes), 1, [4, 4], [2, 2], 0.2, True)
    )
    torch.library.opcheck(adaln_forward, (*torch.rand(2, 1, 5, 32), *torch.rand(1, 96).chunk(3, 1)))
