"""Post-hoc EMA (Karras et al., arXiv 2312.02696): an average of any width, mixed after the run from two tracked ones.

The average of exponent g at step n weights an earlier step m by m^g.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.weights.card import ModelCard
from vca_gen.weights.native import checkpoints_in, read_group, read_header, step_of, write_weights

SNAPSHOTS = "ema-snapshots"
# The two tracked averages' widths, by the name of their tensor group in checkpoints and snapshots.
TRACKED_WIDTHS = {"ema_narrow": 0.05, "ema_wide": 0.10}


def exponent_of(width: float) -> float:
    """Solves width^2 = (g + 1) / ((g + 2)^2 (g + 3)), where the width is relative to the run's length."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


def decay_at(exponent: float, step: int) -> float:
    """The EMA decay of the power-function average with that exponent, at a step counted from 0."""
    return (1 - 1 / (step + 1)) ** (exponent + 1)


def _overlap(first: tuple[int, float], second: tuple[int, float]) -> float:
    """The inner product of two profiles, each a step and an exponent."""
    (early, exponent), (late, other) = sorted((first, second))
    return (exponent + 1) * (other + 1) * (early / late) ** other / ((exponent + other + 1) * late)


def mixture(profiles: list[tuple[int, float]], wanted: tuple[int, float]) -> np.ndarray:
    """The weights, summing to 1, of the mix of `profiles` that best approximates the wanted one."""
    products = np.array([[_overlap(row, column) for column in profiles] for row in profiles])
    shares = np.linalg.solve(products, np.array([_overlap(row, wanted) for row in profiles]))
    return shares / shares.sum()


def write_snapshot(run: Path, card: ModelCard, state: dict[str, dict[str, Tensor]]) -> None:
    """Saves the two tracked averages, in fp16, since a run keeps some sixty snapshots."""
    halved = {
        group: {name: each.half() if each.is_floating_point() else each for name, each in state[group].items()}
        for group in TRACKED_WIDTHS
    }
    write_weights(run / SNAPSHOTS / f"{card.step:07d}.safetensors", card, halved)


def averaged_at(checkpoint: Path, width: float) -> dict[str, Tensor]:
    """The EMA weights of that width, mixed from a checkpoint's two tracked averages and its run's earlier snapshots."""
    header = read_header(checkpoint)
    if not header["training"] or not TRACKED_WIDTHS.keys() <= header["crc32"].keys():
        raise UserError(f"--ema-width needs a checkpoint of a run with --posthoc-ema, and {checkpoint} is not one.")
    step, folder = header["card"]["step"], checkpoint.parents[1] / SNAPSHOTS
    files = [(step_of(path), path) for path in checkpoints_in(folder) if step_of(path) < step]
    if not files and step > 1:
        raise UserError(f"--ema-width needs the run's snapshots from before step {step}, and {folder} has none.")
    parts = [(at, path, group) for at, path in [*files, (step, checkpoint)] for group in TRACKED_WIDTHS]
    shares = mixture([(at, exponent_of(TRACKED_WIDTHS[group])) for at, _, group in parts], (step, exponent_of(width)))
    mixed = {name: each.clone() for name, each in read_group(checkpoint, header, "ema_narrow").items()}
    own = {name: each.clone() for name, each in mixed.items() if each.is_floating_point()}
    for share, (_, path, group) in zip(shares, progress(parts, desc="mixing averages"), strict=True):
        tensors = read_group(path, read_header(path), group)
        for name, centre in own.items():
            # The shares add up to 1, so differences from one average give the same sum with less cancellation.
            mixed[name].add_(tensors[name].to(torch.float32) - centre, alpha=float(share))
    return mixed
