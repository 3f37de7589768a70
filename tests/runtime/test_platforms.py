"""Windows, Apple's GPU and small cards, as far as they can be simulated."""

import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, T4
from second_device import SECOND, second_device
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vca_gen.attention.mixer import average_pool
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.models.network import build_network
from vca_gen.runtime import devices
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.selfcheck.probe import why_unlike_the_cpu
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.training.config import RunConfig
from vca_gen.training.planning.memory import StepMemory, room_for_a_step, settings_that_fit
from vca_gen.training.trials import TrainingJob

# The libraries have their own ways on Windows, so they are loaded first, and keep what they have taken.
AS_ON_WINDOWS = """
import os, signal, sys
import diffusers, filelock, loky, matplotlib.figure, psutil, pyarrow, sklearn.linear_model, torch._dynamo, torchvision
for name in "fork forkpty pread preadv pwrite killpg setsid sysconf getuid geteuid getpgid nice statvfs_result".split():
    delattr(os, name)
for name in "SIGKILL SIGCHLD SIGALRM SIGHUP SIGUSR1 alarm".split():
    delattr(signal, name)
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios", "pty"]))
fsync, replace = os.fsync, os.replace

def only_files_open_for_writing(handle):
    os.write(handle, b"")
    fsync(handle)

def onto_no_folder_and_no_mapped_file(source, target):
    if os.path.isdir(target) or os.path.abspath(target) in open("/proc/self/maps").read():
        raise PermissionError(target)
    replace(source, target)

os.fsync, os.replace = only_files_open_for_writing, onto_no_folder_and_no_mapped_file
from vca_gen.commands.main import main
quick = "--features filters --score-samples 4 --preview-steps 2 --decode-workers 0 --encode"
for command in (
    f"train --data-path {sys.argv[1]} --run-dir run --max-steps 2 {quick}",
    "train --run-dir run --max-steps 4",
    "sample --ckpt run --num-sampling-steps 2",
    "evaluate --ckpt run --num-fid-samples 4 --num-sampling-steps 2",
):
    assert main(command.split()) == 0
"""


@pytest.mark.slow
def test_the_main_job_runs_without_the_calls_that_windows_lacks(data, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, data], capture_output=True, text=True)
    assert done.returncode == 0 and "warning: The " not in done.stderr, done.stderr[-3000:]
    assert all((tmp_path / name).exists() for name in ("run/verdict.txt", "run/index.html", "sample.png"))


@pytest.mark.parametrize(
    ("sides", "size"), [((9, 9), (5, 5)), ((7, 12), (3, 8)), ((3, 5), (4, 4)), ((4, 5, 7), (2, 3, 3))]
)
def test_pooling_by_a_product_is_adaptive_pooling(sides, size):
    image = torch.randn(2, 3, *sides, generator=torch.Generator().manual_seed(0))
    expected = (F.adaptive_avg_pool2d if len(size) == 2 else F.adaptive_avg_pool3d)(image, size)
    with second_device():
        torch.testing.assert_close(average_pool(image.to(SECOND), size).cpu(), expected)


def test_the_probe_finds_a_device_that_computes_otherwise():
    gelu = F.gelu
    with second_device():
        assert why_unlike_the_cpu(SECOND) is None
        with mock.patch.object(F, "gelu", lambda x, **named: gelu(x, **named) * (1.01 if x.device == SECOND else 1)):
            assert "not the CPU's" in why_unlike_the_cpu(SECOND)


@pytest.mark.parametrize(("reason", "chosen"), [(None, "mps"), ("it is wrong", "cpu")])
def test_apple_s_gpu_is_taken_only_if_it_passes(reason, chosen, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "why_unlike_the_cpu", lambda _: reason)
    monkeypatch.setattr(devices, "_mps_can_be_trusted", devices._mps_can_be_trusted.__wrapped__)
    assert devices.default_device().type == chosen


class _Peak(TorchDispatchMode):
    """Counts the bytes of the storages that are alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.now, self.most = set(), 0, 0

    def _free(self, key, size):
        self.alive.remove(key)
        self.now -= size

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in self.alive:
                self.alive.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.most = max(self.most, self.now)
        return result


def peak_on_fake_tensors(config, model, images):
    """The most bytes that are alive during a real step."""
    cpu = torch.device("cpu")
    job = TrainingJob.of_run(config, model, images, cpu)

    # A fake model cannot be copied or laid in one buffer, so its average is a plain copy of the trained weights.
    def average(network, *_):
        return mock.Mock(copies=[each.detach().clone() for each in network.parameters() if each.requires_grad])

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch("torch.optim.AdamW", return_value=mock.Mock(state={})),  # It works in place, and reads its rate.
        mock.patch("vca_gen.training.step.MovingAverage", average),
        _Peak() as peak,
    ):
        trainer = job.trainer(build_network(model), Speedups(), images)
        trainer(0, job.synthetic_batch(trainer.loss, images, cpu))
    return peak.most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "images", "settings"),
    [
        ("SiT-S/2", 64, {"precision": "fp32"}),
        ("SiT-B/2", 32, {"optimizer": "muon", "micro_batch_size": 16}),
        ("SiT-L/2", 32, {"activation_checkpointing": True}),
        ("SiT-XL/2", 1, {"optimizer": "muon"}),
        ("SiT-XL/2", 16, {"trainable": ["*.bias", "y_embedder.*"]}),
    ],
)
def test_the_estimate_of_memory_is_near_the_peak(name, images, settings):
    config, model = RunConfig.parse({"precision": "bf16"} | settings), ModelConfig.parse(shape_of(name))
    size = config.micro_batch_size or images
    estimate = StepMemory(config, model, config.precision == "bf16").peak(
        size, size < images, config.activation_checkpointing
    )
    assert estimate == pytest.approx(peak_on_fake_tensors(config, model, images), rel=0.2)


def test_a_t4_is_given_what_fits_or_is_told_what_would(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: T4)
    cuda, config = torch.device("cuda"), RunConfig.parse({"optimizer": "muon", "init_from": "SiT-XL-2-256"})
    large, largest = (ModelConfig.parse(shape_of(name)) for name in ("SiT-L/2", "SiT-XL/2"))
    with pytest.raises(UserError, match="--trainable"):
        settings_that_fit(config, largest, 32, cuda)
    for model, own in ((large, config), (largest, config.replace(trainable=["*.bias", "y_embedder.*"]))):
        size, checkpointing = settings_that_fit(own, model, 64, cuda).values()
        assert (
            StepMemory(own, model, True).peak(size or 64, bool(size), checkpointing)
            < room_for_a_step(own, model, cuda)
            < 13 * 2**30
        )
