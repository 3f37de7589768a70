"""Results as JSON, as a table and as a plot."""

import statistics
from pathlib import Path
from typing import Any

from vca_gen.metrics.features import is_distance
from vca_gen.runtime.plots import figure
from vca_gen.runtime.tables import markdown_table

Result = dict[str, Any]


def distance_key(metrics: dict[str, float]) -> str:
    return next(key for key in metrics if is_distance(key))


def metric_title(key: str, protocol: dict[str, Any]) -> str:
    """A metric's display name. Distances carry the sample count, so that only 50,000 samples read as FID-50K."""
    count = protocol["num_samples"]
    extractor = protocol.get("feature_sets", {}).get(key, protocol)["extractor"]
    size = f"{count // 1000}K" if count % 1000 == 0 else str(count)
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
        rows = [[_weights_name(p), p["protocol"]["cfg_scale"], *_cells(p)] for p in result["sweep"]]
        lines = [markdown_table(["checkpoint", "guidance", *titles], rows)]
    else:
        lines = [markdown_table(["metric", "value"], list(zip(titles, _cells(result), strict=True)))]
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
        if each["extractor"].get("standard_weights") is False:
            lines.append("These are not the standard Inception weights: do not compare with published figures.")
    return "\n".join(lines + [f"Skipped {key}: {reason}." for key, reason in result["skipped"].items()])


def plot_sweep(points: list[Result], path: Path) -> None:
    """Plots each point's distance against the first of guidance, EMA width and step that varies.

    Each combination of the rest gets a line.
    """
    key, protocols = distance_key(points[0]["metrics"]), [point["protocol"] for point in points]
    labels = {"cfg_scale": "guidance scale", "ema_width": "EMA width", "step": "step", "checkpoint": "checkpoint"}
    steps = [protocol["step"] for protocol in protocols]
    varies = [name for name in labels if len({protocol[name] for protocol in protocols}) > 1]
    by_step = None not in steps and len(set(steps)) == len(steps)
    along = next((name for name in varies if name != "step" or by_step), "checkpoint")
    lines: dict[str, list[tuple[Any, ...]]] = {}
    for point, protocol in zip(points, protocols, strict=True):
        name = {"cfg_scale": _weights_name(point), "ema_width": protocol["checkpoint"]}.get(along, "")
        lines.setdefault(name, []).append((protocol[along], point["metrics"][key], point.get("spread", {}).get(key, 0)))
    with figure(path) as (axes,):
        for name, rows in lines.items():
            axes.errorbar(*zip(*sorted(rows), strict=True), marker="o", capsize=3, label=name)
        axes.set(xlabel=labels[along], ylabel=metric_title(key, protocols[0]))
        if len(lines) > 1:
            axes.legend(fontsize="small")
