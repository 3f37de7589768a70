"""The scores that an export's README shows: only those of these very weights, drawn as the export draws them."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vca_gen.runtime.storage.files import read_json_object
from vca_gen.runtime.storage.fingerprints import sha256_of
from vca_gen.runtime.storage.outputs import is_own, run_of
from vca_gen.runtime.tables import markdown_table
from vca_gen.weights.card import LoadedWeights

log = logging.getLogger(__name__)
_AT_EQUAL_COUNTS = (
    " On {count:,} pictures each it is {samples:.4g}, for real ones {real:.4g}, and for noise {noise:.4g}."
)


def _results(weights: LoadedWeights) -> list[dict[str, Any]]:
    """The results in the run's folder that are of these very weights, with each point of a sweep."""
    run = run_of(weights.path)
    if run is None:
        return []
    files = [read_json_object(path) for path in sorted(run.glob("*.json")) if is_own(path, "result")]
    results = [point for each in files for point in each.get("sweep", [each])]
    digest = sha256_of(weights.path) if results else None
    wanted = {"weights_sha256": digest, "weights": weights.kind, "ema_width": weights.card.ema_width}
    return [each for each in results if wanted.items() <= each["protocol"].items()]


def may_copy(weights: LoadedWeights) -> bool:
    """Whether these weights were found to copy training pictures, or, if they were not tested, others of their run."""
    if weights.card.scores.get("is_copying"):
        return True
    run = run_of(weights.path)
    if run is None:
        return False
    records = list(run.glob("*.json"))
    if "is_copying" not in weights.card.scores:
        records += run.glob("metrics.jsonl")
    return any(re.search(rb'"(is_copying|copies_training_images)": (true|1)', each.read_bytes()) for each in records)


def _is_drawn_so(protocol: dict[str, Any], defaults: Mapping[str, Any], vae: str) -> bool:
    return defaults.items() <= protocol.items() and protocol["decoder"]["source"] == vae


class ShippedScores:
    """What is known of an export's samples under its own defaults.

    Args:
        weights: As they are exported. Their card has a verdict's scores only if those hold.
        defaults: The export's way of drawing, as an evaluation's protocol records it.
    """

    def __init__(self, weights: LoadedWeights, defaults: Mapping[str, Any]) -> None:
        self._card, found = weights.card, _results(weights)
        self._is_copying = weights.card.scores.get("is_copying") or any(
            each.get("memorisation", {}).get("copies_training_images") for each in found
        )
        self._verdict = weights.card.scores if "drawing" in weights.card.scoring else {}
        self._results = [each for each in found if _is_drawn_so(each["protocol"], defaults, weights.card.vae)]
        if len(self._results) < len(found):
            log.info("The README leaves out results that were drawn under other settings than the export's defaults.")

    @property
    def show_no_copy(self) -> bool:
        """Whether such samples have been searched for copies, and none was found."""
        shares = [self._verdict.get("copies"), *(each.get("memorisation", {}).get("share") for each in self._results)]
        return {share for share in shares if share is not None} == {0}

    def _of_the_verdict(self) -> Iterator[str]:
        own = self._verdict

        def cells(form: str, *keys: str) -> list[str]:
            return [format(own[key], form) if key in own else "" for key in keys]

        features = self._card.scoring["features"].replace("`", "'")
        distances = [
            f"{own[key]:.3g} ± {own[f'{key}_error']:.2g}" if key in own else ""
            for key in ("distance", "distance_held_out", "distance_noise")
        ]
        rows = [[f"Kernel distance to the training pictures, on `{features}`", *distances]]
        if "recognised" in own:
            shares = cells(".0%", "recognised", "recognised_held_out", "recognised_noise")
            rows.append(["Recognised as their class, as a mean over the classes", *shares])
        rows.append(
            ["Match a training picture, or for real ones another", *cells(".1%", "copies", "copies_of_real"), ""]
        )
        yield markdown_table(["Score", f"{own['samples']:,.0f} samples", "Real pictures", "Noise"], rows)

    def _of_a_result(self, result: dict[str, Any]) -> str:
        name = re.sub(r"(?<=[(:]).*[/\\]", "", result["protocol"]["name"])  # An extractor may be named by its folder.
        key, distance = next(iter(result["metrics"].items()))
        text = f"{name} is {distance:.4g}."
        if (beside := result.get("yardsticks", {}).get(key)) and beside["real"] is not None:
            text += _AT_EQUAL_COUNTS.format(**beside)
        return text

    def paragraphs(self) -> list[str]:
        """Each is of one count of samples, since a Fréchet distance changes with that."""
        found = [
            *(self._of_the_verdict() if self._verdict else ()),
            *dict.fromkeys(map(self._of_a_result, self._results)),
        ]
        if found:
            found.insert(0, "These scores are of samples that were drawn with this model's default settings.")
        if self._is_copying:
            found.append("**This model was found to copy its training pictures.**")
        return found
