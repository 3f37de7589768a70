"""Published weights by name, on seeded files in a local cache of the hub, and the tiny decoder."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, cli, example_inputs, nano, refusal

from vca_gen import Pipeline, load_model
from vca_gen.weights.released import RELEASED


@pytest.fixture
def hub_folder(monkeypatch, tmp_path):
    """Gives the folder in which the hub's client looks for a repository's files. The hub itself is never asked."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def folder(repository, revision=None):
        root, revision = tmp_path / "hub" / f"models--{repository.replace('/', '--')}", revision or "a" * 40
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text(revision)
        (root / "snapshots" / revision).mkdir(parents=True)
        return root / "snapshots" / revision

    return folder


@pytest.fixture
def released_sit(hub_folder, monkeypatch):
    monkeypatch.setattr("vca_gen.weights.importers.original.USUAL_HEADS", {64: 2})
    model, release = nano("SiT-Nano/2", attention="softmax", in_channels=3), RELEASED["SiT-S-2-256"]
    torch.save(dict(model.state_dict()), hub_folder(release.hub_id, release.revision) / "SiT-S-2-256.pt")
    return model.eval()


@pytest.mark.parametrize("name", ["SiT-S-2-256", "nyu-visionx/SiT-collections/SiT-S-2-256.pt"])
def test_weights_open_by_name_and_by_their_place_on_the_hub(released_sit, name):
    ours, inputs = load_model(name), example_inputs(released_sit)
    assert ours.config.family == "SiT" and torch.equal(ours(*inputs), released_sit(*inputs))
    cli("download", "--ckpt", name)


def test_a_fine_tune_s_export_names_its_base_and_that_licence(released_sit, data):
    cli("train", "--init-from", "SiT-S-2-256", "--data-path", data, "--run-dir", "run", *TINY, "--max-steps", 1)
    cli("export", "run", "--out", "shared")
    assert "license: mit\nbase_model: nyu-visionx/SiT-collections\n" in Path("shared/README.md").read_text()


def test_a_non_commercial_licence_cannot_be_dropped(capsys):
    torch.save(dict(nano(attention="softmax", in_channels=3).state_dict()), "DiT-XL-2-256x256.pt")
    command = ["export", "DiT-XL-2-256x256.pt", "--num-heads", 2, "--out", "shared", "--license", "mit"]
    assert "must keep its cc-by-nc-4.0" in refusal(capsys, *command)


def test_a_name_that_is_misspelt_or_not_served_is_said_plainly(hub_folder, capsys):
    assert "SiT-S-2-256" in refusal(capsys, "sample", "--ckpt", "SiT-S-2-265")
    assert "the hub did not give it" in refusal(capsys, "sample", "--ckpt", "SiT-B-2-256")


def test_a_training_file_of_jit_opens():
    options = {"norm": "rms", "mlp": "swiglu", "rope": True, "qk_norm": True, "learn_sigma": False}
    options |= {"bottleneck": 16, "class_tokens": 3}
    model = nano("SiT-Nano/4", attention="softmax", in_channels=3, model_options=options).eval()
    tensors = dict(model.state_dict())
    for ours, theirs in (("x_embedder.proj", "x_embedder.proj1"), ("x_embedder.widen", "x_embedder.proj2")):
        tensors = {name.replace(f"{ours}.", f"{theirs}."): each for name, each in tensors.items()}
    tensors["in_context_posemb"] = tensors.pop("class_positions")
    tensors["x_embedder.proj2.weight"] = tensors["x_embedder.proj2.weight"][..., None, None]
    average = {f"net.{name}": each for name, each in tensors.items()}
    other = {name: 2 * each for name, each in average.items()}
    flags = {"model": "JiT-B/16", "img_size": 8, "class_num": 5, "noise_scale": 2.0}
    torch.save({"model": other, "model_ema1": average, "model_ema2": other, "args": flags}, "checkpoint-last.pth")
    pipeline, inputs = Pipeline.from_pretrained("checkpoint-last.pth", num_heads=2), example_inputs(model)
    assert torch.equal(pipeline.model(*inputs), model(*inputs))
    assert (pipeline.card.flow.prediction, pipeline.card.flow.noise_scale, pipeline.card.vae) == ("data", 2, "none")


def test_the_tiny_decoder_takes_latents_as_the_model_gives_them_and_is_only_for_looking(hub_folder, data, capsys):
    from diffusers import AutoencoderTiny

    torch.manual_seed(0)
    theirs = AutoencoderTiny().eval()
    for layer in theirs.decoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.xavier_normal_(layer.weight)
    theirs.save_pretrained(hub_folder("madebyollin/taesd"))
    torch.save(dict(nano("SiT-Nano/2", input_size=4).state_dict()), "ours.pt")
    pipeline = Pipeline.from_pretrained("ours.pt", vae="tiny", family="SiT", num_heads=2)
    latents = pipeline([0], num_steps=2, output_type="latent", seed=0).images
    expected = (theirs.decode(latents).sample.detach() / 2 + 0.5).clamp(0, 1)
    assert expected.std() > 0.02 and np.allclose(
        pipeline([0], num_steps=2, output_type="pt", seed=0).images, expected, atol=3e-3
    )
    for command in (
        ["evaluate", "--ckpt", "ours.pt", "--model", "SiT-Nano/2", "--ref", data, "--features", "pixels"],
        ["train", "--model", "SiT-Nano/2", "--data-path", data, "--image-size", 32],
        ["encode", data, "--out", "cache", "--image-size", 32],
    ):
        assert re.search("only for looking|never scored", refusal(capsys, *command, "--vae", "tiny"))
