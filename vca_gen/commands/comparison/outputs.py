"""A comparison's files: its figures as JSON, the report's table and curves, its own plots, and grids side by side."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vca_gen.commands.comparison.answer import answer, paired_gap
from vca_gen.commands.comparison.entries import CompareConfig, Entry
from vca_gen.commands.comparison.race import share_of_time
from vca_gen.commands.reporting.report import curve_panels
from vca_gen.commands.reporting.rows import Source, build_table
from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption
from vca_gen.evaluation.results import distance_key, over_seeds
from vca_gen.runtime.errors import side_job
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.plots import Curve, Panel, figure, plot_curves
from vca_gen.runtime.storage.files import write_json
from vca_gen.runtime.storage.outputs import is_own
from vca_gen.runtime.tables import Figure, Row, Table
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.training.tracking import read_metrics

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
    return {name: sorted(rates, key=lambda each: each.lr or 0) for name, rates in found.items()}


def _is_timed(entries: list[Entry]) -> bool:
    return all(curve for entry in entries for curve in entry.by_seed("distance_curve").values())


def _signed(gap: Figure) -> str:
    return f"{gap.value:+.3g}" if gap.spread is None else f"{gap.value:+.3g} ± {gap.spread:.2g}"


def _own_columns(entry: Entry, baseline: Entry, is_timed: bool) -> Row:
    """What a comparison knows of an entry beyond its results."""
    row: Row = {"seeds": len(entry.runs), "batch": entry.costs["batch"], "held-out loss": entry.figure("val_loss")}
    for word, key in (("loss", "val_loss"), ("distance", "distance")):
        row[f"{word} against {baseline.name}"] = "-" if entry is baseline else _signed(paired_gap(entry, baseline, key))
    if is_timed:
        pairs = [(run["distance_curve"], baseline.runs[seed]["distance_curve"]) for seed, run in entry.runs.items()]
        row[f"share of the time to {baseline.name}'s last score"] = "-" if entry is baseline else share_of_time(pairs)
    return row | {title: Figure(entry.costs[key] / unit) for key, (title, _, unit) in _COSTS.items()}


def _notes(best: list[Entry], diverged: list[Entry], lrs: list[float]) -> Iterator[str]:
    for entry in diverged:
        yield f"{entry.name} diverged with seed {entry.diverged_with}, and is left out."
    ends = {min(lrs): "lowest", max(lrs): "highest"} if len(set(lrs)) > 1 else {}
    for entry in best:
        if entry.lr in ends:
            yield f"{entry.variant} was best at the {ends[entry.lr]} rate tried, so widen --lrs before you trust it."


def _yardstick_note(entries: list[Entry]) -> Iterator[str]:
    key = distance_key(entries[0].first_run["metrics"])
    found = [[each[key] for each in entry.by_seed("yardsticks").values() if key in each] for entry in entries]
    if all(found) and found[0][0]["real"] is not None:
        first, means = found[0][0], (statistics.fmean(each["samples"] for each in own) for own in found)
        ours = ", ".join(f"{entry.name} {mean:.4g}" for entry, mean in zip(entries, means, strict=True))
        yield (
            f"On {first['count']:,} pictures each, real {first['real_pictures']} have a distance of "
            f"{first['real']:.4g} and noise with their spectrum {first['noise']:.4g}, against: {ours}."
        )


def _table(entries: list[Entry], best: list[Entry]) -> Table:
    """The table that `vca-gen report` makes of the entries' results, with the comparison's own columns added."""
    sources = []
    for entry in entries:
        name = f"{entry.name} (best rate)" if entry in best and len(best) < len(entries) else entry.name
        result = over_seeds([{key: run[key] for key in ("metrics", "protocol")} for run in entry.runs.values()])
        sources.append(Source(name, Path(entry.first_run["run"]).resolve(), [result]))
    table = build_table(sources, [distance_key(entries[0].first_run["metrics"])])
    own = (_own_columns(entry, best[0], _is_timed(entries)) for entry in entries)
    return Table([row | more for row, more in zip(table.rows, own, strict=True)], table.notes)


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


def _panels(entries: list[Entry], best: list[Entry], diverged: list[Entry], distance: str) -> dict[str, list[Panel]]:
    """The plots of curves, by file name. A sweep's other rates would bury the lines that matter."""
    runs = [(entry.name, run) for entry in best for run in entry.runs.values()]
    logs = [Source(name, Path(run["run"]), log=read_metrics(Path(run["run"]))) for name, run in runs]
    panels = {"curves.png": curve_panels(logs)}
    if _is_timed(entries):
        curves = [Curve(name, run["distance_curve"]) for name, run in runs]
        panels["time.png"] = [Panel("seconds of training", "Fréchet distance", curves, "one line a seed", log_x=True)]
    if len(best) < len(entries):
        sweeps = []
        for name, rates in _by_variant(entries).items():
            figures = {each.lr: each.figure("distance") for each in rates}
            sweeps.append(Curve(name, [(lr, each.value, each.spread or 0) for lr, each in figures.items()]))
        title = textwrap.fill(f"diverged: {', '.join(entry.name for entry in diverged)}", 55) if diverged else ""
        panels["rates.png"] = [Panel("learning rate", distance, sweeps, title, log_x=True)]
    return panels


def _draw_grids(entries: list[Entry], config: CompareConfig, path: Path) -> None:
    """A row for each variant, from its first seed, all from the same noise."""
    images, captions = [], []
    for entry in entries:
        protocol = entry.first_run["protocol"]
        pipeline = Pipeline.from_pretrained(protocol["checkpoint"])  # The run's folder may give other, best, weights.
        names = pipeline.class_names
        labels = pipeline.card.spread_classes(_MOST_CLASSES)
        sampling = config.sampling(pipeline.card).replace(sampler=protocol["sampler"])
        request = pipeline.request(labels, sampling, config.grid_scale(pipeline.card), seed=0, batch_size=len(labels))
        images += [to_pil(image) for batch in pipeline.batches(pipeline.generator(request)) for image in batch]
        captions += [f"{entry.name}: {caption(names[labels[0]])}", *(caption(names[label]) for label in labels[1:])]
    save_picture(draw_grid(images, captions, _MOST_CLASSES), path)


@dataclass(frozen=True)
class Comparison:
    """What a comparison found. It prints, and shows in a notebook, as its table."""

    folder: Path
    summary: dict[str, Any]
    """What `comparison.json` holds, with the `answer` and each of the `variants`."""
    table: Table = field(repr=False)

    def __str__(self) -> str:
        written = [name for name in REPORT_FILES if (self.folder / name).exists()]
        return f"{self.table.as_text()}\n\nWrote {', '.join(written)} in {self.folder}"

    def _repr_html_(self) -> str:
        return self.table.as_html()


def write_outputs(entries: list[Entry], config: CompareConfig, device: str) -> Comparison:
    folder = config.out
    whole = [entry for entry in entries if entry.diverged_with is None]
    diverged = [entry for entry in entries if entry not in whole]
    best = [
        min(rates, key=lambda each: (each.is_copying, each.figure("distance").value))
        for rates in _by_variant(whole).values()
    ]
    summary = {
        "device": device,
        "answer": answer(best),
        "batch": whole[0].costs["batch"],
        "variants": [entry.described() | entry.costs | {"runs": list(entry.runs.values())} for entry in whole],
        "diverged": [entry.described() | {"seed": entry.diverged_with} for entry in diverged],
    }
    write_json(folder / "comparison.json", summary)
    distance = whole[0].first_run["protocol"]["name"]
    table = _table(whole, best)
    legend = f"Speed and memory on {device}. ± is the standard deviation over seeds."
    table = table._replace(
        notes=[legend, *table.notes, *_yardstick_note(best), *_notes(best, diverged, config.lrs), answer(best)]
    )
    table.write(folder / "table.md")
    with side_job("comparison.png"):
        _plot_figures(whole, distance, folder / "comparison.png")
    with side_job("grids.png"):
        _draw_grids(best, config, folder / "grids.png")
    panels = _panels(whole, best, diverged, distance)
    for name in ("curves.png", "time.png", "rates.png"):
        if name in panels:
            with side_job(name):
                plot_curves(folder / name, panels[name])
        elif is_own(folder / name, "plot"):
            (folder / name).unlink()  # It would show variants that the table no longer has.
    return Comparison(folder, summary, table)
