"""Results as JSON, as a table and as a plot."""

import statistics
from pathlib import Path
from typing import Any

from vca_gen.runtime.plots import figure
from vca_gen.runtime.tables import markdown_table

Result = dict[str, Any]
_DISTANCES = ("fid", "fd_dinov2", "fd_pixels")


def distance_key(metrics: dict[str, float]) -> str:
    return next(key for key in metrics if key in _DISTANCES)


def metric_title(key: str, protocol: dict[str, Any]) -> str:
    """With the sample count, so that nothing reads FID-50K unless it is."""
    count = protocol["num_samples"]
    extractor = protocol.get("feature_sets", {}).get(key, protocol)["extractor"]
    size = f"{count // 1000}K" if count % 1000 == 0 else str(count)
    return {
        "fid": f"FID-{size}",
        "sfid": f"sFID-{size}",
        "fd_dinov2": f"FD-DINOv2-{size} ({extractor.get('model')})",
        "fd_pixels": f"FD-pixels-{size}",
        "inception_score": "Inception Score",
    }.get(key, key)


def mean_and_spread(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.5g}{spread}"


def over_seeds(runs: list[Result]) -> Result:
    """The mean, with the sample standard deviation as `spread`."""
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
    """The point of least distance, with all of them as `sweep`."""
    best = min(points, key=lambda point: point["metrics"][distance_key(point["metrics"])])
    return best | {"sweep": points} if len(points) > 1 else best


def _cells(point: Result) -> list[str]:
    return [mean_and_spread([run["metrics"][key] for run in point.get("runs", [point])]) for key in point["metrics"]]


def describe(result: Result) -> str:
    protocol = result["protocol"]
    titles = [metric_title(key, protocol) for key in result["metrics"]]
    if "sweep" in result:
        rows = [[p["protocol"]["checkpoint"], p["protocol"]["cfg_scale"], *_cells(p)] for p in result["sweep"]]
        lines = [markdown_table(["checkpoint", "guidance", *titles], rows)]
    else:
        lines = [markdown_table(["metric", "value"], list(zip(titles, _cells(result), strict=True)))]
    if "sampler" in protocol:
        lines.append(
            "{model} at step {step}, {weights} weights, {sampler} with {network_calls:g} network calls, guidance "
            "{cfg_scale:g}, {labels} labels, seed {seed}, {precision}".format(**protocol)
        )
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
    key = distance_key(points[0]["metrics"])
    by_guidance = len({point["protocol"]["cfg_scale"] for point in points}) > 1
    checkpoints = list(dict.fromkeys(point["protocol"]["checkpoint"] for point in points))
    steps = [point["protocol"]["step"] for point in points]
    by_step = not by_guidance and None not in steps and len(set(steps)) == len(steps)
    with figure(path) as (axes,):
        for line in checkpoints if by_guidance else [None]:
            chosen = [point for point in points if line in (None, point["protocol"]["checkpoint"])]
            along = "cfg_scale" if by_guidance else "step" if by_step else "checkpoint"
            rows = sorted((p["protocol"][along], p["metrics"][key], p.get("spread", {}).get(key, 0)) for p in chosen)
            axes.errorbar(*zip(*rows, strict=True), marker="o", capsize=3, label=line)
        axes.set(xlabel="guidance scale" if by_guidance else along, ylabel=metric_title(key, points[0]["protocol"]))
        if by_guidance and len(checkpoints) > 1:
            axes.legend(fontsize="small")
