"""Measures whether an early head pays inside the fast recipe, at equal training time, and prints the table.

Run it as `OMP_NUM_THREADS=1 python benchmarks/recipes/early_head.py FOLDER`, on the folder of few_steps.py.
"""

import statistics

from few_steps import distance
from runs import Runs, kept, parser_for, step_costs

import vca_gen
from vca_gen.runtime.tables import Figure, markdown_table

STEPS, GUIDANCE = 1200, (1, 1.2, 1.4)
FAST = {"config": "fast", "compile": False, "backend": "reference"}
# Block 2 of 6 is near the published 8 of 28, and shortens the route as that would.
VARIANTS = {"fast": FAST, "fast with an early head": FAST | {"early_head": 2}}

if __name__ == "__main__":
    runs = Runs(parser_for(__doc__).parse_args())
    folder, variants = runs.folder / "early-head", {name: runs.settings(own) for name, own in VARIANTS.items()}
    costs, seeds = kept(folder / "costs.json", lambda: step_costs(variants, runs.flags.rounds)), []
    calls = runs.flags.sampling_steps
    for seed in runs.flags.seeds:
        plain, early = (
            vca_gen.train(
                **own,
                global_seed=seed,
                max_steps=runs.steps(STEPS / costs[name]),
                run_dir=folder / name / f"seed-{seed}",
            )
            for name, own in variants.items()
        )
        guided = [distance(runs, early, calls, sampler="dpmpp", internal_guidance=factor) for factor in GUIDANCE]
        seeds.append([distance(runs, plain, calls, sampler="dpmpp"), *guided])
    rows = [
        (name, Figure.over([seed[at] for seed in seeds]).text(), f"{statistics.fmean(s[at] / s[0] for s in seeds):.2f}")
        for at, name in enumerate(["fast", *(f"With the head, at a guidance of {factor}" for factor in GUIDANCE)])
    ]
    print(markdown_table(["Model", "Distance", "Over fast's"], rows))
    print(f"A routed step with the head takes {costs['fast with an early head']:.2f} times as long.")
