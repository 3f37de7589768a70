"""An evaluation's results: merged over seeds and sweeps, and shown as text or as curves."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vca_gen.evaluation.metrics.features import is_distance
from vca_gen.runtime.plots import Curve, Panel
from vca_gen.runtime.tables import Figure, Table
from vca_gen.weights.native import BEST_FILE

Result = dict[str, Any]
_TITLES = {
    "kid_std": "KID's deviation", "kid": "KID", "density": "density", "coverage": "coverage", "fd_ratio": "FD ratio",
    "memorised_held_out": "memorised, of real images",
}  # fmt: skip
# What may vary in a sweep, by its key in a protocol.
SWEEP_AXES = {
    "sampler": "sampler", "num_sampling_steps": "steps", "cfg_scale": "guidance",
    "internal_guidance": "internal guidance", "guidance_interval": "guidance interval",
}  # fmt: skip
_CLASSES_SHOWN = 20


def distance_key(metrics: dict[str, float]) -> str:
    return next(key for key in metrics if is_distance(key))


def metric_title(key: str, protocol: dict[str, Any]) -> str:
    """A metric's display name. Distances carry the sample count, so that only 50,000 samples read as FID-50K."""
    count = protocol["num_samples"]
    extractor = protocol.get("feature_sets", {}).get(key, protocol)["extractor"]
    size = f"{count // 1000}K" if count % 1000 == 0 else str(count)
    for start, title in _TITLES.items():
        if key == start:
            return title
        if key.startswith(f"{start}_"):
            return f"{title} ({key[len(start) + 1 :]})"
    return {
        "fid": f"FID-{size}",
        "sfid": f"sFID-{size}",
        "fd_dinov2": f"FD-DINOv2-{size} ({extractor.get('model')})",
        "inception_score": "Inception Score",
    }.get(key, f"FD-{key[3:]}-{size}" if is_distance(key) else key)


def is_copying(result: Result) -> bool:
    return bool(result.get("memorisation", {}).get("copies_training_images"))


def over_seeds(runs: list[Result]) -> Result:
    """Merges several seeds' results into their mean, with the sample standard deviation as `spread`."""
    if len(runs) == 1:
        return runs[0]
    figures = {key: Figure.over([run["metrics"][key] for run in runs]) for key in runs[0]["metrics"]}
    of_a_copier = next(filter(is_copying, runs), {})
    return (
        runs[0]
        | {key: of_a_copier[key] for key in ("memorisation", "findings") if key in of_a_copier}
        | {
            "metrics": {key: each.value for key, each in figures.items()},
            "spread": {key: each.spread for key, each in figures.items()},
            "protocol": runs[0]["protocol"] | {"seed": [run["protocol"]["seed"] for run in runs]},
            "runs": runs,
        }
    )


def over_sweep(points: list[Result]) -> Result:
    """The sweep's result with the lowest distance of those that do not copy, with all of the results as `sweep`."""
    best = min(points, key=lambda point: (is_copying(point), point["metrics"][distance_key(point["metrics"])]))
    return best | {"sweep": points} if len(points) > 1 else best


def varies(points: list[Result], key: str) -> bool:
    """Whether the results' protocols differ in that key."""
    return len({str(point["protocol"].get(key)) for point in points}) > 1


def describe_sampling(protocol: Result) -> str:
    """How the samples were drawn, such as `heun with 500 network calls, guidance 1.5`."""
    way = "{sampler} with {network_calls:g} network calls, guidance {cfg_scale:g}".format(**protocol)
    if protocol.get("guidance", "cfg") != "cfg":
        way += f" by the rule {protocol['guidance']}"
    if protocol.get("internal_guidance", 1) != 1:
        way += f", internal guidance {protocol['internal_guidance']:g}"
    return way


def figures_of(result: Result) -> dict[str, Figure]:
    return {key: Figure(value, result.get("spread", {}).get(key)) for key, value in result["metrics"].items()}


def _table(result: Result) -> Table:
    """A row for each metric, or in a sweep for each point."""
    titles = {key: metric_title(key, result["protocol"]) for key in result["metrics"]}
    if "sweep" not in result:
        return Table([{"metric": titles[key], "value": each} for key, each in figures_of(result).items()])
    axes = [key for key in SWEEP_AXES if key == "cfg_scale" or varies(result["sweep"], key)]
    rows = []
    for point in result["sweep"]:
        protocol, figures = point["protocol"], figures_of(point)
        row = {"checkpoint": protocol["checkpoint"]} | {SWEEP_AXES[key]: protocol[key] for key in axes}
        if protocol["ema_width"]:
            row["checkpoint"] += f", EMA width {protocol['ema_width']:g}"
        row |= {title: figures.get(key) for key, title in titles.items()}
        if any(map(is_copying, result["sweep"])):
            row["copies"] = ("yes" if is_copying(point) else "no") if "memorisation" in point else "unknown"
        rows.append(row)
    return Table(rows)


def yardstick_table(result: Result) -> Table | None:
    """Each metric for equally many samples, real pictures and pictures of noise, where the reference has images."""
    rows, notes = [], []
    for key, found in result.get("yardsticks", {}).items():
        title = metric_title(key, result["protocol"] | {"num_samples": found["count"]})
        figures = {name: None if found[name] is None else Figure(found[name]) for name in ("samples", "real", "noise")}
        rows.append({"at equal counts": title} | figures)
        real = (
            "The reference is too small to spare real pictures."
            if found["real"] is None
            else f"The real ones are {found['real_pictures']}."
        )
        notes.append(f"Each column is of {found['count']:,} pictures. {real} The noise has their spectrum.")
    return Table(rows, list(dict.fromkeys(notes))) if rows else None


def _lines_on_sampling(result: Result) -> Iterator[str]:
    def line(protocol: Result) -> str:
        text = "{model} at step {step}, {weights} weights, {way}, {labels} labels, seed {seed}, {precision}"
        return text.format(**protocol, way=describe_sampling(protocol))

    best, sweep = result["protocol"], result.get("sweep", [])
    if varies(sweep, "sampler") or varies(sweep, "num_sampling_steps"):
        yield from (f"{point['protocol']['checkpoint']}: {line(point['protocol'])}" for point in sweep)
    elif "sampler" in best:
        yield line(best)
    if width := best.get("ema_width"):
        yield f"The EMA has width {width:g}."
    if guide := best.get("guide"):
        yield "Guided by {model} at step {step}.".format(**guide)


def _lines_on_references(protocol: Result) -> Iterator[str]:
    for each in protocol.get("feature_sets", {"": protocol}).values():
        reference = each["reference"]
        facts = f"{reference['count']} images" if reference["count"] else "stored statistics"
        if reference["sha256"]:
            facts += f", SHA-256 {reference['sha256'][:12]}"
        yield f"Reference: {reference['name']} ({facts})"
        if held_out := each.get("ref_val"):
            yield "Held-out images: {name}, at a distance of {distance:.5g}".format(**held_out)
        if each["extractor"].get("standard_weights") is False:
            yield "These are not the standard Inception weights: do not compare with published figures."


def describe(result: Result) -> str:
    """The result for a terminal."""
    lines = [_table(result).as_text()]
    if yardsticks := yardstick_table(result):
        lines += ["", yardsticks.as_text(), ""]
    if classes := result.get("by_class"):
        lines += ["", Table(classes[:_CLASSES_SHOWN]).as_text()]
        if len(classes) > _CLASSES_SHOWN:
            lines.append(f"The result's file has all {len(classes):,} classes.")
    lines += [*_lines_on_sampling(result), *dict.fromkeys(_lines_on_references(result["protocol"]))]
    lines += result.get("findings", [])
    if is_copying(result):
        lines.append("These samples copy the training images, so their distance flatters the model.")
    skipped = result["skipped"]
    for reason in dict.fromkeys(skipped.values()):
        lines.append(f"Skipped {', '.join(key for key in skipped if skipped[key] == reason)}: {reason}.")
    return "\n".join(lines)


def model_of(point: Result) -> str:
    """What tells a result's model from another: its run's folder, or else its file."""
    path = Path(point["protocol"]["checkpoint"])
    if path.name == BEST_FILE:
        return str(path.parent)
    return str(path.parents[1] if path.parent.name == "checkpoints" else path)


def _axis_of_sweep(points: list[Result], names: list[str]) -> str:
    """The key of the first setting that varies for some one model, of network calls, guidance, EMA width and step."""
    by_model = [[point for point, own in zip(points, names, strict=True) if own == name] for name in set(names)]
    if any(varies(each, key) for each in by_model for key in ("num_sampling_steps", "sampler")):
        return "network_calls" if varies(points, "network_calls") else "sampler"
    for key in ("cfg_scale", "internal_guidance", "guidance_interval", "ema_width", "step"):
        if any(varies(each, key) for each in by_model):
            return key
    return "checkpoint"


def sweep_panel(points: list[Result], names: list[str]) -> Panel:
    """Each point's distance. `names` gives each one's model, whose points share a line if no other setting differs."""
    key, along = distance_key(points[0]["metrics"]), _axis_of_sweep(points, names)
    titles = {"ema_width": "EMA width", **SWEEP_AXES, "sampler": "", "step": "step"}
    others = [name for name in titles if name not in (along, "num_sampling_steps") and varies(points, name)]
    lines = defaultdict(list)
    for point, name in zip(points, names, strict=True):
        protocol, distance = point["protocol"], figures_of(point)[key]
        words = [f"{titles[each]} {protocol[each]}".strip() for each in others]
        if len(set(names)) > 1:
            words.insert(0, name)
        place = protocol[along] if isinstance(protocol[along], int | float) else str(protocol[along])
        lines[", ".join(words)].append((place, distance.value, distance.spread or 0))
    curves = [Curve(label, sorted(rows)) for label, rows in lines.items()]
    x_title = titles.get(along) or along.replace("_", " ")
    return Panel(x_title, metric_title(key, points[0]["protocol"]), curves, log_x=along == "network_calls")
