"""The arithmetic of a planned run's training step, as a share of the rate at which this CPU multiplies matrices.

Run it as `OMP_NUM_THREADS=1 python benchmarks/photographs/step_rate.py RUN`, on a run of race.py and an idle machine.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import vca_gen


def matrix_rate(side=1024, repeats=40):
    matrix = torch.randn(side, side)
    matrix @ matrix
    began = time.perf_counter()
    for _ in range(repeats):
        matrix @ matrix
    return repeats * 2 * side**3 / (time.perf_counter() - began)


def step_rate(run):
    """The operations of the forward and backward passes, over the run's own time for a whole step."""
    model = vca_gen.load_model(run).requires_grad_(True)
    with FlopCounterMode(display=False) as counter:
        x = torch.randn(1, model.config.in_channels, *model.config.input_size)
        model(x, torch.rand(1), torch.zeros(1, dtype=torch.long)).sum().backward()
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return counter.get_total_flops() * statistics.median(line["images_per_second"] for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A run's folder.")
    ours, theirs = step_rate(parser.parse_args().run), matrix_rate()
    print(f"A step does {ours / 1e9:.3g} GFLOP/s, which is {ours / theirs:.1%} of the matrix rate, {theirs / 1e9:.0f}.")
