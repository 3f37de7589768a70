"""Compiles every kernel for a GPU that need not be present, by intercepting the real launches."""

from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vca_gen.attention.vca import VisualContrastAttention
from vca_gen.models.block import Block
from vca_gen.ops.backend import HasKernels

POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


@contextmanager
def compiling_for(capability):
    compiled = []

    def compile_instead(kernel, *args, grid, warmup, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
        values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        pointers = {name: POINTERS[value.dtype] for name, value in values.items() if isinstance(value, torch.Tensor)}
        source = ASTSource(
            kernel,
            {name: pointers.get(name, "constexpr") for name in kernel.arg_names},
            {name: value for name, value in values.items() if name not in pointers},
            {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers},
        )
        compiled.append(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options))

    with mock.patch.object(triton.JITFunction, "run", compile_instead):
        yield compiled


def compile_block(capability, width, heads, dtype, side=16):
    block = Block(width, VisualContrastAttention(width, heads))
    stream = torch.zeros(1, side * side, width, requires_grad=True)
    with compiling_for(capability) as compiled, mock.patch.object(HasKernels, "obstacle", return_value=None):
        with torch.autocast("cpu", dtype):
            out = block(stream, torch.zeros(1, width), (side, side))
        out.sum().backward()
    return compiled
