"""Prints the rate of train.py, reading a latent cache, as a share of the rate of the bare step.

Run it as `python benchmarks/measure_loop.py`. A GPU takes the fused and graphed path. Each run is a process of its own,
since a loop can slow all that follows it in its process. The two take turns, because a machine's speed drifts.
"""

import functools
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measure_scale import write_synthetic_cache

from vca_gen.commands.jobs import train
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.devices import default_device, device_name, resolve_precision
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.timing import measure
from vca_gen.training.tracking import read_metrics
from vca_gen.training.trials import TrainingJob

ON_GPU = default_device().type == "cuda"
MODEL, BATCHES, WINDOW, ROUNDS = ("DiT-S/2", (32, 256), 100, 1) if ON_GPU else ("DiT-Nano/2", (8,), 20, 5)
SPEED = {"compile": True, "backend": "triton", "cuda_graph": True} if ON_GPU else {}


def looped_rate(batch, cache):
    settings = {"model": MODEL, "global_batch_size": batch, "max_steps": 4 * WINDOW, "log_every": WINDOW}
    run = train(**settings, **SPEED, data_path=cache, results_dir=f"{cache}/runs", sample_every=0)
    return statistics.median(line["images_per_second"] for line in read_metrics(run)[1:])  # The first one compiles.


def bare_rate(batch, _cache):
    model, device = ModelConfig.parse(shape_of(MODEL)), default_device()
    job = TrainingJob(model=model, precision=resolve_precision("auto", device), batch=batch)
    step = functools.partial(job.step_to_time, Speedups(**SPEED), batch, device)
    return 1000 * batch / measure(step, device, 1.5)[0]


def in_a_new_process(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_synthetic_cache(Path(scratch), 100_000)
        for batch in BATCHES:
            rates = [[in_a_new_process(job, batch, scratch) for job in (looped_rate, bare_rate)] for _ in range(ROUNDS)]
            shares = sorted(looped / bare for looped, bare in rates)
            print(
                f"{device_name(default_device())}, {MODEL}, batch {batch}: {statistics.median(shares):.2f} of the bare "
                f"step's rate, from {shares[0]:.2f} to {shares[-1]:.2f}"
            )
