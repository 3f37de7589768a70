"""Holds the fused ops to the plain form in float64. The interpreter's tests and the GPU's share it."""

import copy
import functools

import torch
from helpers import relative_error

from vca_gen import VisualContrastAttention, set_backend
from vca_gen.models.config import BlockOptions, ModelConfig
from vca_gen.models.layers import Block


def directly(work, *inputs):
    return work(*inputs)


def _errors(fused, run, inputs, dtype, tiles, call=directly):
    """The relative error of the output, of each input's gradient and of each parameter's."""
    exact = copy.deepcopy(fused).double()
    set_backend(fused, "triton", tiles)
    set_backend(exact, "reference")
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    theirs = [tensor.double().requires_grad_() for tensor in inputs]
    with torch.autocast(inputs[0].device.type, dtype, enabled=dtype != torch.float32):
        output = call(functools.partial(run, fused), *ours)
    expected, upstream = run(exact, *theirs), torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    errors = {"output": relative_error(output, expected)}
    for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        for part, pair in enumerate(zip(mine.grad.chunk(3, -1), other.grad.chunk(3, -1), strict=True)):
            errors[f"input {index}, third {part}"] = relative_error(*pair)
    for (name, mine), other in zip(fused.named_parameters(), exact.parameters(), strict=True):
        if "lambda" in name:
            # The norm cancels nearly all of this sum, but not its rounding. The gain's gradient has the same terms.
            size = other.norm() * exact.get_parameter(name.replace("lambda_vectors", "gain")).grad.norm()
            errors[name] = ((mine.grad - other.grad).norm() / size.clamp(min=other.grad.norm())).item()
        elif other.grad is not None:
            errors[name] = relative_error(mine.grad, other.grad)
    return errors


def mixer_errors(head_size, grid, pool, dtype, device="cpu", batch=2, heads=2, prefix=0, tiles=None, **options):
    torch.manual_seed(0)
    layer = VisualContrastAttention(heads * head_size, heads, pool, **options).to(device)
    for stage in (layer.stage1, layer.stage2):
        stage.gain.data.uniform_(0.5, 1.5)
        stage.lambda_vectors.data *= 0.3
    # Where the two maps of a row nearly cancel, the norm magnifies anyone's rounding without bound. A small lambda and
    # streams that are not far apart keep every row clear of that.
    layer.embedding.data *= 0.25
    qkv = torch.randn(batch, prefix + grid[0] * grid[1], 3 * heads * head_size, device=device).to(dtype)
    return _errors(layer, lambda module, packed: module.mix(packed, grid), [qkv], dtype, {"VCA": tiles})


def block_errors(width, heads, grid, dtype, device="cpu", call=directly, tiles=None, modern=False):
    torch.manual_seed(0)
    options = BlockOptions(norm="rms", mlp="swiglu", rope=True, qk_norm=True) if modern else BlockOptions()
    mixer = VisualContrastAttention(width, heads, (2, 2))
    mixer.take_block_options(options.qk_norm)
    block = Block(
        mixer, ModelConfig(family="DiT", depth=1, width=width, num_heads=heads, patch_size=2, **dict(options))
    ).to(device)
    for norm in filter(None, (block.norm1, block.norm2)):
        norm.weight.data.uniform_(0.5, 1.5)
    inputs = [torch.randn(2, grid[0] * grid[1], width, device=device) + 0.5, torch.randn(2, width, device=device)]
    chosen = {"adaLN": tiles, "VCA": "by-phase" if tiles == "two-rows" else None}
    return _errors(block, lambda module, *tensors: module(*tensors, grid), inputs, dtype, chosen, call)


def assert_within(errors, tolerance):
    too_large = {name: error for name, error in errors.items() if not error < tolerance}
    assert not too_large, too_large
