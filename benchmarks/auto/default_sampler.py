"""Compares the default sampler's distance with that of the papers' samplers, on a small DiT and a small SiT.

Run it as `python benchmarks/auto/default_sampler.py FOLDER DiT`, or with SiT. It needs dataset-fashion-mnist.
"""

import sys
from pathlib import Path

from sets import Judge, write_set

import vca_gen

SET, SAMPLES, SCALE = "fashion-2000", 500, 1.5
PAPERS_SAMPLER = {"DiT": "ddpm", "SiT": "heun"}

if __name__ == "__main__":
    folder, family = Path(sys.argv[1]), sys.argv[2]
    run = vca_gen.train(
        config="auto",
        model=f"{family}-Nano/4",
        model_options={"depth": 2},
        data_path=write_set(SET, folder / SET / "pictures"),
        run_dir=folder / f"sampler-{family}",
        max_steps=2000,
        keep_best=False,
    )
    pipeline, judge = vca_gen.Pipeline.from_pretrained(run), Judge(SET, folder)
    for sampler in (None, PAPERS_SAMPLER[family]):
        drawn = pipeline([index % 10 for index in range(SAMPLES)], SCALE, sampler=sampler, output_type="pt")
        print(f"{family}, {sampler or 'the default'}: a distance of {judge.distance(255 * drawn.images):.2f}")
