"""The VAE, our latent cache, and other people's caches."""

import json
import os
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import save_small_vae
from helpers import cli, logged, refusal, relative_error, train, train_arguments, write_images
from PIL import Image

from vca_gen import Pipeline
from vca_gen.data.caches import encoding
from vca_gen.data.dataset import split
from vca_gen.data.opening import DataConfig, open_examples
from vca_gen.models.autoencoders.diffusers_vae import VAE
from vca_gen.runtime.errors import UserError
from vca_gen.training.planning.fine_tuning import follow_scaling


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
    assert Pipeline.from_pretrained("online")(["dog"], num_steps=2).images[0].size == (8, 8)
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
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2, 2))
    assert torch.equal(opened(cache).read_batch(range(21), [True] * 21)[0], expected)


def test_a_version_1_cache_is_not_taken_for_one_with_buckets(data, capsys):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "v1" / "cache", "cache")
    assert "none of these buckets" in refusal(capsys, *encoding_of(data, "none", "cache"), "--buckets")


def test_a_skipped_image_leaves_the_other_labels_right(tmp_path):
    images = write_images(tmp_path / "images", {"a": 9, "b": 3})
    (images / "a" / "001.png").write_bytes(b"")
    cli(*encoding_of(images, "none", "cache"), "--skip-broken")
    examples = opened(tmp_path / "cache")
    assert examples.read_batch(range(len(examples)), [False] * 11)[1].tolist() == [0] * 8 + [1] * 3


def test_a_cache_refuses_other_settings(cache, vae_folder, tmp_path):
    for options, named in (({"image_size": 16}, "image_size 8"), ({"vae": str(save_small_vae(tmp_path, 1))}, "VAE")):
        with pytest.raises(UserError, match=named):
            opened(cache, **options)
    assert len(opened(cache, vae=str(shutil.copytree(vae_folder, tmp_path / "copy")))) == 21


@pytest.mark.parametrize("flags", [[], ["--buckets"]])
def test_both_parts_of_a_split_cache_follow_the_asked_vae_and_a_parent_s_scaling(data, vae_folder, flags):
    cli(*encoding_of(data, vae_folder, "cache"), *flags)
    moved = str(shutil.copytree(vae_folder, Path("moved").resolve()))
    normalised = opened("cache", vae=moved, normalise_latents=True)
    parts = split(opened("cache", vae=moved), 0.25)
    follow_scaling(SimpleNamespace(vae=moved, scaling=normalised.scaling), parts)
    for part, expected in zip(parts, split(normalised, 0.25), strict=True):
        assert part.vae == moved and part.scaling == part.by_shape[0].scaling == normalised.scaling
        assert torch.equal(*(each.by_shape[0].read_batch([0], [False])[0] for each in (part, expected)))


def test_a_missing_vae_names_its_files_and_flag(data, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    message = refusal(capsys, *train_arguments(data, "run", "--vae", "empty"))
    assert "diffusion_pytorch_model.safetensors" in message and "--vae FOLDER" in message


def test_fast_dit_s_cache(tmp_path):
    latents = np.random.default_rng(0).normal(size=(12, 1, 4, 4, 4)).astype(np.float32)
    for part, arrays in (("features", latents), ("labels", np.arange(12)[:, None] % 3)):
        (tmp_path / f"imagenet256_{part}").mkdir()
        for index, array in enumerate(arrays):
            np.save(tmp_path / f"imagenet256_{part}" / f"{index}.npy", array)
    examples = opened(tmp_path)
    rows, labels = examples.read_batch(range(12), [True] * 12)
    order = sorted(range(12), key=str)
    assert np.array_equal(examples.latents(rows, torch.randn(12, 4, 4, 4)), latents[order, 0])
    assert labels.tolist() == [index % 3 for index in order] and len(examples.class_names) == 3
    run = train(tmp_path, tmp_path / "run", "--max-steps", 1, "--vae", "mse", "--image-size", 32)
    assert len(logged(run)) == 1


def test_repa_s_cache_needs_its_source_named(tmp_path):
    moments = np.random.default_rng(0).random((3, 8, 4, 4), np.float32)
    (tmp_path / "vae-sd" / "00000").mkdir(parents=True)
    names = [f"00000/img-mean-std-{index:08d}.npy" for index in range(3)]
    for name, array in zip(names, moments, strict=True):
        np.save(tmp_path / "vae-sd" / name, array)
    (tmp_path / "vae-sd" / "dataset.json").write_text(json.dumps({"labels": list(zip(names, [4, 0, 2], strict=True))}))
    for source, reason in ((None, "--cache-source repa"), ("edm2", r"\[0, 1\]")):
        with pytest.raises(UserError, match=reason):
            opened(tmp_path, cache_source=source)
    examples, noise = opened(tmp_path, cache_source="repa"), torch.randn(3, 4, 4, 4)
    rows, labels = examples.read_batch(range(3), [False] * 3)
    assert np.allclose(
        examples.latents(rows, noise), (moments[:, :4] + moments[:, 4:] * noise.numpy()) * 0.18215, atol=1e-6
    )
    assert labels.tolist() == [4, 0, 2]
