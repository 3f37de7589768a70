"""Compiles every kernel for a GPU that need not be present, by intercepting the real launches."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vca_gen.attention.backend import HasKernels, set_backend
from vca_gen.attention.vca import VisualContrastAttention
from vca_gen.models.config import ModelConfig
from vca_gen.models.layers import Block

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


def stack_bytes(kernel):
    """Of one thread: what did not fit in its registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def run_block(width, heads, dtype, side=16, batch=1, tiles=None):
    block = Block(
        VisualContrastAttention(width, heads),
        ModelConfig(family="DiT", depth=1, width=width, num_heads=heads, patch_size=2),
    )
    set_backend(block, "triton", tiles)
    stream = torch.zeros(batch, side * side, width, requires_grad=True)
    with mock.patch.object(HasKernels, "why_plain", return_value=None), torch.autocast("cpu", dtype):
        out = block(stream, torch.zeros(batch, width), (side, side))
    out.sum().backward()


def compile_block(capability, *shape, **options):
    with compiling_for(capability) as compiled:
        run_block(*shape, **options)
    return compiled
