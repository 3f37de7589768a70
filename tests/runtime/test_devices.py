"""Faults that would show on a GPU or a cluster, each held by what a CPU can show of it."""

import importlib
import os
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import ROOT, example_inputs, finish, free_port, nano, relative_error, start, train_arguments
from torch.utils._python_dispatch import TorchDispatchMode

from vca_gen import UserError
from vca_gen.diffusion import flow_solvers
from vca_gen.diffusion.sampling import solve
from vca_gen.runtime import devices, graphs, launchers
from vca_gen.runtime.devices import default_device
from vca_gen.runtime.processes import Processes

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"])
def test_an_accelerate_config_that_shards_is_refused(monkeypatch, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{name}", "true")
    with pytest.raises(UserError, match="--multi_gpu or torchrun"):
        Processes(default_device()).join()


@pytest.mark.slow
def test_accelerate_s_own_settings_are_followed_or_named(data, tmp_path, monkeypatch):
    (tmp_path / "accelerate.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\nmixed_precision: bf16\n"
        "dynamo_config: {dynamo_backend: INDUCTOR}\n"
    )
    launcher = ["-m", "accelerate.commands.launch", "--config_file", "accelerate.yaml"]
    output = finish(start(*train_arguments(data, "run", "--max-steps", 1), launcher=launcher))
    assert ", bf16, not compiled" in output and "dynamo_backend has no effect here. Use --compile" in output
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    assert devices.resolve_precision("fp32", CPU) == "fp32"
    with pytest.raises(UserError, match="fp8 is not supported"):
        devices.resolve_precision("auto", CPU)


def test_a_gpu_that_pytorch_cannot_use_is_named(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The driver is too old\nMore")))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert devices.why_no_gpu() is None
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices.why_no_gpu() == "The driver is too old"


def test_a_graph_is_captured_on_its_inputs_device():
    with mock.patch.object(graphs.torch, "cuda") as cuda:
        graphed, x = graphs.Graphed(lambda x: x), mock.Mock(device=torch.device("cuda:1"))
        for _ in range(3):
            graphed(x)
    assert cuda.Stream.call_args_list == [mock.call(x.device)]
    assert cuda.device.call_args_list == [mock.call(x.device)] * 3
    assert cuda.graph.call_args.kwargs["stream"] is cuda.Stream.return_value


def test_tf32_is_set_and_restored_under_pytorch_s_newer_switches():
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with devices.tf32(False):  # It restores the usual state for the other tests.
        matmul.fp32_precision, conv.fp32_precision = "tf32", "ieee"
        for allowed in (False, True):
            with devices.tf32(allowed):
                assert matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed
                assert matmul.fp32_precision == conv.fp32_precision == ("tf32" if allowed else "ieee")
            assert (matmul.fp32_precision, conv.fp32_precision) == ("tf32", "ieee")
    assert (matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.mark.slow
def test_a_compiled_backward_pass_keeps_a_mixer_s_fp32_region():
    mixer, gradients = nano(attention="gmm", attention_options={"iterations": 1}).blocks[0].attn, []
    tokens = torch.randn(2, 16, 64, requires_grad=True)
    for call in (mixer, torch.compile(mixer, backend="aot_eager")):
        with devices.computing_in("bf16", CPU):
            output = call(tokens, (4, 4))
        gradients += torch.autograd.grad(output.float().square().sum(), tokens)
    assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("options", [{}, {"joint": False, "pool": 3}])
def test_the_compiler_s_forms_of_the_plain_path_give_the_same_numbers(monkeypatch, options):
    model, results = nano(input_size=(8, 12), attention_options=options), []
    for compiling in (False, True):
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda compiling=compiling: compiling)
        output = model(*example_inputs(model))
        trained = [each for each in model.parameters() if each.requires_grad]
        results.append([output, *torch.autograd.grad(output.square().sum(), trained)])
    assert not torch.equal(results[0][0], results[1][0])
    assert max(map(relative_error, *results)) < 1e-3


def test_dopri5_makes_no_float64_tensor_for_a_device_without_them(monkeypatch):
    importlib.import_module("torchdiffeq")  # Its tables are float64, on the CPU.

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64 or result.shape in ((), (2,)), function
            return result

    assert devices.widest_float(torch.device("mps")) == torch.float32
    monkeypatch.setattr(flow_solvers, "widest_float", lambda _: torch.float32)
    with Watch():
        end = solve(lambda x, t: -x, torch.ones(3), "dopri5", 1)
    assert end.tolist() == pytest.approx([1 / torch.e] * 3, rel=2e-3)


SRUN = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "gpu[03-04]", "SLURM_JOB_ID": "7"}


@pytest.mark.slow
def test_the_tasks_of_a_plain_srun_are_one_job(data, monkeypatch):
    one_node = SRUN | {"SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port())}
    tasks = []
    for rank in "01":
        with mock.patch.dict(os.environ, one_node, SLURM_PROCID=rank, SLURM_LOCALID=rank):
            tasks.append(start(*train_arguments(data, "run", "--max-steps", 1)))
    assert ["2 x CPU" in finish(task) for task in tasks] == [True, False]


def test_srun_s_variables_become_torchrun_s_or_are_refused(monkeypatch, caplog):
    def joined(**variables):
        monkeypatch.setattr(launchers, "os", SimpleNamespace(environ=variables))
        launchers.join_srun_tasks()
        return [variables.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")]

    monkeypatch.setattr(launchers.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="gpu03\ngpu04\n"))
    second = SRUN | {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    assert joined(**second) == ["1", "2", "1", "gpu03"]
    assert joined(**second, WORLD_SIZE="16", RANK="9") == ["9", "16", None, None]
    assert joined(**SRUN, SLURM_PROCID="0", SLURM_PTY_PORT="1") == [None] * 4
    assert joined(SLURM_PROCID="0", SLURM_NTASKS="2") == [None] * 4 and "Put srun before it" in caplog.text
    with pytest.raises(UserError, match="Each would train alone"):
        joined(SLURM_PROCID="1", SLURM_NTASKS="2")


def test_ranks_may_not_share_a_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    for visible in (3, 1):  # A scheduler may show each task one card, and then the cards' identities decide.
        launchers.check_ranks_have_gpus(visible)
    with pytest.raises(UserError, match="3 processes and 2 GPU"):
        launchers.check_ranks_have_gpus(2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="one card"))
    with pytest.raises(UserError, match="2 processes share 1 GPU"):
        Processes._refuse_shared_gpus(SimpleNamespace(device=CPU, count=2, gather=lambda own: [own] * 2))


@pytest.mark.parametrize(("status", "requeued"), [(143, True), (0, False), (2, False)])
def test_the_slurm_example_requeues_only_a_run_that_was_asked_to_stop(tmp_path, status, requeued):
    for name, body in (("srun", f"exit {status}"), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    ended = subprocess.run(["bash", ROOT / "docs/examples/train.slurm"], env=variables, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (status, "requeue 7\n" * requeued)


@pytest.mark.parametrize(
    ("own_address", "environment", "refused"),
    [
        ("127.0.1.1", {"MASTER_ADDR": "other"}, True),
        ("127.0.1.1", {"MASTER_ADDR": "other", "GLOO_SOCKET_IFNAME": "mine"}, False),
        ("127.0.1.1", {"MASTER_ADDR": "me", "LOCAL_WORLD_SIZE": "4"}, False),
        ("127.0.1.1", {"MASTER_ADDR": "127.0.0.1"}, False),
        ("192.0.2.1", {"MASTER_ADDR": "other"}, False),
    ],
)
def test_a_node_that_the_others_could_not_reach_is_refused(monkeypatch, own_address, environment, refused):
    """Every socket here is a mock."""
    monkeypatch.setattr(
        launchers, "socket", SimpleNamespace(gethostname=lambda: "me", gethostbyname={"me": own_address}.get)
    )
    monkeypatch.setattr(
        launchers, "os", SimpleNamespace(environ={"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"} | environment)
    )
    with pytest.raises(UserError, match="Set GLOO_SOCKET_IFNAME") if refused else nullcontext():
        launchers.require_gloo_interface()
