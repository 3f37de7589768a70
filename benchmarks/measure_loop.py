"""Prints the rate of train.py, reading a latent cache, as a share of the rate of the bare step.

Run it as `python benchmarks/measure_loop.py`. A GPU takes the fused and graphed path. Each run is a process of its own,
since a loop can slow all that follows it in its process. The two take turns, because a machine's speed drifts.
"""

import argparse
import functools
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from synthetic_cache import write_synthetic_cache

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


def looped_rate(flags, batch, cache):
    settings = {
        "model": flags.model,
        "global_batch_size": batch,
        "max_steps": 4 * flags.window,
        "log_every": flags.window,
    }
    run = train(**settings, **SPEED, data_path=cache, results_dir=f"{cache}/runs", sample_every=0)
    return statistics.median(line["images_per_second"] for line in read_metrics(run)[1:])  # The first one compiles.


def bare_rate(flags, batch, _cache):
    model, device = ModelConfig.parse(shape_of(flags.model)), default_device()
    job = TrainingJob(model=model, precision=resolve_precision("auto", device), batch=batch)
    step = functools.partial(job.step_to_time, Speedups(**SPEED), batch, device)
    return 1000 * batch / measure(step, device, flags.seconds)[0]


def rate_of(job, flags, *arguments):
    if flags.one_process:
        return job(flags, *arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, flags, *arguments).result()


def read_flags():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="The model to train.")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES, help="Each gets a line.")
    parser.add_argument("--window", type=int, default=WINDOW, help="Steps in each of a run's four timed stretches.")
    parser.add_argument("--seconds", type=float, default=1.5, help="The length of each of the bare step's stretches.")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="Pairs of runs.")
    parser.add_argument("--rows", type=int, default=100_000, help="Rows of the synthetic cache.")
    parser.add_argument("--one-process", action="store_true", help="Start no processes. It can flatter the loop.")
    return parser.parse_args()


if __name__ == "__main__":
    flags = read_flags()
    with tempfile.TemporaryDirectory() as scratch:
        write_synthetic_cache(Path(scratch), flags.rows)
        for batch in flags.batches:
            shares = sorted(
                rate_of(looped_rate, flags, batch, scratch) / rate_of(bare_rate, flags, batch, scratch)
                for _ in range(flags.rounds)
            )
            print(
                f"{device_name(default_device())}, {flags.model}, batch {batch}: {statistics.median(shares):.3g} "
                f"of the bare step's rate, from {shares[0]:.3g} to {shares[-1]:.3g}"
            )
