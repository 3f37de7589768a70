"""A report in words. Each claim is made only where it clears its standard error."""

import math
from collections.abc import Sequence

from vca_gen.data.labels.classes import caption
from vca_gen.evaluation.metrics.fidelity import Estimate
from vca_gen.evaluation.scorer.copies import CopyReport
from vca_gen.evaluation.scorer.recognition import failing_classes, mean_over_classes
from vca_gen.evaluation.scorer.scorer import Beside, Report
from vca_gen.runtime.errors import first_few

_ERRORS = 2
"""A claim must hold at this many standard errors."""
# Samples are near to real pictures within this share of the way to noise, and this factor of their fine detail.
_NEAR, _SIMILAR_DETAIL = 0.05, 1.2
# Above this share of matches it would be absurd to say that nothing was copied.
_MANY_MATCHES = 0.05
_CLASSES_NAMED = 8
# On fewer samples, a standard error is itself too uncertain.
_FEWEST_FOR_A_CLAIM = 64


def way_to_noise(distance: Beside) -> Estimate | None:
    """Where the samples lie, from 0 at real pictures to 1 at noise. None where the features cannot tell those apart.

    Real pictures have a distance of 0 but for chance, so their own figure, which may be of a few, does not enter.
    """
    samples, noise = distance.samples, distance.noise
    if noise.value <= _ERRORS * noise.error:
        return None
    share = samples.value / noise.value
    return Estimate(share, math.hypot(samples.error, share * noise.error) / noise.value)


def looks_real(report: Report) -> bool:
    """Whether the samples are shown to be near to real pictures. Copies are not, and nor are too few to tell."""
    way, detail = way_to_noise(report.distance), report.detail
    if way is None or report.distance.real is None or not report.sees_objects or report.copies.whole.is_copying:
        return False
    if report.copies.whole.total < _FEWEST_FOR_A_CLAIM:
        return False
    has_their_detail = abs(detail.value) + _ERRORS * detail.error < math.log(_SIMILAR_DETAIL)
    return has_their_detail and way.value + _ERRORS * way.error < _NEAR


def with_error(estimate: Estimate) -> str:
    """Such as `0.0123 ± 0.0011`, to the error's second digit."""
    places = max(0, min(8, 1 - math.floor(math.log10(estimate.error)))) if estimate.error > 0 else 3
    return f"{estimate.value:z.{places}f} ± {estimate.error:.{places}f}"


def real_pictures(report: Report) -> str:
    return "real held-out pictures" if report.is_held_out else "other real pictures"


def _where_they_lie(report: Report) -> str:
    way = way_to_noise(report.distance)
    if not report.sees_objects:
        return "These features are not known to see objects, so they cannot say whether the samples look real."
    if way is None:
        return "On so few pictures these features cannot tell real ones from noise, so that says nothing."
    if report.copies.whole.is_copying:
        return "Copies lower that distance."
    if looks_real(report):
        return "By this measure the samples are near to real ones."
    if way.value - _ERRORS * way.error > 1:
        return "The samples are further from real pictures than that noise is."
    if way.value > _ERRORS * way.error:
        share = f"{way.value:.0%} ± {max(0.01, way.error):.0%}"
        return f"The samples can be told from real pictures: they lie {share} of the way to noise."
    return "That does not show whether the samples look real."


def _on_distance(report: Report) -> str:
    samples, real, noise = report.distance
    beside = f"{real_pictures(report)} have {with_error(real)} and " if real else ""
    sentences = [
        f"The distance of {report.copies.whole.total:,} samples to the training pictures is {with_error(samples)}, "
        f"where {beside}noise with their spectrum has {with_error(noise)}.",
        _where_they_lie(report),
    ]
    detail = report.detail
    if abs(detail.value) - _ERRORS * detail.error > math.log(_SIMILAR_DETAIL):
        sentences.append(f"They are {'grainier' if detail.value > 0 else 'smoother'} than the training pictures.")
    return " ".join(sentences)


def _named(labels: Sequence[int], class_names: Sequence[str]) -> str:
    names = first_few([caption(class_names[label]) for label in labels], _CLASSES_NAMED)
    return f"{names} ({len(labels):,} in all)" if len(labels) > _CLASSES_NAMED else names


def unrecognised_classes(report: Report) -> list[int]:
    """Where there are no other real pictures, a class is held to the classifier's rate on the samples as a whole."""
    tallies = report.recognised
    return failing_classes(tallies["samples"], tallies.get("real", tallies["samples"])) if tallies else []


def _on_recognition(report: Report, class_names: Sequence[str]) -> str:
    shares = {name: mean_over_classes(each) for name, each in report.recognised.items()}
    real = f"{shares['real'].value:.0%} of {real_pictures(report)} and " if "real" in shares else ""
    sentence = (
        f"A classifier recognises {shares['samples'].value:.0%} ± {shares['samples'].error:.0%} of the samples as "
        f"their class, {real}{shares['noise'].value:.0%} of the noise, as means over the classes."
    )
    if failing := unrecognised_classes(report):
        sentence += f" It fails on the samples of: {_named(failing, class_names)}."
    return sentence


def on_copies(report: CopyReport, class_names: Sequence[str]) -> str:
    copies = report.whole
    share = f"{copies.share:.1%} of {copies.total:,} samples"
    classes = [label for label, each in report.by_class.items() if each.is_copying]
    sizes = [f"{size} px" for size, each in report.by_size.items() if each.is_copying]
    if copies.is_copying:
        return f"It copies: {share} are copies of training pictures."
    if classes or sizes:
        places = ", ".join(filter(None, [_named(classes, class_names), *sizes]))
        return f"It copies training pictures in: {places}. Over the whole set, {share} are copies."
    real = "real held-out pictures do" if copies.real_are_held_out else "the training pictures match another one"
    matches = f"{share} match a training picture, and {copies.real_share:.1%} of {real}"
    if copies.share > _MANY_MATCHES:
        return f"Whether it copies cannot be told from chance: {matches}."
    return f"No copying was found: {matches}."


def findings(report: Report, class_names: Sequence[str]) -> list[str]:
    """A line each on the distance, on recognition where there are several classes, and on copies."""
    recognition = [_on_recognition(report, class_names)] if report.recognised else []
    return [_on_distance(report), *recognition, on_copies(report.copies, class_names)]


def figures_of(report: Report) -> dict[str, float]:
    """The report's main figures, as a model's card keeps them."""
    figures: dict[str, float] = {"samples": report.copies.whole.total}
    for name, estimate in zip(("distance", "distance_held_out", "distance_noise"), report.distance, strict=True):
        if estimate:
            figures |= {name: estimate.value, f"{name}_error": estimate.error}
    keys = {"samples": "recognised", "real": "recognised_held_out", "noise": "recognised_noise"}
    figures |= {keys[name]: mean_over_classes(each).value for name, each in report.recognised.items()}
    copies = {"copies": report.copies.whole.share, "copies_of_real": report.copies.whole.real_share}
    return figures | copies | {"is_copying": report.copies.is_copying_anywhere}
