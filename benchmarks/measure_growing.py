"""Compares three starts for a model at twice the size: from scratch, with an extended table, and with a stretched one.

Run it as `python benchmarks/measure_growing.py DATA FOLDER`, where DATA holds Fashion-MNIST's train and test folders.
"""

import sys
from pathlib import Path

import vca_gen
from vca_gen.evaluation.report import mean_and_spread
from vca_gen.runtime.tables import markdown_table
from vca_gen.training.tracking import read_metrics

STEPS, SEEDS = (1, 25, 200), (0, 1, 2)
# The time shift is held at 1, since losses under different shifts do not compare.
SHARED = {"model": "SiT-Nano/2", "vae": "none", "channels": 1, "time_shift": 1, "lr": 2e-3, "warmup_steps": 20}
SHARED |= {"compile": False, "backend": "reference", "sample_every": 0, "num_workers": 0, "global_batch_size": 16}


def held_out_losses(data, folder, seed):
    shared = SHARED | {"data_path": data / "train", "global_seed": seed}
    small = vca_gen.train(**shared, image_size=14, max_steps=800, run_dir=folder / "small")
    starts = {"From scratch": {}} | {how: {"init_from": small, "resize": how} for how in ("extend", "stretch")}
    large, losses = shared | {"image_size": 28, "val_path": data / "test", "val_samples": 256}, {}
    for name, start in starts.items():
        for steps in STEPS:
            run = vca_gen.train(**large, **start, max_steps=steps, run_dir=folder / f"{name} {steps}")
            losses[name, steps] = read_metrics(run)[-1]["val_loss"]
    return losses


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    seeds = [held_out_losses(data, folder / f"seed-{seed}", seed) for seed in SEEDS]
    names = dict.fromkeys(name for name, _ in seeds[0])
    rows = [[name, *(mean_and_spread([seed[name, steps] for seed in seeds]) for steps in STEPS)] for name in names]
    print(markdown_table(["Start", *(f"After {steps}" for steps in STEPS)], rows))
