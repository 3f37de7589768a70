"""A comparison's plots."""

from pathlib import Path
from typing import Any

from vca_gen.comparison.variants import Variant, by_seed, mean_distance, sweeps
from vca_gen.runtime.plots import figure, log_scale, log_scale_if_wide


def _style(number: int) -> dict[str, Any]:
    """The line style of the n-th curve. There are ten colours, so later curves are dashed."""
    return {"color": f"C{number}", "linestyle": "-" if number < 10 else "--", "marker": "."}


def plot_figures(variants: list[Variant], distance: str, path: Path) -> None:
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
                values = list(by_seed(variant, key).values())
                axes.plot(values, [row] * len(values), "o", color="C0", alpha=0.6)
            axes.set_title(f"{title}\none dot a seed", fontsize=10)
        for axes, (title, (key, unit)) in zip(panels[2:], costs.items(), strict=True):
            axes.barh(range(len(names)), [variant[key] / unit for variant in variants])
            axes.set_title(title, fontsize=10)
        for axes in panels:
            axes.locator_params(axis="x", nbins=4)
            axes.set_yticks(range(len(names)), names)
            axes.set_ylim(len(names) - 0.5, -0.5)


def _draw_curves(axes: Any, variants: list[Variant], curve: str) -> None:
    for number, variant in enumerate(variants):
        for run in variant["runs"]:
            label = variant["name"] if run is variant["runs"][0] else None
            axes.plot(*zip(*run[curve], strict=True), label=label, **_style(number))
    axes.legend(fontsize="small")


def plot_losses(variants: list[Variant], path: Path) -> None:
    with figure(path) as (axes,):
        _draw_curves(axes, variants, "val_curve")
        axes.set(xlabel="step", ylabel="held-out loss")


def plot_race(variants: list[Variant], path: Path) -> None:
    with figure(path) as (axes,):
        _draw_curves(axes, variants, "distance_curve")
        axes.set(xlabel="seconds of training", ylabel="Fréchet distance", title="one line a seed")
        log_scale_if_wide(axes, "x", axes.dataLim.intervalx)
        log_scale_if_wide(axes, "y", axes.dataLim.intervaly)


def plot_rates(variants: list[Variant], diverged: list[dict[str, Any]], distance: str, path: Path) -> None:
    with figure(path) as (axes,):
        for number, (recipe, rates) in enumerate(sweeps(variants).items()):
            axes.plot([each["lr"] for each in rates], list(map(mean_distance, rates)), label=recipe, **_style(number))
            seeds = [(each["lr"], value) for each in rates for value in by_seed(each, "distance").values()]
            axes.plot(*zip(*seeds, strict=True), "o", color=f"C{number}", alpha=0.3)
            lost = [each["lr"] for each in diverged if each["recipe"] == recipe]
            top = [0.97 - 0.03 * number] * len(lost)
            axes.plot(lost, top, "x", color=f"C{number}", transform=axes.get_xaxis_transform())
        axes.set(
            xlabel="learning rate", ylabel=distance, title="one dot a seed" + "; a cross diverged" * bool(diverged)
        )
        log_scale_if_wide(axes, "y", axes.dataLim.intervaly)
        log_scale(axes, "x")
        axes.set_xticks(sorted({each["lr"] for each in (*variants, *diverged)}))
        axes.legend(fontsize="small")
