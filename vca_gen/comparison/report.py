"""A comparison as JSON, a table, plots and sample grids side by side."""

import statistics
from pathlib import Path
from typing import Any

from PIL import Image

from vca_gen.data.classes import caption
from vca_gen.evaluation.report import distance_key, mean_and_spread
from vca_gen.generation.grid import draw_grid, save_picture
from vca_gen.generation.pipeline import Pipeline
from vca_gen.runtime.errors import side_job
from vca_gen.runtime.files import write_json, write_text
from vca_gen.runtime.plots import figure
from vca_gen.runtime.tables import markdown_table

Variant = dict[str, Any]
_MOST_CLASSES = 10
REPORT_FILES = ("table.md", "comparison.json", "comparison.png", "curves.png", "grids.png", "time.png")
# Between a variant's name and its learning rate.
RATE_MARK = "@"


def _values(variant: Variant, key: str) -> dict[int, float]:
    """By seed."""
    runs = variant["runs"]
    return {
        run["seed"]: run["val_loss"] if key == "val_loss" else run["metrics"][distance_key(run["metrics"])]
        for run in runs
    }


def _paired(variant: Variant, baseline: Variant, key: str) -> str:
    """The difference within each seed, in which what the pair shares cancels."""
    if variant is baseline:
        return "-"
    base = _values(baseline, key)
    gaps = [value - base[seed] for seed, value in _values(variant, key).items()]
    return f"{statistics.fmean(gaps):+.3g}" + (f" ± {statistics.stdev(gaps):.2g}" if len(gaps) > 1 else "")


def _best_rates(variants: list[Variant]) -> set[str]:
    """Of each variant that was trained at several rates, the one of least mean distance."""
    ranked = sorted(variants, key=lambda variant: -statistics.fmean(_values(variant, "distance").values()))
    return set(
        {each["name"].rpartition(RATE_MARK)[0]: each["name"] for each in ranked if RATE_MARK in each["name"]}.values()
    )


def _table(variants: list[Variant], distance: str) -> str:
    against = f"against {variants[0]['name']}"
    header = [
        "variant",
        "seeds",
        "held-out loss",
        against,
        distance,
        against,
        "M parameters",
        "G multiply-adds",
        "images/s",
        "GiB",
    ]
    rows, best = [], _best_rates(variants)
    for variant in variants:
        row = [variant["name"] + " (best rate)" * (variant["name"] in best), len(variant["runs"])]
        for key in ("val_loss", "distance"):
            row += [mean_and_spread(list(_values(variant, key).values())), _paired(variant, variants[0], key)]
        row += [f"{variant['parameters'] / 1e6:.2f}", f"{variant['multiply_adds'] / 1e9:.3g}"]
        rows.append([*row, f"{variant['images_per_second']:,.0f}", f"{variant['peak_gib']:.3g}"])
    return markdown_table(header, rows)


def _plot(variants: list[Variant], distance: str, path: Path) -> None:
    names = [variant["name"] for variant in variants]
    costs = {
        "M parameters": ("parameters", 1e6),
        "G multiply-adds": ("multiply_adds", 1e9),
        "training images/s": ("images_per_second", 1),
        "peak GiB": ("peak_gib", 1),
    }
    with figure(path, 2, 3, panel=(4.2, 1.4 + 0.2 * len(names))) as panels:
        for axes, key, title in zip(panels, ("val_loss", "distance"), ("held-out loss", distance), strict=False):
            for row, variant in enumerate(variants):
                values = list(_values(variant, key).values())
                axes.plot(values, [row] * len(values), "o", color="C0", alpha=0.6)
            axes.set_title(f"{title}\none dot a seed", fontsize=10)
        for axes, (title, (key, unit)) in zip(panels[2:], costs.items(), strict=True):
            axes.barh(range(len(names)), [variant[key] / unit for variant in variants])
            axes.set_title(title, fontsize=10)
        for axes in panels:
            axes.locator_params(axis="x", nbins=4)
            axes.set_yticks(range(len(names)), names)
            axes.set_ylim(len(names) - 0.5, -0.5)


def _plot_curves(variants: list[Variant], path: Path, curve: str, xlabel: str, ylabel: str) -> None:
    with figure(path) as (axes,):
        for number, variant in enumerate(variants):
            for run in variant["runs"]:
                label = variant["name"] if run is variant["runs"][0] else None
                style = {"color": f"C{number}", "linestyle": "-" if number < 10 else "--", "marker": "."}
                axes.plot(*zip(*run[curve], strict=True), label=label, **style)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.legend(fontsize="small")


def _grids(variants: list[Variant], cfg_scale: float, sampling: dict[str, Any], path: Path) -> None:
    """A row for each variant, from its first seed, all from the same noise."""
    images: list[Image.Image] = []
    captions = []
    for variant in variants:
        pipeline = Pipeline.from_pretrained(variant["runs"][0]["run"])
        names = pipeline.class_names
        labels = [index * len(names) // _MOST_CLASSES for index in range(_MOST_CLASSES)]
        images += pipeline(labels, cfg_scale, **sampling).images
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
    write_json(folder / "comparison.json", summary)
    write_text(folder / "table.md", table)
    with side_job("comparison.png"):
        _plot(variants, protocol["name"], folder / "comparison.png")
    with side_job("curves.png"):
        _plot_curves(variants, folder / "curves.png", "val_curve", "step", "held-out loss")
    if all(run["distance_curve"] for variant in variants for run in variant["runs"]):
        with side_job("time.png"):
            _plot_curves(variants, folder / "time.png", "distance_curve", "seconds of training", "Fréchet distance")
    with side_job("grids.png"):
        _grids(variants, cfg_scale, sampling, folder / "grids.png")
    return f"{table}\nWrote {', '.join(name for name in REPORT_FILES if (folder / name).exists())} in {folder}"
