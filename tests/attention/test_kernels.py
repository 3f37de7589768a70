"""The kernels without a GPU: their numbers in Triton's interpreter, and their compilation for real targets."""

import math
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, nano, refusal, relative_error, train_arguments

from vca_gen.attention import backend
from vca_gen.attention.kernels.linear import OneDnnLinear, use_onednn

pytest.importorskip("triton", reason="Triton comes with torch on Linux only")
# The least that any card of that generation gives one program.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.slow
def test_every_output_and_gradient_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/attention/interpreted_kernels.py"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]


# The widest head goes to the generation with the least shared memory.
@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"), [(80, torch.float16, 64), (89, torch.bfloat16, 72), (90, torch.bfloat16, 64)]
)
@pytest.mark.slow
def test_kernels_compile_and_fit_registers_and_shared_memory(capability, dtype, head_size):
    """The default launches at 256 tokens, with every phase but one. benchmarks/kernel_resources.py has the rest."""
    from cross_compile import compile_block, stack_bytes

    kernels = compile_block(capability, 4 * head_size, 4, dtype)
    assert {kernel.name for kernel in kernels} == {"vca_forward", "vca_backward", "adaln_forward", "adaln_backward"}
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
    assert max(map(stack_bytes, kernels)) <= 128


def test_a_long_sequence_fills_a_large_gpu_and_a_short_one_takes_one_launch(monkeypatch):
    import triton
    from cross_compile import run_block

    launches = []
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda kernel, *_, grid, **__: launches.append((kernel.__name__, grid))
    )
    run_block(24, 6, torch.bfloat16, side=64, batch=16)
    assert min(math.prod(grid) for name, grid in launches if name == "vca_forward") >= 4 * 132
    launches.clear()
    run_block(24, 6, torch.bfloat16, batch=32)
    assert [name for name, _ in launches if "vca" in name] == ["vca_forward", "vca_backward"]


def test_an_explicit_triton_that_cannot_run_is_an_error(data, capsys):
    arguments = train_arguments(data, "run", "--backend", "triton", "--precision", "fp32", "--max-steps", 1)
    assert "--backend triton cannot run" in refusal(capsys, *arguments)


def test_auto_says_what_the_kernels_do_not_cover(monkeypatch):
    monkeypatch.setattr(backend, "why_no_kernels", lambda *_: None)
    model = nano(attention_options={"pool": 16})
    backend.set_backend(model, "auto", {"adaLN": "four-rows", "VCA": "joined"})
    verdict = backend.describe_backend(model, torch.device("cuda"), torch.bfloat16)
    assert "adaLN: triton" in verdict and "VCA: reference (the kernels cover 2-D pools of up to 64 cells)" in verdict


@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(128, 130, True), (131, 128, False), (5, 3, True)])
def test_the_onednn_layer_is_torch_s_and_compiles_as_one_graph(inputs, outputs, bias):
    layer, tokens = torch.nn.Linear(inputs, outputs, bias), torch.randn(3, inputs, 90).mT.requires_grad_()
    results = []
    for on in (False, True):
        use_onednn(layer, on)
        output = torch.compile(layer.forward, fullgraph=True, backend="eager")(tokens)
        results.append([output, *torch.autograd.grad(output.square().sum(), [tokens, *layer.parameters()])])
    assert type(layer) is OneDnnLinear and max(map(relative_error, *results)) < 1e-5
