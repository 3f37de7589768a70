"""A comparison as JSON, a table, plots and sample grids side by side."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vca_gen.commands.comparison.entries import CompareConfig, Entry
from vca_gen.commands.comparison.race import share_of_time
from vca_gen.data.labels.classes import caption
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.results import describe_sampling
from vca_gen.runtime.errors import side_job
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.plots import Curve, Panel, figure, plot_curves
from vca_gen.runtime.settings.base import as_presets
from vca_gen.runtime.storage.files import write_json
from vca_gen.runtime.storage.outputs import is_own
from vca_gen.runtime.tables import Figure, Row, Table
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.pipeline import Pipeline

_MOST_CLASSES = 10
REPORT_FILES = ("table.md", "comparison.json", "comparison.png", "curves.png", "grids.png", "time.png", "rates.png")
# By each cost's key: its column's title, its plot's title, and its unit.
_COSTS = {
    "parameters": ("M parameters", "M parameters", 1e6),
    "multiply_adds": ("G multiply-adds", "G multiply-adds", 1e9),
    "images_per_second": ("images/s", "training images/s", 1),
    "peak_gib": ("GiB", "peak GiB", 1),
}


def _by_variant(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Each variant's entries, in order of learning rate. Without --lrs each has one."""
    found = defaultdict(list)
    for entry in entries:
        found[entry.variant].append(entry)
    return {name: sorted(rates, key=lambda each: each.settings.get("lr") or 0) for name, rates in found.items()}


def _is_timed(entries: list[Entry]) -> bool:
    return all(curve for entry in entries for curve in entry.by_seed("distance_curve").values())


def _paired(entry: Entry, baseline: Entry, key: str) -> list[tuple[Any, Any]]:
    """Each seed's value beside the baseline's, so that what the two runs share cancels."""
    return [(value, baseline.runs[seed][key]) for seed, value in entry.by_seed(key).items()]


def _signed(gap: Figure) -> str:
    return f"{gap.value:+.3g}" if gap.spread is None else f"{gap.value:+.3g} ± {gap.spread:.2g}"


def _rows(entries: list[Entry], best: list[Entry], distance: str) -> Iterator[Row]:
    baseline = best[0]
    for entry in entries:
        row: Row = {"variant": entry.name, "seeds": len(entry.runs)}
        if entry in best and len(best) < len(entries):
            row["variant"] += " (best rate)"
        for title, word, key in (("held-out loss", "loss", "val_loss"), (distance, "distance", "distance")):
            gap = Figure.over([ours - theirs for ours, theirs in _paired(entry, baseline, key)])
            row[title] = entry.figure(key)
            row[f"{word} against {baseline.name}"] = "-" if entry is baseline else _signed(gap)
        if _is_timed(entries):
            share = share_of_time(_paired(entry, baseline, "distance_curve"))
            row[f"share of the time to {baseline.name}'s last score"] = "-" if entry is baseline else share
        yield row | {title: Figure(entry.costs[key] / unit) for key, (title, _, unit) in _COSTS.items()}


def _training(entry: Entry) -> str:
    """What its run really had, which may be the variant's own or inherited under --init-from."""
    return f"{entry.costs['model']}, {entry.first_run['protocol']['step']} steps at batch {entry.costs['batch']}"


def _notes(entries: list[Entry], best: list[Entry], diverged: list[Entry], lrs: list[float]) -> Iterator[str]:
    for entry in entries:
        if _training(entry) != _training(entries[0]):
            yield f"{entry.name} is {_training(entry)}."
    for entry in diverged:
        yield f"{entry.name} diverged with seed {entry.diverged_with}, and is left out."
    if len(set(lrs)) > 1:
        ends = {min(lrs): "lowest", max(lrs): "highest"}
        for entry in best:
            if end := ends.get(entry.settings["lr"]):
                yield f"{entry.variant} was best at the {end} rate tried, so widen --lrs before you trust it."
    protocols = {entry.name: entry.first_run["protocol"] for entry in entries}
    if len({(each["sampler"], each["cfg_scale"]) for each in protocols.values()}) > 1:
        ways = "; ".join(f"{name} by {describe_sampling(each)}" for name, each in protocols.items())
        yield f"The variants were not sampled alike: {ways}."


def _plot_figures(entries: list[Entry], distance: str, path: Path) -> None:
    names = [entry.name for entry in entries]
    with figure(path, 2, 3, panel=(4.2, 1.4 + 0.2 * len(names))) as panels:
        for axes, key, title in zip(panels, ("val_loss", "distance"), ("held-out loss", distance), strict=False):
            dots = [(value, row) for row, entry in enumerate(entries) for value in entry.by_seed(key).values()]
            axes.plot(*zip(*dots, strict=True), "o", alpha=0.6)
            axes.set_title(f"{title}\none dot a seed", fontsize=10)
        for axes, (key, (_, title, unit)) in zip(panels[2:], _COSTS.items(), strict=True):
            axes.barh(range(len(names)), [entry.costs[key] / unit for entry in entries])
            axes.set_title(title, fontsize=10)
        for axes in panels:
            axes.locator_params(axis="x", nbins=4)
            axes.set_yticks(range(len(names)), names)
            axes.set_ylim(len(names) - 0.5, -0.5)


def _panels(entries: list[Entry], best: list[Entry], diverged: list[Entry], distance: str) -> dict[str, Panel]:
    """The plots of curves, by file name. A sweep's other rates would bury the lines that matter."""

    def curves(key: str) -> list[Curve]:
        return [Curve(entry.name, points) for entry in best for points in entry.by_seed(key).values()]

    panels = {"curves.png": Panel("step", "held-out loss", curves("val_curve"), "one line a seed")}
    if _is_timed(entries):
        panels["time.png"] = Panel(
            "seconds of training", "Fréchet distance", curves("distance_curve"), "one line a seed", log_x=True
        )
    if len(best) < len(entries):
        sweeps = []
        for name, rates in _by_variant(entries).items():
            figures = {each.settings["lr"]: each.figure("distance") for each in rates}
            sweeps.append(Curve(name, [(lr, each.value, each.spread or 0) for lr, each in figures.items()]))
        title = textwrap.fill(f"diverged: {', '.join(entry.name for entry in diverged)}", 55) if diverged else ""
        panels["rates.png"] = Panel("learning rate", distance, sweeps, title, log_x=True)
    return panels


def _draw_grids(entries: list[Entry], config: CompareConfig, path: Path) -> None:
    """A row for each variant, from its first seed, all from the same noise."""
    images, captions = [], []
    for entry in entries:
        protocol = entry.first_run["protocol"]
        pipeline = Pipeline.from_pretrained(protocol["checkpoint"])  # The run's folder may give other, best, weights.
        names = pipeline.class_names
        labels = pipeline.card.spread_classes(_MOST_CLASSES)
        scored = {name: protocol[name] for name in ("sampler", "num_sampling_steps")}
        sampling = as_presets(config.part(SamplerConfig) | scored)
        images += pipeline(labels, config.grid_scale(pipeline.card), **sampling).images
        captions += [f"{entry.name}: {caption(names[labels[0]])}", *(caption(names[label]) for label in labels[1:])]
    save_picture(draw_grid(images, captions, _MOST_CLASSES), path)


def write_report(entries: list[Entry], config: CompareConfig, device: str) -> str:
    folder = config.out
    whole = [entry for entry in entries if entry.diverged_with is None]
    diverged = [entry for entry in entries if entry not in whole]
    best = [min(rates, key=lambda each: each.figure("distance").value) for rates in _by_variant(whole).values()]
    summary = {
        "device": device,
        "batch": whole[0].costs["batch"],
        "variants": [entry.described() | entry.costs | {"runs": list(entry.runs.values())} for entry in whole],
        "diverged": [entry.described() | {"seed": entry.diverged_with} for entry in diverged],
    }
    write_json(folder / "comparison.json", summary)
    distance = whole[0].first_run["protocol"]["name"]
    heading = f"{_training(whole[0])}. Speed and memory on {device}. ± is the standard deviation over seeds."
    table = Table(list(_rows(whole, best, distance)), [heading, *_notes(whole, best, diverged, config.lrs)])
    table.write(folder / "table.md")
    with side_job("comparison.png"):
        _plot_figures(whole, distance, folder / "comparison.png")
    with side_job("grids.png"):
        _draw_grids(best, config, folder / "grids.png")
    panels = _panels(whole, best, diverged, distance)
    for name in ("curves.png", "time.png", "rates.png"):
        if name in panels:
            with side_job(name):
                plot_curves(folder / name, [panels[name]])
        elif is_own(folder / name, "plot"):
            (folder / name).unlink()  # It would show variants that the table no longer has.
    written = [name for name in REPORT_FILES if (folder / name).exists()]
    return f"{table.as_text()}\n\nWrote {', '.join(written)} in {folder}"
