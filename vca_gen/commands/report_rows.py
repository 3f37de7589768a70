"""The rows of a report, and the notes that say where they do not compare."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vca_gen.diffusion.samplers import SolverConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.results import Result, figures_of, metric_title
from vca_gen.models.config import ModelConfig
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings import flag
from vca_gen.runtime.tables import Figure, Table
from vca_gen.training.tracking import is_periodic_score, logged_curve

LOG_TITLES = {"loss": "training loss", "val_loss": "held-out loss"}


@dataclass
class Source:
    """One argument of a report, under its name."""

    name: str
    path: Path
    points: list[Result] = field(default_factory=list)
    """Its results, with a sweep spread out."""
    log: list[dict[str, Any]] = field(default_factory=list)
    """A run's lines of metrics.jsonl."""
    card: dict[str, Any] = field(default_factory=dict)
    """The model card of a run's newest checkpoint."""
    monitors: dict[str, Any] = field(default_factory=dict)
    """What a run's held-out loss and periodic score were measured on."""

    def last_logged(self) -> dict[str, float]:
        """The last value of each loss and periodic score in a run's log."""
        keys = dict.fromkeys(key for line in self.log for key in line if key in LOG_TITLES or is_periodic_score(key))
        return {key: curve[-1][1] for key in keys if (curve := logged_curve(self.log, key))}


class _Row(NamedTuple):
    """One result, or one run's last figures."""

    settings: dict[str, Any]
    figures: dict[str, Figure]
    titles: dict[str, str]
    protocol: dict[str, Any]
    """What must be the same for two rows' figures to compare, by its description."""


_SETTINGS = {
    "model": "model", "attention": "attention", "step": "step", "sampler": "sampler", "network_calls": "calls",
    "cfg_scale": "guidance",
}  # fmt: skip
_SHOWN_IF_THEY_DIFFER = {
    "internal_guidance": "internal guidance", "guidance_interval": "guidance interval", "weights": "weights",
    "ema_width": "EMA width", "condition_scale": "condition scale", "time_shift": "time shift",
}  # fmt: skip
_SAMPLING = ("sampler", "calls", "guidance", "internal guidance", "guidance interval", "condition scale", "time shift")
_SOLVER_OPTIONS = (*SolverConfig.model_fields, "eta", "sampler_options")


def _protocol_of(protocol: dict[str, Any]) -> dict[str, Any]:
    facts = {"the number of samples": protocol["num_samples"], "the image size": protocol["image_size"]}
    for each in protocol.get("feature_sets", {"": protocol}).values():
        reference, extractor = each["reference"], each["extractor"]
        name, content = extractor.get("model", extractor["name"]), reference.get("content") or reference.get("sha256")
        facts[f"the reference for {name}"] = str(content or reference.get("listing") or reference["name"])[:12]
        network = name if extractor["name"] == "timm" else extractor["name"]
        facts[f"the weights of {network}"] = str(extractor["weights"])[:12]
        if held_out := each.get("ref_val"):
            facts[f"the held-out images for {name}"] = str(held_out.get("content") or held_out["sha256"])[:12]
    if "sampler" in protocol:
        decoder = protocol["decoder"]
        facts |= {"the labels": protocol["labels"], "the precision": protocol["precision"]}
        facts["the decoder"] = str(decoder.get("weights") or decoder["source"])[:12]
        facts |= {f"the sampler's {flag(name)}": protocol[name] for name in _SOLVER_OPTIONS}
        if not protocol.get("flow"):
            facts["the sampler's --clip-denoised"] = protocol["clip_denoised"]
        facts["the conditions"] = protocol.get("conditions", "none")
    if protocol.get("cfg_scale", 1) != 1:
        facts["the guided channels"] = protocol["cfg_channels"]
        facts["the rule of guidance"] = protocol["guidance"]
        facts["the guide"] = (protocol.get("guide") or {}).get("model", "none")
    return facts


def _row_of_result(name: str, point: Result) -> _Row:
    protocol, figures = point["protocol"], figures_of(point)
    if "sampler" in protocol:  # A setting that the result lacks had its default.
        protocol = SamplerConfig.parse({}).model_dump(mode="json") | protocol | (protocol.get("flow") or {})
    settings = {"name": name} | {title: protocol.get(key) for key, title in (_SETTINGS | _SHOWN_IF_THEY_DIFFER).items()}
    if interval := settings["guidance interval"]:
        settings["guidance interval"] = "{:g} to {:g}".format(*interval)
    facts = _protocol_of(protocol)
    if training_set := point.get("memorisation", {}).get("training_set"):
        facts["the training set searched"] = str(training_set.get("content") or training_set["name"])[:12]
    settings["checkpoint"] = protocol.get("checkpoint")
    return _Row(settings, figures, {key: metric_title(key, protocol) for key in figures}, facts)


def _row_of_run(source: Source) -> _Row:
    """The last figures that a run logged."""
    figures = {key: Figure(value) for key, value in source.last_logged().items()}
    settings = {"name": source.name, "step": source.log[-1]["step"] if source.log else None}
    if model := source.card.get("model"):
        settings |= {"model": ModelConfig.model_construct(**model).name, "attention": model["attention"]}
    titles = {key: LOG_TITLES.get(key, f"{key} in training") for key in figures}
    protocol = {f"the {flag} of training": str(each[0])[:12] for flag, each in source.monitors.items()}
    return _Row(settings, figures, titles, protocol)


def _rows(sources: Sequence[Source], metrics: Sequence[str]) -> list[_Row]:
    """A row for each result, and one for each run that none of the results came from, or whose log has `metrics`."""
    checkpoints = [point["protocol"].get("checkpoint") for source in sources for point in source.points]
    scored = {folder for path in checkpoints if path for folder in Path(path).resolve().parents}
    rows = []
    for source in sources:
        rows += [_row_of_result(source.name, point) for point in source.points]
        own = _row_of_run(source)
        is_scored = source.points or source.path in scored
        if own.figures.keys() & set(metrics) or not is_scored:
            rows.append(own)
    return rows


def _differences(rows: Sequence[_Row]) -> list[str]:
    """For each row, its part in each way in which the rows' protocols differ."""
    facts = dict.fromkeys(fact for row in rows for fact in row.protocol)
    differing = [fact for fact in facts if len({str(row.protocol[fact]) for row in rows if fact in row.protocol}) > 1]
    return ["; ".join(f"{fact}: {row.protocol[fact]}" for fact in differing if fact in row.protocol) for row in rows]


def _chosen_metrics(rows: Sequence[_Row], asked: Sequence[str]) -> list[str]:
    found = list(dict.fromkeys(key for row in rows for key in row.figures))
    if unknown := [key for key in asked if key not in found]:
        raise UserError(
            f"No result has the metric '{unknown[0]}'.{suggestion(unknown[0], found)} They have {', '.join(found)}."
        )
    return list(asked) or [key for key in found if not key.startswith("kid_std")]


def _shown_settings(rows: Sequence[_Row]) -> list[str]:
    """The titles of the columns of settings: the usual ones, and any others that tell the rows apart."""
    titles = [
        title for title in ("name", *_SETTINGS.values()) if any(row.settings.get(title) is not None for row in rows)
    ]
    for title in _SHOWN_IF_THEY_DIFFER.values():
        values = {row.settings[title] for row in rows if row.settings.get("sampler")}
        if title == "time shift":
            values.discard(None)  # A DiT has none.
        if len(values) > 1:
            titles.append(title)

    def distinct_rows(titles: list[str]) -> int:
        return len({tuple(map(row.settings.get, titles)) for row in rows})

    if distinct_rows(titles) < distinct_rows([*titles, "checkpoint"]):
        titles.append("checkpoint")
    return titles


def build_table(sources: Sequence[Source], metrics: Sequence[str]) -> Table:
    rows, notes = _rows(sources, metrics), []
    settings = _shown_settings(rows)
    cells = [{title: row.settings.get(title) for title in settings} for row in rows]
    for key in _chosen_metrics(rows, metrics):
        titles = {row.titles[key] for row in rows if key in row.titles}
        title = titles.pop() if len(titles) == 1 else key  # A title holds the number of samples.
        for own, row in zip(cells, rows, strict=True):
            own[title] = row.figures.get(key)
    protocols = _differences(rows)
    if any(protocols):
        numbers = {text: number + 1 for number, text in enumerate(dict.fromkeys(filter(None, protocols)))}
        cells = [own | {"protocol": numbers.get(text)} for own, text in zip(cells, protocols, strict=True)]
        notes.append("These results come from different protocols, and do not compare across them.")
        notes += [f"Protocol {number} has {text}." for text, number in numbers.items()]
    ways = defaultdict(set)
    for row in rows:
        if row.settings.get("sampler"):
            ways[row.settings["name"]].add(tuple(row.settings[title] or 1 for title in _SAMPLING))
    if len(set(map(frozenset, ways.values()))) > 1:
        notes.append(
            "The models were sampled under different protocols, as the columns of sampler, calls and guidance show."
        )
    return Table(cells, notes)
