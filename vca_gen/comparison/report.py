"""A comparison as JSON, a table, plots and sample grids side by side."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from vca_gen.comparison.plots import plot_figures, plot_losses, plot_race, plot_rates
from vca_gen.comparison.race import share_of_time
from vca_gen.comparison.variants import Variant, at_best_rates, by_seed
from vca_gen.data.labels.classes import caption
from vca_gen.evaluation.report import describe_sampling, mean_and_spread
from vca_gen.generation.grid import draw_grid
from vca_gen.generation.pipeline import Pipeline
from vca_gen.runtime.errors import side_job
from vca_gen.runtime.files import write_json, write_text
from vca_gen.runtime.pictures import is_picture_of, save_picture
from vca_gen.runtime.tables import markdown_table

_MOST_CLASSES = 10
REPORT_FILES = ("table.md", "comparison.json", "comparison.png", "curves.png", "grids.png", "time.png", "rates.png")


def _paired(variant: Variant, baseline: Variant, key: str) -> str:
    """A table cell: the mean and spread of the differences from the baseline, paired by seed so that what the two runs
    share cancels."""
    if variant is baseline:
        return "-"
    base = by_seed(baseline, key)
    gaps = [value - base[seed] for seed, value in by_seed(variant, key).items()]
    return f"{statistics.fmean(gaps):+.3g}" + (f" ± {statistics.stdev(gaps):.2g}" if len(gaps) > 1 else "")


def _is_timed(variants: list[Variant]) -> bool:
    return all(run.get("distance_curve") for variant in variants for run in variant["runs"])


def _race(variant: Variant, baseline: Variant) -> str:
    base = by_seed(baseline, "distance_curve")
    pairs = [(curve, base[seed]) for seed, curve in by_seed(variant, "distance_curve").items()]
    return "-" if variant is baseline else share_of_time(pairs)


def _table(variants: list[Variant], distance: str) -> str:
    best, timed = at_best_rates(variants), _is_timed(variants)
    baseline, swept = best[0], len(best) < len(variants)
    against = f"against {baseline['name']}"
    header = ["variant", "seeds", "held-out loss", against, distance, against]
    header += [f"share of the time to {baseline['name']}'s last score"] * timed
    rows = []
    for variant in variants:
        row = [variant["name"] + " (best rate)" * (swept and variant in best), len(variant["runs"])]
        for key in ("val_loss", "distance"):
            row += [mean_and_spread(list(by_seed(variant, key).values())), _paired(variant, baseline, key)]
        row += [_race(variant, baseline)] if timed else []
        row += [f"{variant['parameters'] / 1e6:.2f}", f"{variant['multiply_adds'] / 1e9:.3g}"]
        rows.append([*row, f"{variant['images_per_second']:,.0f}", f"{variant['peak_gib']:.3g}"])
    return markdown_table([*header, "M parameters", "G multiply-adds", "images/s", "GiB"], rows)


def _notes_on_the_sweep(variants: list[Variant], diverged: list[dict[str, Any]]) -> list[str]:
    notes = [f"{each['name']} diverged with seed {each['seed']}, and is left out." for each in diverged]
    for best in at_best_rates(variants):
        tried = [each["lr"] for each in (*variants, *diverged) if each.get("recipe", "") == best.get("recipe")]
        if len(tried) > 1 and best["lr"] in (min(tried), max(tried)):
            end = "lowest" if best["lr"] == min(tried) else "highest"
            notes.append(f"{best['recipe']} was best at the {end} rate tried, so widen --lrs before you trust it.")
    return notes


def _notes_on_sampling(variants: list[Variant]) -> list[str]:
    ways = {each["name"]: describe_sampling(each["runs"][0]["protocol"]) for each in variants}
    solvers = {(each["runs"][0]["protocol"]["sampler"], each["runs"][0]["protocol"]["cfg_scale"]) for each in variants}
    listed = "; ".join(f"{name} by {way}" for name, way in ways.items())
    return [f"The variants were not sampled alike: {listed}."] if len(solvers) > 1 else []


def _grids(variants: list[Variant], cfg_scale: float, sampling: dict[str, Any], path: Path) -> None:
    """A row for each variant, from its first seed, all from the same noise."""
    images: list[Image.Image] = []
    captions = []
    for variant in variants:
        pipeline = Pipeline.from_pretrained(variant["runs"][0]["run"])
        names = pipeline.class_names
        labels = [index * len(names) // _MOST_CLASSES for index in range(_MOST_CLASSES)]
        scored = {name: variant["runs"][0]["protocol"][name] for name in ("sampler", "num_sampling_steps")}
        images += pipeline(labels, pipeline.card.sampling.get("cfg_scale", cfg_scale), **sampling | scored).images
        captions += [
            f"{variant['name']}: {caption(names[labels[0]])}",
            *(caption(names[label]) for label in labels[1:]),
        ]
    save_picture(draw_grid(images, captions, _MOST_CLASSES), path)


def write_report(summary: dict[str, Any], folder: Path, cfg_scale: float, sampling: dict[str, Any]) -> str:
    variants = summary["variants"]
    protocol = variants[0]["runs"][0]["protocol"]
    table = (
        f"{variants[0]['model']}, {protocol['step']} steps at batch {summary['batch']}. Speed and memory on "
        f"{summary['device']}. ± is the standard deviation over seeds.\n\n{_table(variants, protocol['name'])}\n"
    )
    diverged = summary.get("diverged", [])
    table += "".join(f"\n{note}\n" for note in _notes_on_the_sweep(variants, diverged) + _notes_on_sampling(variants))
    write_json(folder / "comparison.json", summary)
    write_text(folder / "table.md", table)
    # A sweep's other rates would bury the lines that matter.
    best, distance = at_best_rates(variants), protocol["name"]
    pictures: dict[str, Callable[[Path], None]] = {
        "comparison.png": partial(plot_figures, variants, distance),
        "curves.png": partial(plot_losses, best),
        "grids.png": partial(_grids, best, cfg_scale, sampling),
    }
    pictures |= {"time.png": partial(plot_race, best)} if _is_timed(variants) else {}
    pictures |= {"rates.png": partial(plot_rates, variants, diverged, distance)} if len(best) < len(variants) else {}
    # An earlier report's plot would show variants that the table no longer has.
    for stale in filter(is_picture_of("plot"), (folder / name for name in REPORT_FILES if name not in pictures)):
        stale.unlink()
    for name, draw in pictures.items():
        with side_job(name):
            draw(folder / name)
    written = ["table.md", "comparison.json", *(name for name in pictures if (folder / name).exists())]
    return f"{table}\nWrote {', '.join(written)} in {folder}"
