"""REPA's and LightningDiT's files in, and the original's and diffusers' layouts out."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, cli, example_inputs, logged, nano, randomised, refusal, relative_error, same_bits, train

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
    assert "--latent-stats" in refusal(capsys, "convert", "theirs.pt", "--vae", vae_folder, "--out", "unscaled")
    cli("convert", "theirs.pt", "--out", "unscaled")
    assert "--latent-stats" in refusal(capsys, "sample", "unscaled", "--vae", vae_folder)
    pipeline, inputs = Pipeline.from_pretrained("ours"), example_inputs(theirs)
    assert torch.equal(pipeline.model(*inputs), theirs(*inputs)) and pipeline.autoencoder.scaling == (
        [1] * 5,
        [0.25] * 5,
    )
    assert pipeline([0], num_steps=2, seed=0).images[0].size == (8, 8) and fine_tunes(
        data, "--vae", vae_folder, "--latent-stats", "latents_stats.pt"
    )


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


def lightning_file(theirs=None, **sections):
    theirs = theirs or nano("SiT-Nano/1", attention="softmax", in_channels=5, input_size=4, learn_sigma=False)
    config = {"data": {"image_size": 8, "num_classes": 5, "latent_norm": False} | sections.pop("data", {})} | sections
    torch.save(
        {"ema": theirs if isinstance(theirs, dict) else dict(theirs.state_dict()), "config": config}, "theirs.pt"
    )


def decoded_by_hand(vae_folder, latents):
    from diffusers import AutoencoderKL

    with torch.no_grad():
        return (AutoencoderKL.from_pretrained(vae_folder).decode(latents).sample / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize("normalised", [True, False])
def test_lightning_dit_s_multiplier_is_followed_also_after_convert(vae_folder, normalised):
    lightning_file(data={"latent_norm": normalised, "latent_multiplier": 0.18215})
    torch.save({"mean": torch.ones(1, 5, 1, 1), "std": torch.full((1, 5, 1, 1), 0.5)}, "stats.pt")
    stats, (mean, std) = ({"latent_stats": "stats.pt"}, (1, 0.5)) if normalised else ({}, (0, 1))
    cli("convert", "theirs.pt", "--vae", vae_folder, *["--latent-stats", "stats.pt"] * normalised, "--out", "ours")
    cli("convert", "theirs.pt", "--out", "later")
    for source, told in (
        ("theirs.pt", stats | {"vae": vae_folder}),
        ("ours", {}),
        ("later", stats | {"vae": vae_folder}),
    ):
        pipeline = Pipeline.from_pretrained(source, **told)
        latents, images = (pipeline([0], num_steps=2, output_type=kind, seed=0).images for kind in ("latent", "pt"))
        assert (images - decoded_by_hand(vae_folder, latents * std / 0.18215 + mean)).abs().max() < 0.005


def test_lightning_dit_s_sampling_is_followed_or_refused_by_name(data, vae_folder, capsys):
    sample = {"mode": "ODE", "sampling_method": "euler", "num_sampling_steps": 4, "cfg_scale": 6.7, "atol": 1e-6}
    sample |= {"cfg_interval_start": 0.125, "timestep_shift": 0.3, "reverse": False}
    lightning_file()
    ours = {
        "sampler": "euler",
        "num_steps": 3,
        "cfg_channels": 3,
        "guidance_interval": (0, 0.875),
        "output_type": "latent",
    }
    expected = Pipeline.from_pretrained("theirs.pt", vae=vae_folder, time_shift=1 / 0.3)(
        [1], 6.7, **{"seed": 0} | ours
    ).images
    Path("theirs.yaml").write_text(json.dumps({"data": {"image_size": 8, "latent_norm": False}, "sample": sample}))
    cli("convert", "theirs.pt", "--source-config", "theirs.yaml", "--vae", vae_folder, "--out", "ours")
    assert torch.equal(Pipeline.from_pretrained("ours")([1], output_type="latent", seed=0).images, expected)
    lightning_file(sample=sample)
    pipeline = Pipeline.from_pretrained("theirs.pt", vae=vae_folder)
    assert torch.equal(pipeline([1], output_type="latent", seed=0).images, expected)
    assert pipeline([1], num_steps=2, sampler="heun", seed=0).network_calls == 4
    assert fine_tunes(data, "--vae", vae_folder) and load_model("tuned").card.flow.time_shift == 1
    for sections, named in (
        ({"sample": {"reverse": True}}, "sample.reverse"),
        ({"model": {"use_swiglu": True}}, "use_swiglu"),
    ):
        lightning_file(**sections)
        assert named in refusal(capsys, "convert", "theirs.pt", "--out", "other")


def test_a_block_without_shifts_loads():
    theirs = nano("SiT-Nano/1", attention="softmax", input_size=4, learn_sigma=False)
    tensors = dict(theirs.state_dict())
    for name in [name for name in tensors if name.startswith("blocks") and "adaLN" in name]:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = tensors[name].chunk(6)
        shift.zero_(), mlp_shift.zero_()
        tensors[name] = torch.cat([scale, gate, mlp_scale, mlp_gate])
    lightning_file(tensors, model={"wo_shift": True})
    assert torch.equal(load_model("theirs.pt")(*example_inputs(theirs)), theirs(*example_inputs(theirs)))


def test_a_layer_norm_of_queries_and_keys_is_timm_s():
    from timm.models.vision_transformer import Attention

    torch.manual_seed(0)
    attention = randomised(Attention(64, 2, qkv_bias=True, qk_norm=True, norm_layer=torch.nn.LayerNorm), spread=0.3)
    tensors = dict(nano("SiT-Nano/1", attention="softmax", input_size=4, learn_sigma=False).state_dict())
    tensors |= {f"blocks.{at}.attn.{name}": each for at in range(4) for name, each in attention.state_dict().items()}
    lightning_file(tensors, model={"use_qknorm": True})
    tokens = torch.randn(2, 16, 64)
    assert relative_error(load_model("theirs.pt").blocks[0].attn(tokens, (4, 4)), attention(tokens)) < 1e-5


def test_repa_e_s_latents_are_scaled_by_its_batch_norm_and_need_its_vae(vae_folder, capsys):
    tensors = dict(nano("SiT-Nano/1", attention="softmax", in_channels=5, input_size=4, learn_sigma=False).state_dict())
    mean, variance = torch.linspace(-1, 1, 5), torch.linspace(0.5, 2, 5)
    tensors |= {"bn.running_mean": mean, "bn.running_var": variance, "bn.num_batches_tracked": torch.tensor(9)}
    flags = argparse.Namespace(resolution=8, proj_coeff=0.5, vae="f8d4")
    torch.save({"ema": tensors, "vae": {"decoder.conv_in.weight": torch.ones(1)}, "args": flags}, "theirs.pt")
    cli("convert", "theirs.pt", "--out", "ours")
    for source in ("theirs.pt", "ours"):
        assert "a VAE of its own" in refusal(capsys, "sample", source)
        pipeline = Pipeline.from_pretrained(source, vae=vae_folder)
        latents, images = (pipeline([0], num_steps=2, output_type=kind, seed=0).images for kind in ("latent", "pt"))
        expected = decoded_by_hand(vae_folder, latents * variance.sqrt()[:, None, None] + mean[:, None, None])
        assert (images - expected).abs().max() < 0.005
