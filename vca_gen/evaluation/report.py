"""Results as JSON, as a table and as a plot."""

import statistics
from pathlib import Path
from typing import Any

from vca_gen.metrics.features import is_distance
from vca_gen.runtime.plots import figure, log_scale_if_wide
from vca_gen.runtime.tables import markdown_table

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
        if key == start or key.startswith(f"{start}_"):
            return title + (f" ({key[len(start) + 1 :]})" if key != start else "")
    return {
        "fid": f"FID-{size}",
        "sfid": f"sFID-{size}",
        "fd_dinov2": f"FD-DINOv2-{size} ({extractor.get('model')})",
        "inception_score": "Inception Score",
    }.get(key, f"FD-{key[3:]}-{size}" if is_distance(key) else key)


def mean_and_spread(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.5g}{spread}"


def over_seeds(runs: list[Result]) -> Result:
    """Merges several seeds' results into their mean, with the sample standard deviation as `spread`."""
    if len(runs) == 1:
        return runs[0]
    values = {key: [run["metrics"][key] for run in runs] for key in runs[0]["metrics"]}
    return runs[0] | {
        "metrics": {key: statistics.fmean(each) for key, each in values.items()},
        "spread": {key: statistics.stdev(each) for key, each in values.items()},
        "protocol": runs[0]["protocol"] | {"seed": [run["protocol"]["seed"] for run in runs]},
        "runs": runs,
    }


def over_sweep(points: list[Result]) -> Result:
    """The sweep's result with the lowest distance, with all of the results as `sweep`."""
    best = min(points, key=lambda point: point["metrics"][distance_key(point["metrics"])])
    return best | {"sweep": points} if len(points) > 1 else best


def varies(points: list[Result], key: str) -> bool:
    """Whether the results' protocols differ in that key."""
    return len({str(point["protocol"].get(key)) for point in points}) > 1


def _cells(point: Result) -> list[str]:
    return [mean_and_spread([run["metrics"][key] for run in point.get("runs", [point])]) for key in point["metrics"]]


def _weights_name(point: Result) -> str:
    width = point["protocol"].get("ema_width")
    return point["protocol"]["checkpoint"] + (f", EMA width {width:g}" if width else "")


def describe_sampling(protocol: Result) -> str:
    """How the samples were drawn, such as `heun with 500 network calls, guidance 1.5`."""
    way = "{sampler} with {network_calls:g} network calls, guidance {cfg_scale:g}".format(**protocol)
    way += f" by the rule {protocol['guidance']}" if protocol.get("guidance", "cfg") != "cfg" else ""
    factor = protocol.get("internal_guidance", 1)
    return way + (f", internal guidance {factor:g}" if factor != 1 else "")


def describe(result: Result) -> str:
    protocol = result["protocol"]
    titles = [metric_title(key, protocol) for key in result["metrics"]]
    if "sweep" in result:
        axes = [key for key in SWEEP_AXES if key == "cfg_scale" or varies(result["sweep"], key)]
        rows = [[_weights_name(p), *(p["protocol"][key] for key in axes), *_cells(p)] for p in result["sweep"]]
        lines = [markdown_table(["checkpoint", *map(SWEEP_AXES.__getitem__, axes), *titles], rows)]
    else:
        lines = [markdown_table(["metric", "value"], list(zip(titles, _cells(result), strict=True)))]
    if classes := result.get("by_class"):
        cells = [
            [f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else cell for cell in row.values()]
            for row in classes
        ]
        lines += ["", markdown_table(list(classes[0]), cells[:_CLASSES_SHOWN])]
        lines += [f"The result's file has all {len(classes):,} classes."] * (len(classes) > _CLASSES_SHOWN)
    protocols = [point["protocol"] for point in result.get("sweep", [])]
    differ = len({(each["sampler"], each["num_sampling_steps"]) for each in protocols}) > 1
    for each in protocols if differ else [protocol] * ("sampler" in protocol):
        line = "{model} at step {step}, {weights} weights, {way}, {labels} labels, seed {seed}, {precision}"
        lines.append(f"{each['checkpoint']}: " * differ + line.format(**each, way=describe_sampling(each)))
    if width := protocol.get("ema_width"):
        lines.append(f"The EMA has width {width:g}.")
    if guide := protocol.get("guide"):
        lines.append("Guided by {model} at step {step}.".format(**guide))
    for each in protocol.get("feature_sets", {"": protocol}).values():
        reference = each["reference"]
        facts = [f"{reference['count']} images" if reference["count"] else "stored statistics"]
        facts += [f"SHA-256 {reference['sha256'][:12]}"] if reference["sha256"] else []
        if (line := f"Reference: {reference['name']} ({', '.join(facts)})") not in lines:
            lines.append(line)
        if held_out := each.get("ref_val"):
            lines.append("Held-out images: {name}, at a distance of {distance:.5g}".format(**held_out))
        if each["extractor"].get("standard_weights") is False:
            lines.append("These are not the standard Inception weights: do not compare with published figures.")
    if any(run.get("memorisation", {}).get("copies_training_images") for run in result.get("runs", [result])):
        lines.append("These samples copy the training images, so their distance flatters the model.")
    skipped = result["skipped"]
    for reason in dict.fromkeys(skipped.values()):
        lines.append(f"Skipped {', '.join(key for key in skipped if skipped[key] == reason)}: {reason}.")
    return "\n".join(lines)


def draw_sweep(axes: Any, points: list[Result], names: list[str]) -> None:
    """Draws each point's distance against the first that varies of: network calls, guidance, EMA width and step.

    Points share a line where they have the same name and agree in every other setting.
    """
    key, steps = distance_key(points[0]["metrics"]), [point["protocol"]["step"] for point in points]
    titles = {"network_calls": "network calls"} | {name: SWEEP_AXES[name] for name in list(SWEEP_AXES)[2:]}
    titles |= {"ema_width": "EMA width", "step": "step", "sampler": "sampler", "checkpoint": "checkpoint"}
    unusable = set() if None not in steps and len(set(steps)) == len(steps) else {"step"}
    unusable |= set() if varies(points, "num_sampling_steps") or varies(points, "sampler") else {"network_calls"}
    along = next((name for name in titles if varies(points, name) and name not in unusable), "checkpoint")
    others = [name for name in SWEEP_AXES if name not in (along, "num_sampling_steps") and varies(points, name)]
    lines: dict[str, list[tuple[Any, ...]]] = {}
    for point, name in zip(points, names, strict=True):
        protocol = point["protocol"]
        words = [name] * (len(set(names)) > 1 and along not in ("step", "checkpoint"))
        words += [f"EMA width {protocol['ema_width']}"] * (along != "ema_width" and varies(points, "ema_width"))
        words += [f"{SWEEP_AXES[each]} {protocol[each]}".removeprefix("sampler ") for each in others]
        place = protocol[along] if isinstance(protocol[along], int | float) else str(protocol[along])
        spread = point.get("spread", {}).get(key, 0)
        lines.setdefault(", ".join(words), []).append((place, point["metrics"][key], spread))
    drawn = [axes.errorbar(*zip(*sorted(rows), strict=True), marker="o", capsize=3) for rows in lines.values()]
    axes.set(xlabel=titles[along], ylabel=metric_title(key, points[0]["protocol"]))
    if along == "network_calls":
        log_scale_if_wide(axes, "x", axes.dataLim.intervalx)
        log_scale_if_wide(axes, "y", axes.dataLim.intervaly)
    if len(lines) > 1:
        axes.legend(drawn, list(lines), fontsize="small")


def plot_sweep(points: list[Result], path: Path) -> None:
    with figure(path) as (axes,):
        draw_sweep(axes, points, [point["protocol"]["checkpoint"] for point in points])
