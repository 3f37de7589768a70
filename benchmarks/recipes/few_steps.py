"""Measures flow maps and internal guidance against the plain flow at equal training time, and prints the tables.

Run it as `OMP_NUM_THREADS=1 python benchmarks/recipes/few_steps.py FOLDER`. It shares its data and its judge
with measure.py, and the same command again continues it.
"""

import statistics

from runs import Runs, kept, parser_for, step_costs

import vca_gen
from vca_gen.runtime.tables import Figure, markdown_table

FLOW_STEPS, MAP_STEPS = 1600, 800
# Every run is uncompiled, since the pass that takes a flow map's derivative cannot be compiled.
BASE = {"model_options": {"depth": 4}, "lr": 3e-3, "betas": [0.9, 0.95], "max_grad_norm": 1, "compile": False}
BASE |= {"backend": "reference", "time_sampling": "logit-normal"}
FLOW_MAP = {"objective": "flow-map", "lr": 1.5e-3, "warmup_steps": 100}
VARIANTS = {
    "flow": {},
    "flow map": FLOW_MAP,
    "guided flow map": FLOW_MAP | {"objective_options": {"cfg_scale": 1.5}},
    "early head": {"early_head": 1},
}
GUIDANCE = (1, 1.2, 1.4, 1.7)


def trained(runs, name, seed, steps, **more):
    run = runs.folder / "few-steps" / name / f"seed-{seed}"
    lengths = {"max_steps": runs.steps(steps), "ckpt_every": runs.steps(FLOW_STEPS)}
    return vca_gen.train(**runs.settings(BASE | VARIANTS[name]), **more, **lengths, global_seed=seed, run_dir=run)


def distance(runs, run, steps, scale=1, **sampling):
    def compute():
        how = {"num_steps": steps, "batch_size": 50, "output_type": "latent"} | sampling
        return runs.judge.distance(vca_gen.Pipeline.from_pretrained(run)(runs.labels, scale, **how).images)

    return kept(run / f"distance-{steps}-{scale}-{'-'.join(map(str, sampling.values()))}.json", compute)


def of_one_seed(runs, seed, costs):
    total = FLOW_STEPS + MAP_STEPS * costs["flow map"]
    flow = trained(runs, "flow", seed, total)
    flow_map = trained(
        runs, "flow map", seed, MAP_STEPS, init_from=flow / "checkpoints" / f"{runs.steps(FLOW_STEPS):07d}.safetensors"
    )
    found = {f"The flow, {calls} Euler call(s)": distance(runs, flow, calls, sampler="euler") for calls in (25, 2, 1)}
    found |= {f"The flow map, {calls} call(s)": distance(runs, flow_map, calls) for calls in (4, 2, 1)}
    early = trained(runs, "early head", seed, total / costs["early head"])
    steps = runs.flags.sampling_steps
    found["The flow, dpmpp"] = distance(runs, flow, steps, sampler="dpmpp")
    for factor in GUIDANCE:
        found[f"Internal guidance of {factor}, dpmpp"] = distance(
            runs, early, steps, sampler="dpmpp", internal_guidance=factor
        )
    return found


if __name__ == "__main__":
    runs = Runs(parser_for(__doc__).parse_args())
    variants = {name: runs.settings(BASE | own) for name, own in VARIANTS.items()}
    costs = kept(runs.folder / "few-steps" / "costs.json", lambda: step_costs(variants, runs.flags.rounds))
    print(markdown_table(["A step of", "Time"], [(name, f"{cost:.2f}") for name, cost in costs.items()]), flush=True)
    seeds = [of_one_seed(runs, seed, costs) for seed in runs.flags.seeds]
    rows = []
    for name in seeds[0]:
        baseline = "The flow, dpmpp" if "dpmpp" in name else "The flow, 25 Euler call(s)"
        ratio = statistics.fmean(seed[name] / seed[baseline] for seed in seeds)
        rows.append((name, Figure.over([seed[name] for seed in seeds]).text(), f"{ratio:.2f}"))
    print(markdown_table(["Model and sampler", "Distance", "Over the flow's"], rows))
    print(f"Real held-out images score {runs.judge.distance_of_real_images:.1f}.")
