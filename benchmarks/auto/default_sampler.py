"""Compares the default sampler's distance with that of the papers' samplers, on a small DiT and a small SiT.

Run it as `python benchmarks/auto/default_sampler.py FOLDER DiT`, or with SiT. It needs dataset-fashion-mnist.
"""

from jobs import parser_for
from sets import Judge, write_set

import vca_gen

SET, SCALE = "fashion-2000", 1.5
PAPERS_SAMPLER = {"DiT": "ddpm", "SiT": "heun"}

if __name__ == "__main__":
    parser = parser_for(__doc__, samples=500)
    parser.add_argument("family", choices=PAPERS_SAMPLER)
    parser.add_argument("--steps", type=int, default=2000, help="The length of the run.")
    parser.add_argument("--papers-steps", type=int, default=250, help="Steps of the papers' sampler.")
    flags = parser.parse_args()
    family = flags.family
    run = vca_gen.train(
        auto=True,
        model=f"{family}-Nano/4",
        model_options={"depth": 2},
        data_path=write_set(flags, SET),
        run_dir=flags.folder / f"sampler-{family}",
        max_steps=flags.steps,
        keep_best=False,
    )
    pipeline, judge = vca_gen.Pipeline.from_pretrained(run), Judge(flags, SET)
    labels = [index % 10 for index in range(flags.samples)]
    for sampler, steps in ((None, None), (PAPERS_SAMPLER[family], flags.papers_steps)):
        drawn = pipeline(labels, SCALE, seed=0, sampler=sampler, num_steps=steps, output_type="pt")
        print(f"{family}, {sampler or 'the default'}: a distance of {judge.distance(255 * drawn.images):.4g}")
