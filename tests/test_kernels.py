"""The kernels without a GPU: their numbers in Triton's interpreter, and their compilation for real targets."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, nano, refusal, train_arguments

from vca_gen.ops import backend
from vca_gen.runtime import checked_gpus
from vca_gen.training.speed import SpeedConfig

pytest.importorskip("triton", reason="Triton comes with torch on Linux only")
# The least that any card of that generation gives one program.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


def test_every_output_and_gradient_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/interpreted_kernels.py"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_kernels_compile_and_fit_at_xl_s_head_size(capability, dtype):
    from cross_compile import compile_block

    kernels = compile_block(capability, 288, 4, dtype)
    assert len({kernel.name for kernel in kernels}) == 9
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY[capability] for kernel in kernels)


def test_an_explicit_triton_that_cannot_run_is_an_error(data, capsys):
    arguments = train_arguments(data, "run", "--backend", "triton", "--precision", "fp32", "--max-steps", 1)
    assert "--backend triton cannot run" in refusal(capsys, *arguments)


def test_auto_keeps_off_a_gpu_that_has_not_been_checked(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for checked, trusted in (((), False), (((9, 0),), True)):
        monkeypatch.setattr(checked_gpus, "CHECKED", checked)
        speed = SpeedConfig(precision="bf16").on_device(gpu, 1)
        assert speed.compile and speed.cuda_graph == trusted
        assert ("not been checked" in backend.describe_backend(nano(), gpu, torch.bfloat16)) != trusted


def test_auto_says_what_the_kernels_do_not_cover(monkeypatch):
    monkeypatch.setattr(backend, "hardware_obstacle", lambda *_: None)
    verdict = backend.describe_backend(nano(attention_options={"pool": 16}), torch.device("cuda"), torch.bfloat16)
    assert "adaLN: triton" in verdict and "VCA: reference (the kernels cover 2-D pools of up to 64 cells)" in verdict
