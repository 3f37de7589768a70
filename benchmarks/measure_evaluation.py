"""Measures what few network calls do to an evaluation: its rate in pixels, and its parts with the real VAE.

Run it as `python benchmarks/measure_evaluation.py DATA`, where DATA is a class folder of Fashion-MNIST.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch_fidelity import FeatureExtractorInceptionV3

import vca_gen
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.metrics.features import Inception
from vca_gen.evaluation.store import FeatureStore
from vca_gen.runtime.devices import default_device
from vca_gen.runtime.tables import markdown_table
from vca_gen.runtime.timing import milliseconds_by_turns
from vca_gen.sampling.request import Request

DEVICE, SAMPLES, BATCH = default_device(), 1000, 2
PLAIN = {"compile": False, "backend": "reference"}


def measure_pixels(data, folder):
    """One flow map serves both samplers. It is barely trained, since its weights do not change the time."""
    model = {"config": "fashion-mnist", "model": "SiT-Nano/4", "objective": "flow-map", "sample_every": 0}
    run = vca_gen.train(**model, **PLAIN, data_path=data, max_steps=2, run_dir=folder / "run")

    def seconds(name, **sampling):
        job = {"ref": data, "features": "pixels", "num_fid_samples": SAMPLES, "out": folder / f"{name}.json"}
        start = time.perf_counter()
        vca_gen.evaluate(ckpt=run, **job, **PLAIN, **sampling)
        return time.perf_counter() - start

    many, few = seconds("many", sampler="heun", num_sampling_steps=250), seconds("few")
    print(f"A whole evaluation in two calls has {many / few:.0f} times the rate of one in 500.", flush=True)


def untrained_inception(folder):
    with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        torch.save(FeatureExtractorInceptionV3("inception", ["2048"], "unused").state_dict(), folder / "inception.pth")
    return Inception(DEVICE, folder / "inception.pth")


def measure_parts(folder):
    inception, store, rows = untrained_inception(folder), FeatureStore(folder, {}, BATCH), []
    store.gaps(BATCH)
    for name in ("SiT-S/2", "SiT-XL/2"):
        pipeline = vca_gen.Pipeline.from_model(vca_gen.create_model(name).to(DEVICE), vae="ema")
        drawing = pipeline.generator(
            Request([0] * BATCH, SamplerConfig(sampler="euler", num_sampling_steps=2), batch_size=BATCH)
        )
        draw = partial(drawing.latents, range(BATCH))
        decode = partial(pipeline.autoencoder.decode, draw())
        extract = partial(inception, decode())
        seconds = milliseconds_by_turns([draw, decode, extract, partial(store.put, range(BATCH), extract())], 3)
        rows.append([name, *(f"{each / sum(seconds):.1%}" for each in seconds)])
    print(markdown_table(["Model", "Two network calls", "The VAE", "Inception", "Writing the features"], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_pixels(Path(sys.argv[1]), Path(scratch))
        measure_parts(Path(scratch))
