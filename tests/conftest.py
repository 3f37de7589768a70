import gc
import os
from unittest import mock

import pytest
import torch
from helpers import train, write_images
from PIL import Image

import vca_gen.public  # noqa: F401 (it makes every registry)
from vca_gen.evaluation.metrics import resnet as resnet_module
from vca_gen.runtime import plugins, timing
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.registry import REGISTRIES
from vca_gen.training import tracking

# One thread each, since the suite runs a worker a core, and subprocesses must round as this one does.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def libraries_set_aside():
    """Otherwise every full collection walks each library that an earlier test imported, for a second or more."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VCA_GEN_CACHE", str(tmp_path / "downloads"))


@pytest.fixture(autouse=True)
def own_registries():
    """What a test's plugin registers leaves with the test."""
    tables = [*REGISTRIES.values(), plugins._LOADED]
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)


@pytest.fixture(autouse=True)
def few_calls_for_each_timing(monkeypatch):
    """No test judges a speed, so none needs a steady figure."""
    seconds_each = timing._seconds_each
    monkeypatch.setattr(timing, "_seconds_each", lambda work, calls: seconds_each(work, min(calls, CALLS_UNTIL_STEADY)))


@pytest.fixture(autouse=True)
def blank_loss_plots(request, monkeypatch):
    """Drawing the plot is half of a tiny run's time. Runs that tests share, and those marked plots, draw real ones."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(
            tracking, "plot_curves", lambda path, _: save_picture(Image.new("RGB", (8, 8)), path, "plot")
        )


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """21 images, so that batches of 8 straddle the ends of epochs."""
    return write_images(tmp_path_factory.mktemp("data"), {"cat": 7, "dog": 8, "red panda": 6})


@pytest.fixture(scope="session")
def sit_run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("sit"), "--max-steps", 40, "--ckpt-every", 20, "--sample-every", 40)


@pytest.fixture(scope="session")
def dit_run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("dit"), "--max-steps", 20, model="DiT-Nano/2")


def save_small_vae(folder, seed=0):
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        latent_channels=5,
        scaling_factor=0.7,
        shift_factor=0.2,
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def vae_folder(tmp_path_factory):
    """The real class with seeded weights: stride 2 and five channels, so that nothing can assume SD's."""
    return save_small_vae(tmp_path_factory.mktemp("vae"))


@pytest.fixture(scope="session")
def inception_weights(tmp_path_factory):
    """Seeded weights for the real network, scaled so that images still differ at its far end."""
    from torch_fidelity import FeatureExtractorInceptionV3

    torch.manual_seed(0)
    with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        network = FeatureExtractorInceptionV3("inception", ["2048"], "unused")
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
    network.fc.bias.normal_()
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The real class, small and seeded."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=4)
    Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist crashes on captured text that is not valid Unicode, such as a logged path with a Latin-1 name."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def no_resnet(request, monkeypatch):
    """A run must score alike with and without the hub, so only tests that ask for `resnet` can have it."""

    def refuse():
        raise UserError("Could not download it.")

    if "resnet" not in request.fixturenames:
        monkeypatch.setattr(resnet_module, "resnet_weights", refuse)


@pytest.fixture
def resnet():
    """The real weights' file."""
    try:
        return resnet_module.resnet_weights()
    except UserError as error:
        pytest.skip(f"The hub did not give it: {error}")
