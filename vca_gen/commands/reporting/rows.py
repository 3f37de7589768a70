"""The rows of a report, and the notes that say where they do not compare."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.samplers import SolverConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.results import Result, figures_of, metric_title
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings.base import flag
from vca_gen.runtime.tables import Figure, Table
from vca_gen.training.loss import RecipeConfig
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

    def last_logged(self) -> dict[str, tuple[int, float]]:
        """The last step and value of each loss and periodic score in a run's log."""
        keys = dict.fromkeys(key for line in self.log for key in line if key in LOG_TITLES or is_periodic_score(key))
        return {key: curve[-1] for key in keys if (curve := logged_curve(self.log, key))}


class _Row(NamedTuple):
    """One result, or one run's last figures."""

    settings: dict[str, Any]
    figures: dict[str, Figure]
    titles: dict[str, str]
    protocol: dict[str, Any]
    """What must be the same for two rows' figures to compare, by its description."""
    model: dict[str, Any]
    """All else that is known of its model and its training."""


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
# A key of a protocol that is in none of these sets, or in no column, counts as a difference between protocols.
_DESCRIBED_APART = {
    "name", "num_samples", "image_size", "feature_sets", "extractor", "reference", "ref_val", "decoder", "labels",
    "precision", "clip_denoised", "conditions", "cfg_channels", "guidance", "guide", "flow", "card", *_SOLVER_OPTIONS,
}  # fmt: skip
_OF_THE_MODEL = {
    "checkpoint", "samples", "weights_sha256", "num_heads", "objective", "recipe", "backbone", "backbone_options",
    "model_options", "plugins", "num_sampling_steps", *FlowConfig.model_fields.keys() - {"sample_eps"},
}  # fmt: skip
_OF_NO_BEARING = {"seed", "backend", "compiled", "graphed", "device", "batch_size"}
# The same for a card: any field but these changes what a run's losses mean.
_OF_THE_NETWORK = ("model.", "base_model", "hyperparameters.", "recipe.optimizer", "plugins.", "sampling.")
_OF_THE_TASK = ("model.family", "model.input_size", "model.in_channels", "model.buckets", "model.conditions")
_LEFT_OUT = (
    "step",
    "license",
    "base_license",
    "scores.",
    "scoring.",
    "ema_",
    "model.attention",
    "objective_has_parameters",
)


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _card_facts(card: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that a card says beyond the table's columns: of the task that the model was set, and of its network."""
    task, network = {}, {}
    for key, value in _flattened(card).items():
        if key.startswith(_OF_THE_NETWORK) and not key.startswith(_OF_THE_TASK + _LEFT_OUT):
            network[key] = value
        elif not key.startswith(_LEFT_OUT):
            task[key] = value
    if card:  # A recipe holds only what is not the default, and two runs must compare by all of it.
        task = _flattened(RecipeConfig().model_dump(mode="json"), "recipe.") | task
    return task, network


def _protocol_of(protocol: dict[str, Any]) -> dict[str, Any]:
    """What must be the same for two results to compare, by its description."""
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
        facts["the labels"] = protocol["labels"]
        facts["the precision"] = protocol["precision"]
        facts["the decoder"] = str(decoder.get("weights") or decoder["source"])[:12]
        facts |= {f"the sampler's {flag(name)}": protocol[name] for name in _SOLVER_OPTIONS}
        if not protocol.get("flow"):
            facts["the sampler's --clip-denoised"] = protocol["clip_denoised"]
        facts["the conditions"] = protocol.get("conditions", "none")
    if protocol.get("cfg_scale", 1) != 1:
        facts["the guided channels"] = protocol["cfg_channels"]
        facts["the rule of guidance"] = protocol["guidance"]
        facts["the guide"] = (protocol.get("guide") or {}).get("model", "none")
    known = {*_DESCRIBED_APART, *_OF_THE_MODEL, *_OF_NO_BEARING, *_SETTINGS, *_SHOWN_IF_THEY_DIFFER}
    return facts | {key: value for key, value in protocol.items() if key not in known}


def _names_of(shape: dict[str, Any]) -> dict[str, Any]:
    """The columns that say what a model is. A plugin's backbone need not use the named attention."""
    model = ModelConfig.model_construct(**shape)
    return {"model": model.title, "attention": model.attention if model.backbone == TRANSFORMER else None}


def row_of_result(name: str, point: Result) -> _Row:
    protocol, figures = point["protocol"], figures_of(point)
    if "sampler" in protocol:  # A setting that the result lacks had its default.
        protocol = SamplerConfig.parse({}).model_dump(mode="json") | protocol | (protocol.get("flow") or {})
    settings = {"name": name} | {title: protocol.get(key) for key, title in (_SETTINGS | _SHOWN_IF_THEY_DIFFER).items()}
    if protocol.get("backbone", TRANSFORMER) != TRANSFORMER and "card" in protocol:
        settings |= _names_of(protocol["card"]["model"])
    if interval := settings["guidance interval"]:
        settings["guidance interval"] = "{:g} to {:g}".format(*interval)
    facts = _protocol_of(protocol)
    if training_set := point.get("memorisation", {}).get("training_set"):
        facts["the training set searched"] = str(training_set.get("content") or training_set["name"])[:12]
    settings["checkpoint"] = protocol.get("checkpoint")
    task, network = _card_facts(protocol.get("card", {}))
    return _Row(settings, figures, {key: metric_title(key, protocol) for key in figures}, facts, task | network)


def _rows_of_run(source: Source) -> list[_Row]:
    """The last figures that a run logged, in a row for each step at which one was."""
    settings: dict[str, Any] = {"name": source.name}
    if shape := source.card.get("model"):
        settings |= _names_of(shape)
    task, network = _card_facts(source.card)
    model = task | network
    task |= {f"the {flag} of training": str(each[0])[:12] for flag, each in source.monitors.items()}
    last, rows = source.last_logged(), []
    for step in sorted({step for step, _ in last.values()}) or [source.card.get("step", 0)]:
        figures = {key: Figure(value) for key, (at, value) in last.items() if at == step}
        titles = {key: LOG_TITLES.get(key, f"{key} in training") for key in figures}
        rows.append(_Row(settings | {"step": step}, figures, titles, task, model))
    return rows


def _rows(sources: Sequence[Source], metrics: Sequence[str]) -> list[_Row]:
    """A row for each result, and one for each run that none of the results came from, or whose log has `metrics`."""
    checkpoints = [point["protocol"].get("checkpoint") for source in sources for point in source.points]
    scored = {folder for path in checkpoints if path for folder in Path(path).resolve().parents}
    rows = []
    for source in sources:
        rows += [row_of_result(source.name, point) for point in source.points]
        is_scored = source.points or source.path in scored
        rows += [row for row in _rows_of_run(source) if row.figures.keys() & set(metrics) or not is_scored]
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


def _differing_in_the_models(rows: Sequence[_Row]) -> list[str]:
    """The keys in which the rows' models differ, less those that the notes on protocols already cover."""
    models = [row.model for row in rows if row.model]
    keys = dict.fromkeys(key for model in models for key in model)
    noted = {fact for row in rows for fact in row.protocol}
    return [key for key in keys if key not in noted and len({str(model.get(key)) for model in models}) > 1]


def _are_sampled_unalike(rows: Sequence[_Row]) -> bool:
    """Whether one source was sampled in a way in which another was not."""
    ways = defaultdict(set)
    for row in rows:
        if row.settings.get("sampler"):
            ways[row.settings["name"]].add(tuple(row.settings[title] or 1 for title in _SAMPLING))
    return len(set(map(frozenset, ways.values()))) > 1


def build_table(sources: Sequence[Source], metrics: Sequence[str]) -> Table:
    rows = _rows(sources, metrics)
    columns = {title: [row.settings.get(title) for row in rows] for title in _shown_settings(rows)}
    for key in _chosen_metrics(rows, metrics):
        titles = {row.titles[key] for row in rows if key in row.titles}
        title = titles.pop() if len(titles) == 1 else key  # A title holds the number of samples.
        columns[title] = [row.figures.get(key) for row in rows]
    protocols, notes = _differences(rows), []
    if any(protocols):
        numbers = {text: number for number, text in enumerate(dict.fromkeys(filter(None, protocols)), 1)}
        columns["protocol"] = [numbers.get(text) for text in protocols]
        notes.append("These results come from different protocols, and do not compare across them.")
        notes += [f"Protocol {number} has {text}." for text, number in numbers.items()]
    if differing := _differing_in_the_models(rows):
        notes.append(f"The models also differ in {', '.join(differing)}.")
    if _are_sampled_unalike(rows):
        notes.append(
            "The models were sampled under different protocols, as the columns of sampler, calls and guidance show."
        )
    return Table([dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)], notes)
