"""Prints the time of a routed training step over that of a dense one, at 256 tokens and 12 blocks.

Run it as `python benchmarks/measure_routing.py`. One run trains routed and then dense, so both are timed alike.
"""

import statistics
import tempfile
from pathlib import Path

from measure_scale import write_synthetic_cache

from vca_gen.runtime.precision import default_device, device_name
from vca_gen.training.tracking import read_metrics
from vca_gen.training.train import train

if __name__ == "__main__":
    device = default_device()
    batch, window = (256, 50) if device.type == "cuda" else (8, 2)
    settings = {"model": "SiT-S/2", "global_batch_size": batch, "log_every": window, "sample_every": 0}
    routing = {"route": True, "route_until": 5 * window, "max_steps": 10 * window}
    with tempfile.TemporaryDirectory() as scratch:
        write_synthetic_cache(Path(scratch), 100_000)
        run = train(settings | routing | {"data_path": scratch, "run_dir": f"{scratch}/run"})
        rates = [line["images_per_second"] for line in read_metrics(run)]
    # The first window of each half holds its compilation.
    routed, dense = statistics.median(rates[1:5]), statistics.median(rates[6:])
    print(
        f"{device_name(device)}, SiT-S/2, batch {batch}: a routed step takes {dense / routed:.2f} of a dense one's time"
    )
