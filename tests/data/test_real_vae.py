"""The main job on Stable Diffusion's own VAE and on photographs. It skips when the hub does not give the VAE."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK_INTERPRETER, cli, finish, logged, start
from PIL import Image
from sklearn.datasets import load_sample_images

from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.models.autoencoders.names import SD_VAES
from vca_gen.models.autoencoders.registry import load_autoencoder

SIDE = 64


@pytest.fixture(scope="module")
def vae():
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "diffusion_pytorch_model.safetensors"):
            hf_hub_download(SD_VAES["ema"], name)
    except Exception as error:
        pytest.skip(f"{SD_VAES['ema']} could not be downloaded: {type(error).__name__}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load_autoencoder("ema")
    assert not [warning for warning in caught if "local_dir_use_symlinks" in str(warning.message)]
    return loaded


@pytest.mark.slow
def test_encode_train_sample_and_evaluate(vae, monkeypatch):
    for name, photo in zip(("china", "flower"), load_sample_images().images, strict=True):
        Path("photos", name).mkdir(parents=True)
        for index, left in enumerate((200, 280)):
            Image.fromarray(photo[150 : 150 + SIDE, left : left + SIDE]).save(f"photos/{name}/{index}.png")
    cli("encode", "photos", "--image-size", SIDE, "--out", "cache")
    means = LatentCache(Path("cache")).read_batch([0, 2], [False, False])[0][:, :4]
    assert means.shape == (2, 4, SIDE // 8, SIDE // 8)
    originals = np.stack([Image.open(f"photos/{name}/0.png") for name in ("china", "flower")])
    originals, decoded = torch.from_numpy(originals).permute(0, 3, 1, 2).float(), vae.decode(means)

    training = ["train", "--model", "SiT-Nano/2", "--data-path", "cache", "--global-batch-size", 2, "--lr", 1e-3]
    training += ["--model-options", "depth=2"]
    training += ["--max-steps", 4, "--log-every", 1, "--sample-every", 0, "--precision", "fp32", "--run-dir"]
    cli(*training, "plain")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "VCA: triton" in finish(start(*training, "fused", "--backend", "triton", "--plugin", QUICK_INTERPRETER))
    assert np.allclose(logged(Path("fused")), logged(Path("plain")), rtol=1e-3)

    cli("sample", "plain", "--num-sampling-steps", 2, "--sample-dir", "drawn")
    assert [Image.open(path).size for path in Path("drawn").glob("*.png")] == [(SIDE, SIDE)] * 2
    cli("evaluate", "--samples", "drawn", "--ref", "photos", "--features", "pixels")
    assert json.loads(Path("result.json").read_text())["metrics"]["fd_pixels"] > 0
    # A wrong scale, range or channel order would leave a crop about as far from itself as from the other photograph.
    assert (decoded - originals).abs().mean() < 0.5 * (decoded - originals.flip(0)).abs().mean()
