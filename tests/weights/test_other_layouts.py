"""REPA's and LightningDiT's files in, and the original's and diffusers' layouts out."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, cli, example_inputs, logged, nano, refusal, relative_error, same_bits, train

from vca_gen import Pipeline, load_model

MODERN = {"norm": "rms", "mlp": "swiglu", "rope": True, "qk_norm": True}


def fine_tunes(data, *flags):
    cli("train", "--init-from", "theirs.pt", "--data-path", data, "--run-dir", "tuned", *TINY, "--max-steps", 1, *flags)
    return len(logged(Path("tuned"))) == 1


@pytest.mark.parametrize("released", [False, True])
def test_repa_s_time_is_turned_round(data, released):
    theirs = nano("SiT-Nano/2", attention="softmax", in_channels=3, learn_sigma=False)
    tensors = dict(theirs.state_dict()) | {"projectors.0.0.weight": torch.ones(2, 64)}
    if released:
        tensors = {
            name.replace("blocks.2", "decoder_blocks.0").replace("blocks.3", "decoder_blocks.1"): each
            for name, each in tensors.items()
        }
    flags = argparse.Namespace(model="SiT-Nano/2", path_type="cosine", prediction="v", resolution=8, proj_coeff=0.5)
    torch.save(
        tensors if released else {"model": tensors, "ema": tensors, "args": flags, "steps": 400_000}, "theirs.pt"
    )
    pipeline, (x, t, y) = Pipeline.from_pretrained("theirs.pt"), example_inputs(theirs)
    assert relative_error(pipeline.model(x, t, y), -theirs(x, 1 - t, y)) < 1e-5
    assert pipeline.card.flow.path_type == ("linear" if released else "gvp") and fine_tunes(data)


def test_lightning_dit_s_file_with_its_statistics(data, vae_folder, capsys):
    theirs = nano(
        "SiT-Nano/1", attention="softmax", in_channels=5, input_size=4, learn_sigma=False, model_options=MODERN
    )
    tensors = dict(theirs.state_dict()) | {f"feat_rope.freqs_{wave}": torch.ones(16, 32) for wave in ("cos", "sin")}
    config = {
        "data": {"image_size": 8, "num_classes": 5},
        "model": {"model_type": "LightningDiT-B/1"},
        "transport": {"path_type": "Linear", "prediction": "velocity", "loss_weight": None},
    }
    torch.save({"model": tensors, "ema": tensors, "opt": {}, "config": config}, "theirs.pt")
    torch.save({"mean": torch.ones(1, 5, 1, 1), "std": torch.full((1, 5, 1, 1), 4.0)}, "latents_stats.pt")
    cli("convert", "theirs.pt", "--vae", vae_folder, "--latent-stats", "latents_stats.pt", "--out", "ours")
    assert "--latent-stats" not in capsys.readouterr().err
    cli("convert", "theirs.pt", "--vae", vae_folder, "--out", "unscaled")
    assert "--latent-stats" in capsys.readouterr().err
    pipeline, inputs = Pipeline.from_pretrained("ours"), example_inputs(theirs)
    assert torch.equal(pipeline.model(*inputs), theirs(*inputs)) and pipeline.autoencoder.scaling == (
        [1] * 5,
        [0.25] * 5,
    )
    assert pipeline([0], num_steps=2).images[0].size == (8, 8) and fine_tunes(data, "--vae", vae_folder)


@pytest.fixture(scope="module")
def plain_dit(data, vae_folder, tmp_path_factory):
    vae = shutil.copytree(vae_folder, tmp_path_factory.mktemp("unshifted") / "vae")
    (vae / "config.json").write_text(json.dumps(json.loads((vae / "config.json").read_text()) | {"shift_factor": None}))
    return train(
        data,
        tmp_path_factory.mktemp("plain"),
        "--vae",
        vae,
        "--attention",
        "softmax",
        "--max-steps",
        20,
        model="DiT-Nano/2",
    )


def test_the_original_layout_is_a_bare_state_dict(plain_dit, sit_run, capsys):
    cli("export", plain_dit, "--layout", "original", "--out", "model.pt")
    assert same_bits(torch.load("model.pt", weights_only=True), load_model(plain_dit).state_dict())
    assert "left alone" in refusal(capsys, "export", plain_dit, "--layout", "original", "--out", "model.pt")
    assert "with vca attention" in refusal(capsys, "export", sit_run, "--layout", "original", "--out", "other.pt")


def test_diffusers_draws_our_pictures_from_its_own_pipeline(plain_dit, sit_run, capsys):
    from diffusers import DiTPipeline

    cli("export", plain_dit, "--layout", "diffusers", "--out", "pipeline")
    theirs, ours = DiTPipeline.from_pretrained("pipeline"), Pipeline.from_pretrained(plain_dit)
    x, t, y = example_inputs(ours.model)
    assert relative_error(theirs.transformer(x, t, y).sample, ours.model(x, t, y)) < 0.03
    assert relative_error(theirs.transformer(x, t, y * 0 + 1000).sample, ours.model(x, t, y * 0 + 3)) < 0.03
    drawn = theirs(theirs.get_label_ids(["dog"]), 2.0, torch.Generator().manual_seed(0), 100, "np").images
    mine = ours("dog", 2.0, num_steps=100, sampler="ddim", generator=torch.Generator().manual_seed(0), output_type="np")
    assert np.abs(drawn - mine.images).mean() < 0.1 * drawn.std()
    assert "a flow objective" in refusal(capsys, "export", sit_run, "--layout", "diffusers", "--out", "other")
