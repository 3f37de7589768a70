"""Prints the time and peak memory of the jobs that grow with a data set. Each runs in a process of its own.

Run it as `python benchmarks/measure_scale.py`, on Linux. It needs 10 GB of temporary disk.
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from vca_gen.commands.jobs import train
from vca_gen.data.caches.latent_cache import MANIFEST, Manifest
from vca_gen.data.caches.shards import Shard, shard_path, write_shard
from vca_gen.data.sources import npz
from vca_gen.evaluation.metrics.manifolds import precision_and_recall


def write_synthetic_cache(folder, rows, shard_size=2048):
    """SD's shape at 256 px. The shards are links to one file, as a real million rows take 66 GB."""
    first, shards = shard_path(folder, 0), -(-rows // shard_size)
    places = np.arange(shard_size)
    write_shard(first, torch.rand(shard_size, 2, 8, 32, 32), places % 1000, places, places)
    for index in range(1, shards):
        shard_path(folder, index).hardlink_to(first)
    manifest = Manifest(
        vae="synthetic", image_size=256, shape=(4, 32, 32), class_names=[str(index) for index in range(1000)],
        identity={}, shard_size=shard_size, shard_bytes=[first.stat().st_size] * shards,
        shard_crc32=[Shard.open(first).checksum] * shards,
        shard_rows=[min(shard_size, rows - index * shard_size) for index in range(shards)],
    )  # fmt: skip
    manifest.write(folder / MANIFEST)


def first_step(folder, _rows, steps=1):
    settings = {"model": "SiT-Nano/8", "attention": "softmax", "max_steps": steps, "sample_every": 0}
    train(**settings, data_path=folder, run_dir=folder / f"run-{steps}")


def hundred_steps(folder, rows):
    first_step(folder, rows, 100)


def write_npz(folder, count):
    batch = torch.randint(256, (125, 3, 256, 256), dtype=torch.uint8)
    with npz.writing_images(folder / "samples.npz", torch.zeros(count), 256, 256) as append:
        for _ in range(count // len(batch)):
            append(batch)


def read_npz(folder, count):
    assert sum(map(len, npz.read_images(folder / "samples.npz", 64, count))) == count


def precision_recall(_folder, count):
    precision_and_recall(torch.rand(count, 2048), torch.rand(10_000, 2048))


def report(job, folder, count):
    start = time.perf_counter()
    job(folder, count)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{job.__name__:24}{count:>10,}{seconds:8.1f} s{peak / 1e9:7.2f} GB", flush=True)


if __name__ == "__main__":
    plans = [(rows, [write_synthetic_cache, first_step, hundred_steps]) for rows in (100_000, 1_000_000, 1_281_167)]
    plans += [(count, [write_npz, read_npz, precision_recall]) for count in (5000, 50_000)]
    for count, jobs in plans:
        with tempfile.TemporaryDirectory() as scratch:
            for job in jobs:
                process = multiprocessing.get_context("spawn").Process(target=report, args=(job, Path(scratch), count))
                process.start()
                process.join()
