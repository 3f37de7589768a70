"""Prints the rate of train.py, reading a latent cache, as a share of the rate of the bare step.

Run it as `python benchmarks/measure_loop.py`. A GPU takes the fused and graphed path.
"""

import functools
import statistics
import tempfile
from pathlib import Path

from measure_scale import write_synthetic_cache

from vca_gen.bench.contenders import our_training_step
from vca_gen.bench.timing import measure
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.precision import default_device, device_name
from vca_gen.training.speed import SpeedConfig
from vca_gen.training.tracking import read_metrics
from vca_gen.training.train import train

if __name__ == "__main__":
    device = default_device()
    on_gpu = device.type == "cuda"
    name, batches, window = ("DiT-S/2", (32, 256), 100) if on_gpu else ("DiT-Nano/2", (8,), 20)
    speed = {"compile": True, "backend": "triton", "cuda_graph": True} if on_gpu else {}
    with tempfile.TemporaryDirectory() as scratch:
        write_synthetic_cache(Path(scratch), 100_000)
        for batch in batches:
            settings = {"model": name, "global_batch_size": batch, "max_steps": 4 * window, "log_every": window}
            run = train(settings | speed | {"data_path": scratch, "run_dir": f"{scratch}/{batch}", "sample_every": 0})
            # The first window holds the compilation.
            looped = statistics.median(line["images_per_second"] for line in read_metrics(run)[1:])
            model = ModelConfig.parse(shape_of(name))
            step = functools.partial(our_training_step, model, batch, SpeedConfig(**speed), device)
            bare = 1000 * batch / measure(step, device, 2).milliseconds
            print(f"{device_name(device)}, {name}, batch {batch}: {looped / bare:.0%} of {bare:,.0f} images/s")
