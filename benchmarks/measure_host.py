"""Prints the host's CPU time for each training step, by part. It runs the real loop, with a wait in place of the step.

Run it as `python benchmarks/measure_host.py`. It needs no GPU. It downloads facebook/dinov2-small, which never runs.
What a GPU would do itself, such as drawing the noise, is left out, and a plain copy stands in for pinning a batch.
"""

import argparse
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from synthetic_cache import write_synthetic_cache

import vca_gen
from vca_gen.data.caches.encoding import EncodeConfig, encode
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.runtime.launchers import cores_of_this_rank
from vca_gen.runtime.tables import markdown_table
from vca_gen.training import batches
from vca_gen.training.step import TrainStep
from vca_gen.training.tracking import read_metrics

PARTS = ("main thread", "reading latents", "reading images", "pinning", "the loader's other work", "decoding processes")


def write_jpegs(folder, count):
    """Windows of two photographs, at ImageNet's usual size of 500 x 375."""
    random, photos = np.random.default_rng(0), load_sample_images().images
    for index in range(count):
        top, left = random.integers(0, (52, 140))
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        window = photos[index % 2][top : top + 375, left : left + 500]
        Image.fromarray(window).save(folder / str(index % 2) / f"{index}.jpg", quality=95)
    return folder


def write_quick_vae(folder):
    """Its latents have the shape of Stable Diffusion's, which is all that the host's time depends on."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(
        **blocks, block_out_channels=[2] * 4, norm_num_groups=1, mid_block_add_attention=False
    ).save_pretrained(folder)
    return str(folder)


class HostClock:
    """Adds up CPU time by part, from the end of the warm-up to the last step."""

    def __init__(self, warm_up, steps, step_seconds):
        self.warm_up, self.steps, self.step_seconds = warm_up, steps, step_seconds
        self.inside, self.marks, self.lock, self.pinned = Counter(), [], threading.Lock(), {}

    def add(self, part, since):
        with self.lock:
            self.inside[part] += time.thread_time() - since

    def timed(self, part, function):
        def call(*arguments, **named):
            start = time.thread_time()
            result = function(*arguments, **named)
            self.add(part, start)
            return result

        return call

    def pin(self, _step, _examples, groups):
        start, loaded = time.thread_time(), groups["main"] | groups["extras"]
        loaded.pop("rows")  # A cache's rows are read straight into pinned memory.
        for name, tensor in loaded.items():
            np.copyto(self.pinned.setdefault(name, np.empty_like(tensor.numpy())), tensor.numpy())
        self.add("pinning", start)

    def step(self, trainer, step, _batch):
        trainer.loss_totals[:2] += 1
        if step in (self.warm_up, self.steps - 1):
            children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
            whole = {"main thread": time.thread_time(), "all": time.process_time(), "decoding processes": children}
            self.marks.append(Counter(whole) + self.inside)
        time.sleep(self.step_seconds)

    def milliseconds(self):
        spent = {name: self.marks[1][name] - self.marks[0][name] for name in (*PARTS, "all")}
        spent["main thread"] -= spent["pinning"]
        spent["the loader's other work"] = spent["all"] - sum(spent[name] for name in PARTS[:4])
        return [1000 * spent[name] / (self.steps - 1 - self.warm_up) for name in PARTS]


def measure(name, run, clock, **settings):
    steps = clock.steps
    with ExitStack() as stack:
        for owner, attribute, replacement in (
            (TrainStep, "__call__", lambda *given: clock.step(*given)),
            (batches.Batches, "_on_device", clock.pin),
            (LatentCache, "read_batch", clock.timed("reading latents", LatentCache.read_batch)),
            (LatentCache, "images_of", clock.timed("reading images", LatentCache.images_of)),
        ):
            stack.enter_context(mock.patch.object(owner, attribute, replacement))
        quiet = {"sample_every": 0, "log_every": steps // 2, "compile": False, "backend": "reference"}
        vca_gen.train(model="SiT-Nano/2", max_steps=steps, run_dir=run, **quiet | settings)
    times, waited = clock.milliseconds(), read_metrics(run)[-1]["data_wait"]
    shutil.rmtree(run)
    return [name, 1000 * clock.step_seconds, *(f"{each:.1f}" for each in (*times, sum(times))), f"{waited:.0%}"]


def read_flags():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, decoders = parser.add_argument, sorted({1, 2, min(cores_of_this_rank(), 32)})
    add("--rows", type=int, default=1_281_167, help="Rows of the synthetic cache.")
    add("--jpegs", type=int, default=512, help="Images for the rows with alignment.")
    add("--batches", type=int, nargs=2, default=[256, 32], help="A large batch and a small one.")
    add("--steps", type=int, default=400, help="Steps of a row. The quickest takes 2.5 times as many, and JPEGs 0.3.")
    add("--warm-up", type=int, default=20, help="The first steps, which are not counted.")
    add("--decoders", type=int, nargs="+", default=decoders, help="The numbers of decoding processes to try.")
    add("--teacher", default="facebook/dinov2-small", help="The teacher for alignment.")
    return parser.parse_args()


def measure_all(folder, flags):
    def row(name, step_seconds, share_of_steps, **settings):
        steps = max(flags.warm_up + 2, round(share_of_steps * flags.steps))
        return measure(name, folder / "run", HostClock(flags.warm_up, steps, step_seconds), **settings)

    (folder / "latents").mkdir()
    write_synthetic_cache(folder / "latents", flags.rows)
    jpegs = {"data_path": write_jpegs(folder / "jpegs", flags.jpegs), "vae": write_quick_vae(folder / "vae")}
    encode(EncodeConfig.parse(jpegs | {"out": folder / "bare"}))
    encode(EncodeConfig.parse(jpegs | {"out": shutil.copytree(folder / "bare", folder / "crops"), "crops": True}))
    large, small = flags.batches
    # The teacher's size and the model's change nothing on the host. The grid of 16 x 16 tokens is size B's.
    fast = {"config": "fast", "align_teacher": flags.teacher, "global_batch_size": small}
    return [
        row(f"Latents, batch {large}", 0.03, 1, data_path=folder / "latents", global_batch_size=large),
        row(f"Latents, batch {small}", 0.005, 2.5, data_path=folder / "latents", global_batch_size=small),
        row("fast, stored crops", 0.02, 1, **fast, data_path=folder / "crops"),
        *(
            row(f"fast, JPEGs, {count} process(es)", 0.02, 0.3, **fast, data_path=folder / "bare", decode_workers=count)
            for count in flags.decoders
        ),
    ]


if __name__ == "__main__":
    flags = read_flags()
    if torch.cuda.is_available():
        raise SystemExit("Hide the GPU with CUDA_VISIBLE_DEVICES= for this. On a GPU, a run logs its own data_wait.")
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure_all(Path(scratch), flags)
    print(markdown_table(["ms a step", "the step's wait", *PARTS, "in all", "data_wait"], rows))
