"""The check of what a user hands to a public metric."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.runtime.errors import UserError


def as_features(values: Any, fewest: int, metric: str) -> Tensor:
    """A tensor, an array or nested lists as a floating (rows, features) tensor, which must have `fewest` rows."""
    try:
        features = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise UserError(f"{metric} takes a table of numbers, and not this {type(values).__name__}.") from error
    if features.ndim != 2 or len(features) < fewest or not features.shape[1]:
        raise UserError(f"{metric} takes (rows, features) with {fewest} rows or more, not {tuple(features.shape)}.")
    if not features.isfinite().all():
        raise UserError(f"{metric} was given features that are not finite.")
    return features if features.dtype == torch.float64 else features.float()


def as_feature_pair(samples: Any, reference: Any, fewest: int, metric: str) -> tuple[Tensor, Tensor]:
    """As `as_features` for both sides, with the samples on the reference's device."""
    ours, theirs = (as_features(each, fewest, metric) for each in (samples, reference))
    if ours.shape[1] != theirs.shape[1]:
        raise UserError(f"The samples have {ours.shape[1]} features, and the reference {theirs.shape[1]}.")
    return ours.to(theirs.device), theirs
