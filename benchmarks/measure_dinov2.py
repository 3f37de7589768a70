"""Prints the DINOv2 distance of one half of a real set from the other half, spoilt copies of that, and checkpoints.

Run it as `python benchmarks/measure_dinov2.py FOLDER CHECKPOINT...`, for images of one size.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from vca_gen.commands.main import main
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.runtime.storage.files import read_json

COUNT = 500
FEATURES = ["--features", "dinov2", "--dinov2-model", "facebook/dinov2-small"]


def cli(*arguments):
    if code := main([str(argument) for argument in arguments]):
        sys.exit(code)


def distances(folder, checkpoints, scratch):
    def distance(*flags):
        cli("evaluate", *flags, *FEATURES, "--ref", scratch / "stats.npz", "--out", scratch / "result.json")
        return read_json(scratch / "result.json")["metrics"]["fd_dinov2"]

    random, size = np.random.default_rng(0), folder.common_size()
    chosen = random.permutation(len(folder))[: 2 * COUNT]
    first, second = np.split(np.stack([folder.read(index, size, 1)[0] for index in chosen]), 2)
    np.savez(scratch / "first.npz", first)
    cli("stats", scratch / "first.npz", *FEATURES, "--out", scratch / "stats.npz")
    sets = {"the other half": second}
    sets |= {f"blur {sigma}": gaussian_filter(second.astype(float), sigma, axes=(1, 2)) for sigma in (0.5, 1.5)}
    sets |= {f"noise {sigma}": second + random.normal(0, sigma, second.shape) for sigma in (10, 40)}
    for name, images in sets.items():
        np.savez(scratch / "samples.npz", images.clip(0, 255).round().astype(np.uint8))
        yield name, distance("--samples", scratch / "samples.npz")
    for checkpoint in checkpoints:
        yield checkpoint, distance("--ckpt", checkpoint, "--num-fid-samples", COUNT, "--num-sampling-steps", 20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = list(distances(ImageFolder(Path(sys.argv[1]), ReadConfig()), sys.argv[2:], Path(scratch)))
    print(*(f"{value:8.1f}  {name}" for name, value in found), sep="\n")
