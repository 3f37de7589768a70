"""The sections of a run's page that show a report: its figures, each class, and the samples nearest to the data."""

from collections.abc import Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption
from vca_gen.data.likeness.pictures import Pictures
from vca_gen.data.likeness.search import COPY_RATIO, thumbnails
from vca_gen.evaluation.scorer.copies import nearest_samples
from vca_gen.evaluation.scorer.findings import real_pictures, unrecognised_classes, with_error
from vca_gen.evaluation.scorer.recognition import Tally, mean_over_classes
from vca_gen.evaluation.scorer.scorer import Report
from vca_gen.training.page.markup import Markup, element, gallery, joined, picture, table

SIDE_SHOWN = 96
_PICTURES_OF_A_CLASS, _CLASSES_WITH_PICTURES, _MOST_CLASSES = 4, 40, 1000


class ShownPictures:
    """Small versions of the training pictures, each of which is read once."""

    def __init__(self, training: Pictures, square: int | None) -> None:
        self.training, self._square = training, square
        self._read: dict[int, Tensor] = {}

    def of(self, indices: Iterable[int]) -> list[Tensor]:
        """Each is uint8 (channels, height, width). A broken picture is left out."""
        indices = list(indices)
        for images, own in self.training.read(torch.tensor(sorted(set(indices) - self._read.keys()), dtype=torch.long)):
            self._read |= zip(own.tolist(), thumbnails(images, self._square, SIDE_SHOWN), strict=True)
        return [self._read[index] for index in indices if index in self._read]


def _side_by_side(images: Sequence[Tensor]) -> Image.Image:
    gap = torch.full((*images[0].shape[:2], 1), 255, dtype=torch.uint8)
    return to_pil(torch.cat([part for image in images for part in (gap, image)][1:], dim=2))


def figures(report: Report) -> Markup:
    rows = [["Distance to the training pictures", *(with_error(each) if each else "" for each in report.distance)]]
    if tallies := report.recognised:
        means = (mean_over_classes(tallies[name]) if name in tallies else None for name in ("samples", "real", "noise"))
        rows.append(
            ["Recognised as their class", *(f"{each.value:.0%} ± {each.error:.0%}" if each else "" for each in means)]
        )
    copies = report.copies.whole
    rows.append(
        ["Match a training picture", f"{copies.share:.1%}", f"{copies.real_share:.1%} of the training pictures do", ""]
    )
    return table(
        ["", f"{copies.total:,} samples", real_pictures(report).capitalize(), "Noise with their spectrum"], rows
    )


def _in_words(tally: Tally | None) -> str:
    return f"{tally.hits} of {tally.total}" if tally else ""


def classes(report: Report, names: Sequence[str], labels: Tensor, shown: Tensor, real: ShownPictures) -> Markup:
    """A row for each class, those that copy or fail first. `labels` and `shown` are the samples'."""
    failing, of_samples = unrecognised_classes(report), report.recognised.get("samples", {})
    copying = [label for label, each in report.copies.by_class.items() if each.is_copying]
    trained, counts = real.training.own_labels.unique(return_counts=True)
    count_of = dict(zip(trained.tolist(), counts.tolist(), strict=True))
    order = [label for label in dict.fromkeys([*copying, *failing, *count_of]) if label in count_of]

    def strip(images: Sequence[Tensor], description: str) -> str:
        return picture(_side_by_side(images), description, "small") if len(images) else ""

    rows = []
    for place, label in enumerate(order[:_MOST_CLASSES]):
        name, is_its = caption(names[label]), labels == label
        ours = theirs = ""
        if place < _CLASSES_WITH_PICTURES:
            indices = real.training.indices[real.training.own_labels == label][:_PICTURES_OF_A_CLASS]
            ours = strip(list(shown[is_its][:_PICTURES_OF_A_CLASS]), f"Samples of {name}")
            theirs = strip(real.of(indices.tolist()), f"Training pictures of {name}")
        recognised = element("span", _in_words(of_samples.get(label)), kind="warning" if label in failing else "")
        copies = Tally(int(report.copies.matches.is_copy[is_its].sum()), int(is_its.sum()))
        marked = element("span", _in_words(copies) if copies.total else "", kind="warning" if label in copying else "")
        of_real = _in_words(report.recognised.get("real", {}).get(label))
        rows.append([name, f"{count_of[label]:,}", recognised, of_real, marked, ours, theirs])
    header = [
        "Class",
        "Pictures",
        "Samples recognised",
        "Real ones recognised",
        "Copies",
        "Samples",
        "Training pictures",
    ]
    more = f"Only the first {_MOST_CLASSES:,} are listed." if len(order) > _MOST_CLASSES else ""
    return joined(
        [element("p", f"Classes that copy or are not recognised come first, in red. {more}"), table(header, rows)]
    )


def nearest(report: Report, shown: Tensor, real: ShownPictures) -> Markup:
    matches, pairs = report.copies.matches, []
    for index in nearest_samples(matches):
        place, ratio = int(matches.places[index, 0]), float(matches.ratios[index, 0])
        text = f"{'Copy' if ratio < COPY_RATIO else 'Ratio'} {ratio:.2f}: {real.training.name_of(place)}"
        pairs.append((_side_by_side([shown[index], *real.of([place])]), text))
    legend = (
        "Each sample is to the left of its nearest training picture, which it may mirror. The ratio is the distance "
        f"between the two, over the sample's distance to other training pictures. Under {COPY_RATIO} it is a copy."
    )
    return joined([element("p", legend), gallery(pairs, "small")])
