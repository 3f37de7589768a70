"""Autoencoders beyond Stable Diffusion's, per-channel scaling, and other tools' latents."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderDC, AutoencoderKL
from helpers import cli, logged, refusal, relative_error, train, train_arguments
from safetensors.torch import save_file

import vca_gen
from vca_gen.models.autoencoders.registry import load_autoencoder

MEAN, STD = torch.tensor([0.1, -0.2, 0.3, 0, 1]).view(5, 1, 1), torch.tensor([0.5, 1, 2, 3, 4]).view(5, 1, 1)
IMAGES = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def by_channel(folder):
    return with_config(folder, latents_mean=MEAN.flatten().tolist(), latents_std=STD.flatten().tolist())


@torch.no_grad()
def assert_decodes_as(source, vae, unscaled, **options):
    pipeline = vca_gen.Pipeline.from_pretrained(source, **options)
    latents, images = (pipeline([0], 1, num_steps=2, output_type=kind, seed=0).images for kind in ("latent", "pt"))
    expected = AutoencoderKL.from_pretrained(vae).decode(unscaled(latents)).sample
    assert (images - (expected / 2 + 0.5).clamp(0, 1)).abs().max() < 0.01


@torch.no_grad()
def test_a_config_s_statistics_scale_each_channel(data, vae_folder):
    vae = by_channel(shutil.copytree(vae_folder, Path("vae")))
    posterior = AutoencoderKL.from_pretrained(vae).encode(IMAGES / 127.5 - 1).latent_dist
    expected = torch.cat([(posterior.mean - MEAN) / STD, posterior.std / STD], 1)
    assert relative_error(load_autoencoder("vae").moments(IMAGES), expected) < 1e-5
    cli("encode", data, "--vae", vae, "--image-size", 8, "--out", "cache")
    with torch.enable_grad():
        run = train("cache", Path("run"), "--vae", vae, "--max-steps", 1, "--val-path", data)
    assert_decodes_as(run, vae, lambda latents: latents * STD + MEAN)


@pytest.mark.slow
def test_what_was_made_before_keeps_its_scaling(data, vae_folder):
    """Statistics that appear in the config later stand for those that the first release did not read."""
    vae, flags = shutil.copytree(vae_folder, Path("vae")), ["--vae", "vae", "--log-every", 1]
    whole = train(data, Path("whole"), *flags, "--max-steps", 2)
    train(data, "run", *flags, "--max-steps", 1)
    cli("encode", data, "--vae", vae, "--image-size", 8, "--out", "cache")
    by_channel(vae)
    assert logged(train(data, Path("run"), *flags, "--max-steps", 2)) == logged(whole)
    train("cache", "cached", *flags, "--max-steps", 1, "--val-path", data)
    train(data, "tuned", *flags, "--max-steps", 1, "--init-from", whole)
    for source in ("run", "cached", "tuned"):
        assert_decodes_as(source, vae, lambda latents: latents / 0.7 + 0.2)


@pytest.mark.slow
def test_measured_statistics_normalise_a_cache_and_decode_back(data, vae_folder):
    cli("encode", data, "--vae", vae_folder, "--image-size", 8, "--out", "cache")
    plain, normalised = (vca_gen.open_dataset("cache", normalise_latents=on) for on in (False, True))
    rows = [each.read_batch([*range(21)] * 2, [False] * 21 + [True] * 21)[0] for each in (plain, normalised)]
    assert rows[1][:, :5].mean((0, 2, 3)).abs().max() < 1e-4
    assert torch.allclose((rows[1][:, :5] ** 2 + rows[1][:, 5:] ** 2).mean((0, 2, 3)), torch.ones(5), atol=1e-4)
    flags = ["--vae", vae_folder, "--normalise-latents", "--max-steps", 1, "--val-path"]
    runs = [train("cache", Path(f"run-{number}"), *flags, held) for number, held in enumerate(("cache", data))]
    assert np.allclose(*(logged(run, "val_loss") for run in runs), rtol=1e-4)
    decoded = vca_gen.Pipeline.from_pretrained(runs[0]).autoencoder.decode(rows[1][:, :5])
    assert (decoded.int() - load_autoencoder(str(vae_folder)).decode(rows[0][:, :5])).abs().max() <= 1


def test_dc_ae_at_stride_sixteen_with_patch_one(data):
    torch.manual_seed(0)
    shape = {
        "block_types": ["ResBlock"] * 5,
        "block_out_channels": [8] * 5,
        "layers_per_block": [1] * 5,
        "qkv_multiscales": [()] * 5,
    }
    options = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()}
    theirs = AutoencoderDC(latent_channels=8, scaling_factor=0.3, **options).eval().requires_grad_(False)
    theirs.save_pretrained("dc")
    latents = theirs.encode(IMAGES / 127.5 - 1).latent
    assert relative_error(load_autoencoder("dc").moments(IMAGES), torch.cat([0.3 * latents, 0 * latents], 1)) < 1e-4
    run = train(data, "run", "--vae", "dc", "--image-size", 32, "--max-steps", 1, model="SiT-Nano/1")
    assert vca_gen.Pipeline.from_pretrained(run)([0], num_steps=1, seed=0).images[0].size == (32, 32)


def test_a_hub_subfolder_opens_and_another_class_is_refused(data, vae_folder, tmp_path, monkeypatch, capsys):
    from huggingface_hub import constants

    repository, commit = tmp_path / "hub" / "models--lab--big", "a" * 40
    shutil.copytree(vae_folder, repository / "snapshots" / commit / "vae")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_autoencoder("lab/big/vae").fingerprint() == load_autoencoder(str(vae_folder)).fingerprint()
    other = with_config(shutil.copytree(vae_folder, Path("other")), _class_name="AutoencoderKLFlux2")
    assert "class AutoencoderKLFlux2" in refusal(capsys, *train_arguments(data, "run", "--vae", other))


def test_lightning_dit_s_latents(vae_folder, capsys):
    latents, labels = torch.randn(2, 6, 5, 4, 4), torch.tensor([2, 0, 1, 1, 0, 2])
    Path("set").mkdir()
    for rank, rows in enumerate((slice(0, 4), slice(4, 6))):
        tensors = {"latents": latents[0, rows], "latents_flip": latents[1, rows], "labels": labels[rows]}
        save_file(tensors, f"set/latents_rank{rank:02d}_shard000.safetensors")
    torch.save({"mean": MEAN[None], "std": STD[None]}, "set/latents_stats.pt")
    assert "Give it with --vae" in refusal(capsys, "train", "--data-path", "set")
    dataset = vca_gen.open_dataset("set", vae=vae_folder)
    rows, found = dataset.read_batch([0, 5], [False, True])
    assert relative_error(rows[:, :5], (latents[[0, 1], [0, 5]] - MEAN) / STD) < 1e-6 and found.tolist() == [2, 2]
    assert_decodes_as(train("set", "run", "--vae", vae_folder, "--max-steps", 1), vae_folder, lambda z: z * STD + MEAN)


def test_zipped_repa_latents_and_fast_dit_s_512_px_folders():
    moments = np.random.default_rng(0).random((2, 8, 4, 4), np.float32)
    for folder in ("repa/00000", "fast/imagenet512_features", "fast/imagenet512_labels"):
        Path(folder).mkdir(parents=True)
    for index, array in enumerate(moments):
        np.save(f"repa/00000/{index}.npy", array)
        np.save(f"fast/imagenet512_features/{index}.npy", 0.18215 * array[None, :4])
        np.save(f"fast/imagenet512_labels/{index}.npy", [1 - index])
    Path("repa/dataset.json").write_text(json.dumps({"labels": [["00000/0.npy", 1], ["00000/1.npy", 0]]}))
    folder, zipped = (
        vca_gen.open_dataset(path, cache_source="repa")
        for path in ("repa", shutil.make_archive("packed", "zip", "repa"))
    )
    assert folder.fingerprint == zipped.fingerprint
    for dataset in (zipped, vca_gen.open_dataset("fast")):
        rows, labels = dataset.read_batch([0, 1], [False] * 2)
        assert np.allclose(rows[:, :4], 0.18215 * moments[:, :4]) and labels.tolist() == [1, 0]


@torch.no_grad()
def test_the_quicker_upsampling_decodes_as_diffusers_does(vae_folder):
    latents, ours = torch.randn(2, 5, 3, 7), load_autoencoder(str(vae_folder)).network
    theirs = AutoencoderKL.from_pretrained(vae_folder)
    assert relative_error(ours.decode(latents).sample, theirs.decode(latents).sample) < 1e-5
    assert list(ours.state_dict()) == list(theirs.state_dict())
