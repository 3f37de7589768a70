"""The rows of a report, and the notes that say where they do not compare."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vca_gen.diffusion.samplers import SolverConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.report import Result, metric_title
from vca_gen.metrics.features import is_distance
from vca_gen.models.config import SIZES
from vca_gen.reporting.inputs import Source
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings import flag


class Figure(NamedTuple):
    """A measured value, with its standard deviation over seeds where there were several."""

    value: float
    spread: float | None = None

    def parts(self) -> list[str]:
        """The value to four digits, and the deviation to the same decimal place."""
        places = max(0, 3 - math.floor(math.log10(abs(self.value)))) if 0 < abs(self.value) < math.inf else 0
        return [f"{each:.{min(places, 6)}f}" for each in self if each is not None]


class Table(NamedTuple):
    """A report's table. A cell is text, a number, a `Figure`, or None."""

    header: list[str]
    rows: list[list[Any]]
    notes: list[str]


class _Row(NamedTuple):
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
        facts[f"the weights of {extractor['name'] if extractor['name'] != 'timm' else name}"] = str(
            extractor["weights"]
        )[:12]
        if held_out := each.get("ref_val"):
            facts[f"the held-out images for {name}"] = str(held_out.get("content") or held_out["sha256"])[:12]
    if "sampler" in protocol:
        decoder = protocol["decoder"]
        facts |= {"the labels": protocol["labels"], "the precision": protocol["precision"]}
        facts["the decoder"] = str(decoder.get("weights") or decoder["source"])[:12]
        facts |= {f"the sampler's {flag(name)}": protocol[name] for name in _SOLVER_OPTIONS}
        facts |= {} if protocol.get("flow") else {"the sampler's --clip-denoised": protocol["clip_denoised"]}
        facts["the conditions"] = protocol.get("conditions", "none")
    if protocol.get("cfg_scale", 1) != 1:
        facts |= {
            "the guided channels": protocol["cfg_channels"],
            "the rule of guidance": protocol.get("guidance", "cfg"),
        }
        facts["the guide"] = (protocol.get("guide") or {}).get("model", "none")
    return facts


def _row_of_result(name: str, point: Result) -> _Row:
    protocol, spread = point["protocol"], point.get("spread", {})
    if "sampler" in protocol:  # A result of an earlier release had the default of each setting that it lacks.
        protocol = SamplerConfig.parse({}).model_dump(mode="json") | protocol | (protocol.get("flow") or {})
    settings = {"name": name} | {title: protocol.get(key) for key, title in (_SETTINGS | _SHOWN_IF_THEY_DIFFER).items()}
    if interval := settings["guidance interval"]:
        settings["guidance interval"] = "{:g} to {:g}".format(*interval)
    figures = {key: Figure(value, spread.get(key)) for key, value in point["metrics"].items()}
    facts = _protocol_of(protocol)
    if training_set := point.get("memorisation", {}).get("training_set"):
        facts["the training set searched"] = str(training_set.get("content") or training_set["name"])[:12]
    settings["checkpoint"] = protocol.get("checkpoint")
    return _Row(settings, figures, {key: metric_title(key, protocol) for key in figures}, facts)


def is_periodic_score(key: str) -> bool:
    """Whether a key of a run's log is a distance, which ends in its number of samples."""
    return is_distance(key.rpartition("_")[0]) and key.rpartition("_")[2].isdecimal()


def _row_of_run(source: Source) -> _Row:
    """The last figures that a run logged."""
    model, figures = source.card.get("model", {}), dict[str, Figure]()
    for line in source.log:
        keys = [key for key in line if key in ("loss", "val_loss") or is_periodic_score(key)]
        figures |= {key: Figure(line[key]) for key in keys if line[key] is not None}
    settings = {
        "name": source.name,
        "attention": model.get("attention"),
        "step": source.log[-1]["step"] if source.log else None,
    }
    if model:
        shape = model["depth"], model["width"], model["num_heads"]
        size = next((name for name, each in SIZES.items() if each == shape), "{}x{}".format(*shape))
        settings["model"] = f"{model['family']}-{size}/{model['patch_size']}"
    titles = {
        key: {"loss": "training loss", "val_loss": "held-out loss"}.get(key, f"{key} in training") for key in figures
    }
    return _Row(
        settings,
        figures,
        titles,
        {f"the {flag} of training": str(each[0])[:12] for flag, each in source.monitors.items()},
    )


def _rows(sources: Sequence[Source], metrics: Sequence[str]) -> list[_Row]:
    """A row for each result, and one for each run that none of the results came from, or whose log has `metrics`."""
    checkpoints = [point["protocol"].get("checkpoint") for source in sources for point in source.points]
    scored = {folder for path in checkpoints if path for folder in Path(path).resolve().parents}
    rows = []
    for source in sources:
        rows += [_row_of_result(source.name, point) for point in source.points]
        own = _row_of_run(source)
        rows += [own] if own.figures.keys() & set(metrics) or not (source.points or source.path in scored) else []
    return rows


def _differences(rows: Sequence[_Row]) -> list[str]:
    """For each row, its part in each way in which the rows' protocols differ."""
    facts = dict.fromkeys(fact for row in rows for fact in row.protocol)
    differing = [fact for fact in facts if len({str(row.protocol[fact]) for row in rows if fact in row.protocol}) > 1]
    return ["; ".join(f"{fact}: {row.protocol[fact]}" for fact in differing if fact in row.protocol) for row in rows]


def _chosen_metrics(rows: Sequence[_Row], asked: Sequence[str]) -> list[str]:
    found = list(dict.fromkeys(key for row in rows for key in row.figures))
    for key in (key for key in asked if key not in found):
        raise UserError(f"No result has the metric '{key}'.{suggestion(key, found)} They have {', '.join(found)}.")
    return list(asked) or [key for key in found if not key.startswith("kid_std")]


def build_table(sources: Sequence[Source], metrics: Sequence[str]) -> Table:
    rows, notes = _rows(sources, metrics), []
    columns = []
    for title in ["name", *_SETTINGS.values(), *_SHOWN_IF_THEY_DIFFER.values()]:
        values = {
            row.settings.get(title)
            for row in rows
            if row.settings.get("sampler") or title not in _SHOWN_IF_THEY_DIFFER.values()
        }
        values -= {None} if title == "time shift" else set()  # A DiT has none.
        columns += (
            [title] if values - {None} and (title not in _SHOWN_IF_THEY_DIFFER.values() or len(values) > 1) else []
        )
    if len({tuple(map(row.settings.get, columns)) for row in rows}) < len(
        {tuple(map(row.settings.get, [*columns, "checkpoint"])) for row in rows}
    ):
        columns.append("checkpoint")  # Nothing else tells some rows apart.
    header, keys = list(columns), _chosen_metrics(rows, metrics)
    for key in keys:
        titles = {row.titles[key] for row in rows if key in row.titles}
        header.append(titles.pop() if len(titles) == 1 else key)  # A title holds the number of samples.
    cells = [[*map(row.settings.get, columns), *map(row.figures.get, keys)] for row in rows]
    if any(differences := _differences(rows)):
        numbers = {text: number + 1 for number, text in enumerate(dict.fromkeys(filter(None, differences)))}
        header.append("protocol")
        cells = [[*row, numbers.get(text)] for row, text in zip(cells, differences, strict=True)]
        notes.append("These results come from different protocols, and do not compare across them.")
        notes += [f"Protocol {number} has {text}." for text, number in numbers.items()]
    ways: dict[str, set[tuple[Any, ...]]] = {}
    for row in (row for row in rows if row.settings.get("sampler")):
        ways.setdefault(row.settings["name"], set()).add(tuple(row.settings[title] or 1 for title in _SAMPLING))
    if len(set(map(frozenset, ways.values()))) > 1:
        notes.append(
            "The models were sampled under different protocols, as the columns of sampler, calls and guidance show."
        )
    return Table(header, cells, notes)
