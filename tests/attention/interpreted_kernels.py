"""Run by test_kernels.py in a process of its own, since Triton picks its interpreter at import."""

import pytest
import quick_interpreter  # noqa: F401
import torch
from helpers import relative_error
from kernel_checks import assert_within, block_errors, mixer_errors
from torch.utils.checkpoint import checkpoint

from vca_gen import set_backend, swap_attention
from vca_gen.attention.kernels.adaln import adaln_forward
from vca_gen.attention.kernels.vca_fused import vca_forward


# The interpreter runs one program after another. fp32 proves the indexing of several, so one will do for fp16.
@pytest.mark.parametrize(("dtype", "tolerance", "count"), [(torch.float32, 1e-5, 2), (torch.float16, 3e-3, 1)])
@pytest.mark.parametrize(
    ("head_size", "grid", "pool", "options"),
    [
        (32, (4, 4), (2, 2), {}),
        (64, (2, 8), (8, 8), {"local": False}),
        (72, (7, 5), (3, 2), {"joint": False, "half_scale": True}),
        (72, (8, 8), (8, 8), {}),
        (72, (9, 8), (4, 4), {"prefix": 2, "tiles": "joined-wide"}),
        (32, (3, 4), (2, 2), {"prefix": 70, "tiles": "by-phase"}),
    ],
)
def test_mixer(head_size, grid, pool, options, dtype, tolerance, count):
    assert_within(mixer_errors(head_size, grid, pool, dtype, batch=count, heads=count, **options), tolerance)


@pytest.mark.parametrize(
    ("head_size", "grid", "options"),
    [
        (72, (19, 27), {"batch": 1, "heads": 2}),
        (32, (19, 27), {"batch": 2, "heads": 1, "prefix": 1, "tiles": "by-phase"}),
    ],
)
def test_tokens_split_over_programs(head_size, grid, options):
    assert_within(mixer_errors(head_size, grid, (7, 7), torch.float32, **options), 1e-5)


def test_a_swapped_vit_takes_the_kernels():
    import timm

    torch.manual_seed(0)
    shape = {"img_size": 48, "depth": 1, "embed_dim": 64, "num_heads": 2, "num_classes": 5}
    model, images = swap_attention(timm.create_model("deit_tiny_patch16_224", **shape)), torch.randn(2, 3, 48, 48)
    plain = model(images)
    set_backend(model, "triton")
    assert 0 < relative_error(model(images), plain) < 1e-5


def compiled(block, *inputs):
    return torch.compile(block, backend="aot_eager", fullgraph=True)(*inputs)


def recomputed(block, *inputs):
    return checkpoint(block, *inputs, use_reentrant=False)


@pytest.mark.parametrize(("call", "tiles"), [(compiled, "four-rows"), (recomputed, "two-rows")])
def test_block_under_autocast(call, tiles):
    assert_within(block_errors(96, 3, (7, 5), torch.float16, call=call, tiles=tiles), 5e-3)


@pytest.mark.parametrize(("call", "tiles"), [(compiled, "four-rows"), (recomputed, "two-rows")])
def test_the_block_s_options_stay_on_the_kernels(call, tiles):
    assert_within(block_errors(64, 2, (4, 5), torch.float32, call=call, tiles=tiles, modern=True), 1e-4)


def test_the_ops_keep_their_contracts():
    shapes = [(1, 16, 96), (2, 4, 32), (2,), (2, 32), (10, 32)]
    tensors = [torch.rand(shape, requires_grad=True) for shape in shapes]
    torch.library.opcheck(vca_forward, (*tensors, 1, [4, 4], [2, 2], 0.2, True, "joined"))
    torch.library.opcheck(adaln_forward, (*torch.rand(2, 1, 5, 32), *torch.rand(1, 96).chunk(3, 1)))
