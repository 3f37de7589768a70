"""The VAE, our latent cache, and other people's caches."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, logged, refusal, relative_error, train_arguments
from PIL import Image

from vca_gen import Pipeline
from vca_gen.data.caches import encoding
from vca_gen.data.opening import DataConfig, open_examples
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.runtime.errors import UserError


def encoding_of(data, vae, out):
    return ["encode", data, "--vae", vae, "--image-size", 8, "--shard-size", 8, "--out", out]


@pytest.fixture(scope="module")
def cache(data, vae_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    cli(*encoding_of(data, vae_folder, folder))
    return folder


def opened(path, **options):
    return open_examples(DataConfig(data_path=path, **options))


@torch.no_grad()
def test_rows_are_diffusers_posteriors_of_both_flips(data, cache, vae_folder):
    from diffusers import AutoencoderKL

    theirs, examples = AutoencoderKL.from_pretrained(vae_folder), opened(cache)
    pixels = torch.from_numpy(np.array(Image.open(data / "dog" / "002.png"))).permute(2, 0, 1) / 127.5 - 1
    posterior = theirs.encode(torch.stack([pixels, pixels.flip(-1)])).latent_dist
    rows, labels = examples.read_batch([9, 9], [False, True])
    noise = torch.randn_like(posterior.mean)
    draw = posterior.mean + posterior.std * noise
    assert labels.tolist() == [1, 1] and examples.shape == (5, 4, 4)
    assert relative_error(examples.latents(rows, noise), (draw - 0.2) * 0.7) < 1e-5
    expected = (127.5 * theirs.decode(draw).sample + 127.5).clamp(0, 255)
    assert (VAE(str(vae_folder)).decode(examples.latents(rows, noise)) - expected).abs().max() < 0.501


def test_a_cache_trains_as_its_folder_does_and_needs_no_vae(data, vae_folder, tmp_path, capsys):
    vae, flags = shutil.copytree(vae_folder, tmp_path / "vae"), ["--model", "DiT-Nano/2", "--max-steps", 4]
    flags += ["--global-batch-size", 8, "--log-every", 1, "--preview-steps", 2]
    cli(*encoding_of(data, vae, "cache"))
    cli("train", "--data-path", data, "--vae", vae, "--image-size", 8, "--run-dir", "online", *flags)
    assert Pipeline.from_pretrained("online")(["dog"], num_steps=2, seed=0).images[0].size == (8, 8)
    shutil.rmtree(vae)
    cli("train", "--data-path", "cache", "--run-dir", "cached", *flags)
    assert np.allclose(logged(tmp_path / "online"), logged(tmp_path / "cached"), rtol=1e-5)
    assert "No preview" in capsys.readouterr().err


def test_encoding_picks_up_where_it_stopped(data, cache, vae_folder, tmp_path, monkeypatch, capsys):
    write, written, arguments = encoding.write_shard, [], encoding_of(data, vae_folder, tmp_path / "cache")

    def failing_once(path, *columns):
        written.append(path.stem[-1])
        if written == ["0", "1"]:
            raise UserError("stopped")
        write(path, *columns)

    monkeypatch.setattr(encoding, "write_shard", failing_once)
    refusal(capsys, *arguments)
    assert "unfinished" in refusal(capsys, *train_arguments(tmp_path / "cache", "run"))
    assert "image_size was 8" in refusal(capsys, *arguments, "--image-size", 16)
    cli(*arguments)
    (tmp_path / "cache" / "shard-00002.safetensors").write_bytes(b"cut")
    assert "shard-00002" in refusal(capsys, *train_arguments(tmp_path / "cache", "run"))
    cli(*arguments)
    assert written == ["0", "1", "1", "2", "2"]
    assert all(path.read_bytes() == (tmp_path / "cache" / path.name).read_bytes() for path in cache.iterdir())


def open_files_in(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(f"{folder.resolve()}/")]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="It lists the open files through /proc.")
def test_shards_stay_open_only_as_long_as_their_dataset(data, tmp_path):
    """A deleted cache frees no disk space while its shards are open."""
    folder = tmp_path / "cache"
    for _ in range(2):  # The second time, every row is read to check it.
        cli(*encoding_of(data, "none", folder))
    assert not open_files_in(folder)
    examples = opened(folder)
    examples.read_batch(range(21), [False] * 21)
    assert len(open_files_in(folder)) == 3
    del examples
    assert not open_files_in(folder)


def test_shards_beyond_the_limit_of_open_files_are_still_read(cache, monkeypatch):
    expected = opened(cache).read_batch(range(21), [True] * 21)[0]
    monkeypatch.setattr("vca_gen.data.caches.shards._MOST_KEPT_OPEN", 0)
    assert torch.equal(opened(cache).read_batch(range(21), [True] * 21)[0], expected)
