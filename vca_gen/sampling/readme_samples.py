"""Chooses the samples that an export's README shows."""

import torch

from vca_gen.data.labels.classes import ClassIndex
from vca_gen.models.estimates import estimated_seconds
from vca_gen.weights.card import LoadedWeights
from vca_gen.weights.exporters.readme import may_copy

_MOST_SECONDS = 180


def labels_for_readme(weights: LoadedWeights, device: torch.device) -> list[ClassIndex]:
    """Eight labels, or four for a slow model, spread over its classes.

    There are none where samples would show training pictures, need a condition, or take many minutes.
    """
    card = weights.card
    seconds_each = 25 * estimated_seconds(card.model, 2, False, device).plain
    needs_conditions = card.model.conditions and not card.trained_without_conditions
    if may_copy(weights) or needs_conditions or 4 * seconds_each > _MOST_SECONDS:
        return []
    return card.spread_classes(8 if 8 * seconds_each < _MOST_SECONDS / 4 else 4)
