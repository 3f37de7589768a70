"""Races the recipes on Fashion-MNIST in latents, and prints the tables of docs/measurements.md.

Run it as `python benchmarks/recipes/measure.py FOLDER`. It takes hours on a CPU, and the same command continues it.
"""

import argparse
import math
from typing import Any

import torch
from runs import Runs, parser_for
from step_times import seconds_until, time_steps

from vca_gen.commands.comparison.race import share_of_time
from vca_gen.runtime.plots import Curve, Panel, plot_curves
from vca_gen.runtime.storage.files import write_json
from vca_gen.runtime.tables import Figure, markdown_table

Settings = dict[str, Any]

END = 1600
SCORED_STEPS = (100, 200, 400, 600, 800, 1000, 1200, END)
# Without a warm-up, the papers' average would still be mostly the initial weights.
PAPERS = {"ema_warmup": True}
FAST = {"config": "fast"}
SWEEPS = {
    "adamw": (PAPERS, (1.5e-3, 3e-3, 6e-3, 1.2e-2)),
    "adamw-clipped": (PAPERS | {"betas": [0.9, 0.95], "max_grad_norm": 1}, (1.5e-3, 3e-3, 6e-3, 1.2e-2)),
    "fast": (FAST, (1.2e-3, 0.15 / 64, 4.7e-3)),
}
WHOLE_RECIPES = ("papers", "adamw", "fast")
# The other variants race only AdamW, whose last distance none reaches before step 600.
FIRST_SCORED = dict.fromkeys(WHOLE_RECIPES, 100) | {"fast-without-route": 400}


def at_its_size(runs: Runs, own: Settings) -> Settings:
    every = math.gcd(*map(runs.steps, SCORED_STEPS))
    return own | {"max_steps": runs.steps(END), "ckpt_every": every, "compile": runs.flags.compile}


def sweep(runs: Runs) -> Settings:
    """Prints each recipe's last distance at each rate. Returns the best AdamW, whichever betas that has."""
    rows, rivals, end, seed = [], {}, runs.steps(END), runs.flags.tuning_seed
    for name, (own, rates) in SWEEPS.items():
        for rate in rates[: runs.flags.rates]:
            settings = at_its_size(runs, own | {"lr": rate})
            distance = runs.trained(f"{name}-at-{rate:.2g}", settings, seed, [end])[1][end]
            rows.append([name, f"{rate:.2g}", f"{distance:.4g}"])
            rivals |= {} if own is FAST else {distance: own | {"lr": rate}}
    print(markdown_table(["recipe", "rate", f"distance with seed {seed}"], rows), end="\n\n")
    return rivals[min(rivals)]


def variants_against(adamw: Settings, teacher: str) -> dict[str, Settings]:
    papers_block = {"norm": "layer", "mlp": "gelu", "rope": False, "qk_norm": False}
    return {
        "papers": PAPERS,
        "adamw": adamw,
        "fast": FAST,
        "fast-without-muon": FAST | {"optimizer": "adamw", "lr": adamw["lr"]},
        "fast-without-block": FAST | {"model_options": papers_block},
        "fast-without-route": FAST | {"route": False},
        "fast-with-uniform-times": FAST | {"time_sampling": "uniform"},
        "fast-with-alignment": FAST | {"align_teacher": teacher},
        "fast-with-softmax": FAST | {"attention": "softmax"},
    }


def race(runs: Runs, variants: dict[str, Settings]) -> None:
    results, end = {}, runs.steps(END)
    variants = {name: at_its_size(runs, own) for name, own in variants.items()}
    for name, own in variants.items():
        steps = sorted({runs.steps(step) for step in SCORED_STEPS if step >= FIRST_SCORED.get(name, 600)})
        results[name] = [runs.trained(name, own, seed, steps) for seed in runs.flags.seeds]
    phases, teacher_seconds = time_steps(runs, variants)
    write_json(
        runs.folder / "race.json",
        {
            "results": results,
            "teacher_seconds": teacher_seconds,
            "step_seconds": {name: [phase.seconds for phase in each] for name, each in phases.items()},
        },
    )

    def curves(name: str, teacher: float = 0.0) -> list[Curve]:
        scores = (distances.items() for _, distances in results[name])
        return [[(seconds_until(step, phases[name], teacher), value) for step, value in each] for each in scores]

    def row(name: str, teacher: float = 0.0) -> list[str]:
        own, last = curves(name, teacher), [distances[end] for _, distances in results[name]]
        gaps = [ours - curve[-1][1] for ours, curve in zip(last, curves("fast"), strict=True)]
        return [
            name + ", and the teacher's time" * bool(teacher),
            f"{own[0][-1][0] / curves('papers')[0][-1][0]:.2f}",
            Figure.over([loss for loss, _ in results[name]]).text(),
            Figure.over(last).text(),
            Figure.over(gaps).text(),
            share_of_time(list(zip(own, curves("papers"), strict=True))) if name in WHOLE_RECIPES else "",
            share_of_time(list(zip(own, curves("adamw"), strict=True))),
        ]

    header = ["recipe", "run's time", "held-out loss", "distance", "against fast", "time to papers'", "time to adamw's"]
    print(markdown_table(header, [*map(row, variants), row("fast-with-alignment", teacher_seconds)]), end="\n\n")
    drawn = [Curve(name, points) for name in WHOLE_RECIPES for points in curves(name)]
    plot_curves(
        runs.folder / "race.png", [Panel("seconds of training", "Fréchet distance", drawn, "one line a seed", True)]
    )


def solvers(runs: Runs) -> None:
    flags = runs.flags
    # Each sampler's steps, and the network calls that they make. The first is SiT's own.
    tried = [("heun", flags.heun_steps, 2 * flags.heun_steps)]
    tried += [(name, calls, calls) for calls in flags.solver_calls for name in ("dpmpp", "unipc", "euler")]
    distances = [runs.distance("fast", flags.seeds[0], runs.steps(END), name, steps) for name, steps, _ in tried]
    rows = [
        [name, calls, f"{distance:.4g}", f"{distance / distances[0] - 1:+.1%}"]
        for (name, _, calls), distance in zip(tried, distances, strict=True)
    ]
    print(markdown_table(["sampler", "network calls", "distance", "against the first"], rows))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--teacher", default="facebook/dinov2-small", help="The teacher for alignment.")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="Compile the models.")
    add("--tuning-seed", type=int, default=3, help="The seed on which the learning rates are picked.")
    add("--rates", type=int, default=4, help="The most learning rates to try for each recipe.")
    add("--heun-steps", type=int, default=250, help="Steps of the sampler that the others are held to.")
    add("--solver-calls", type=int, nargs="+", default=[25, 10], help="Network calls of the others.")
    runs = Runs(parser.parse_args())
    judge = runs.judge
    print(
        f"Held-out images: {judge.accuracy:.1%} judged rightly, at a distance of {judge.distance_of_real_images:.1f}.\n"
    )
    # Every variant compiles the same few functions again.
    with torch._dynamo.config.patch(recompile_limit=1000, accumulated_recompile_limit=1000):
        race(runs, variants_against(sweep(runs), runs.flags.teacher))
        solvers(runs)
