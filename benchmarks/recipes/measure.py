"""Races the recipes on Fashion-MNIST in latents, and prints the tables of docs/measurements.md.

Run it as `python benchmarks/recipes/measure.py FOLDER`. It takes hours on a CPU, and the same command continues it.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from runs import TEACHER, Runs
from step_times import seconds_until, time_steps

from vca_gen.commands.comparison.race import share_of_time
from vca_gen.runtime.plots import Curve, Panel, plot_curves
from vca_gen.runtime.storage.files import write_json
from vca_gen.runtime.tables import Figure, markdown_table

Settings = dict[str, Any]

SEEDS, TUNING_SEED, END = (0, 1, 2), 3, 1600
SCORED_STEPS = (100, 200, 400, 600, 800, 1000, 1200, END)
# Without a warm-up, the papers' average would still be mostly the initial weights.
PAPERS = {"max_steps": END, "ema_warmup": True}
FAST = {"max_steps": END, "config": "fast"}
SWEEPS = {
    "adamw": (PAPERS, (1.5e-3, 3e-3, 6e-3, 1.2e-2)),
    "adamw-clipped": (PAPERS | {"betas": [0.9, 0.95], "max_grad_norm": 1}, (1.5e-3, 3e-3, 6e-3, 1.2e-2)),
    "fast": (FAST, (1.2e-3, 0.15 / 64, 4.7e-3)),
}
WHOLE_RECIPES = ("papers", "adamw", "fast")
# The other variants race only AdamW, whose last distance none reaches before step 600.
FIRST_SCORED = dict.fromkeys(WHOLE_RECIPES, 100) | {"fast-without-route": 400}
# Each sampler's steps, and the network calls that they make. The first is SiT's own.
SOLVERS = (("heun", 250, 500), *((name, steps, steps) for steps in (25, 10) for name in ("dpmpp", "unipc", "euler")))


def sweep(runs: Runs) -> Settings:
    """Prints each recipe's last distance at each rate. Returns the best AdamW, whichever betas that has."""
    rows, rivals = [], {}
    for name, (own, rates) in SWEEPS.items():
        for rate in rates:
            distance = runs.trained(f"{name}-at-{rate:.2g}", own | {"lr": rate}, TUNING_SEED, [END])[1][END]
            rows.append([name, f"{rate:.2g}", f"{distance:.1f}"])
            rivals |= {} if own is FAST else {distance: own | {"lr": rate}}
    print(markdown_table(["recipe", "rate", f"distance with seed {TUNING_SEED}"], rows), end="\n\n")
    return rivals[min(rivals)]


def variants_against(adamw: Settings) -> dict[str, Settings]:
    papers_block = {"norm": "layer", "mlp": "gelu", "rope": False, "qk_norm": False}
    return {
        "papers": PAPERS,
        "adamw": adamw,
        "fast": FAST,
        "fast-without-muon": FAST | {"optimizer": "adamw", "lr": adamw["lr"]},
        "fast-without-block": FAST | {"model_options": papers_block},
        "fast-without-route": FAST | {"route": False},
        "fast-with-uniform-times": FAST | {"time_sampling": "uniform"},
        "fast-with-alignment": FAST | {"align_teacher": TEACHER},
        "fast-with-softmax": FAST | {"attention": "softmax"},
    }


def race(runs: Runs, variants: dict[str, Settings]) -> None:
    results = {}
    for name, own in variants.items():
        steps = [step for step in SCORED_STEPS if step >= FIRST_SCORED.get(name, 600)]
        results[name] = [runs.trained(name, own, seed, steps) for seed in SEEDS]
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
        own, last = curves(name, teacher), [distances[END] for _, distances in results[name]]
        gaps = [ours - curve[-1][1] for ours, curve in zip(last, curves("fast"), strict=True)]
        return [
            name + ", and the teacher's time" * bool(teacher),
            f"{own[0][-1][0] / curves('papers')[0][-1][0]:.2f}",
            Figure.over([loss for loss, _ in results[name]]).text(),
            Figure.over(last).text(),
            f"{statistics.fmean(gaps):+.1f} ± {statistics.stdev(gaps):.1f}",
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
    distances = [runs.distance("fast", SEEDS[0], END, name, steps) for name, steps, _ in SOLVERS]
    rows = [
        [name, calls, f"{distance:.1f}", f"{distance / distances[0] - 1:+.1%}"]
        for (name, _, calls), distance in zip(SOLVERS, distances, strict=True)
    ]
    print(markdown_table(["sampler", "network calls", "distance", "against the first"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where the data, the runs and the plot are kept.")
    runs = Runs(parser.parse_args().folder.resolve())
    judge = runs.judge
    print(
        f"Held-out images: {judge.accuracy:.1%} judged rightly, at a distance of {judge.distance_of_real_images:.1f}.\n"
    )
    race(runs, variants_against(sweep(runs)))
    solvers(runs)
