"""The real facebook/dinov2-small, on patches of scikit-learn's two photographs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, refusal, relative_error
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images

from vca_gen.evaluation.metrics.features import Dinov2, load_dinov2
from vca_gen.runtime.errors import UserError

MODEL = "facebook/dinov2-small"


@pytest.fixture(scope="module")
def extractor():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{MODEL} could not be downloaded: {error}")
    return Dinov2(torch.device("cpu"), MODEL)


def patches(seed, side=96):
    random, photos = np.random.default_rng(seed), load_sample_images().images
    corners = random.integers(100, 320, (6, 2))
    return np.stack([photos[index % 2][y : y + side, x : x + side] for index, (y, x) in enumerate(corners)])


def test_features_are_those_of_transformers_own_preprocessing(extractor):
    from transformers import AutoImageProcessor

    images = patches(0, side=100)[:2]
    options = {"size": {"shortest_edge": 224}, "return_tensors": "pt"}
    with torch.no_grad():
        theirs = extractor.network(**AutoImageProcessor.from_pretrained(MODEL)(list(images), **options)).pooler_output
    assert relative_error(extractor(torch.from_numpy(images).permute(0, 3, 1, 2))["main"], theirs) < 0.05


@pytest.mark.slow
def test_the_distance_rises_with_blur_and_noise(extractor, tmp_path, capsys):
    flags, clean = ["--features", "dinov2", "--dinov2-model", MODEL], patches(1)
    np.savez("real.npz", clean)
    cli("stats", "real.npz", *flags)

    def distance(images):
        np.savez("samples.npz", np.stack(images).clip(0, 255).astype(np.uint8))
        cli("evaluate", "--samples", "samples.npz", "--ref", "stats.npz", *flags)
        return json.loads((tmp_path / "result.json").read_text())["metrics"]["fd_dinov2"]

    noise = np.random.default_rng(0).normal(size=clean.shape)
    blurred = [
        distance([Image.fromarray(x).filter(ImageFilter.GaussianBlur(radius)) for x in clean]) for radius in (1, 4)
    ]
    noisy = [distance(clean + level * noise) for level in (10, 60)]
    assert 1 < blurred[0] < blurred[1] and 1 < noisy[0] < noisy[1]
    assert f"FD-DINOv2-6 ({MODEL})" in capsys.readouterr().out
    mismatch = ["evaluate", "--samples", "real.npz", "--ref", "stats.npz", "--features", "pixels"]
    assert "--features dinov2" in refusal(capsys, *mismatch)


def test_a_quantised_model_is_refused_before_it_is_loaded(teacher):
    config = shutil.copytree(teacher, Path("quantised")) / "config.json"
    config.write_text(config.read_text().replace("{", '{"quantization_config": {"load_in_8bit": true},', 1))
    with pytest.raises(UserError, match="quantised, which"):
        load_dinov2("quantised", "--dinov2-model")
