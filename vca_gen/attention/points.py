"""The cells of a point set, which take the place of a grid's in VCA's pooling."""

import torch
from torch import Tensor

from vca_gen.runtime.errors import UserError


def real_points(tokens: Tensor, coordinates: Tensor, mask: Tensor | None) -> Tensor:
    """(batch, points), true where a point is not padding."""
    sets = tuple(tokens.shape[:2])
    if coordinates.ndim != 3 or coordinates.shape[:2] != sets:
        raise UserError(f"The coordinates must be {sets} by their axes, as the tokens are, not {coordinates.shape}.")
    real = torch.ones(sets, dtype=torch.bool, device=tokens.device) if mask is None else mask
    if real.shape != sets or real.dtype != torch.bool:
        raise UserError(f"The mask must be booleans of shape {sets}, true at each real point.")
    if not (real.any(1).all() and coordinates[real].isfinite().all()):
        raise UserError("Each set needs at least one real point, and real points need finite coordinates.")
    return real


def _lowest(coordinates: Tensor, among: Tensor) -> Tensor:
    """The lexicographically smallest of the points that `among` marks in each set, as (batch, 1, axes).

    Breaking a tie by index would make the result depend on the points' order.
    """
    lowest = []
    for axis in coordinates.unbind(-1):
        lowest.append(axis.where(among, torch.inf).amin(1, keepdim=True))
        among = among & (axis == lowest[-1])
    return torch.stack(lowest, -1)


@torch.no_grad()
def cells_of(coordinates: Tensor, real: Tensor, count: int) -> Tensor:
    """Each point's cell, as (batch, points): the index of its nearest centre, or -1 for padding.

    Farthest-point sampling picks the `count` centres.
    """
    coordinates = coordinates.to(torch.promote_types(coordinates.dtype, torch.float32))
    cells = torch.full_like(real, -1, dtype=torch.long)
    nearest = torch.where(real, torch.inf, -torch.inf).to(coordinates.dtype)
    for cell in range(count):
        centre = _lowest(coordinates, nearest == nearest.amax(1, keepdim=True))
        distance = (coordinates - centre).square().sum(-1)
        closer = distance < nearest
        cells, nearest = cells.masked_fill(closer, cell), distance.where(closer, nearest)
    return cells


def cell_means(tokens: Tensor, cells: Tensor, count: int) -> Tensor:
    """The mean token of each cell, as (batch, count, width).

    A set with fewer distinct points than cells leaves some cells empty, and their means are zero.
    """
    members = cells[:, None] == torch.arange(count, device=cells.device)[:, None]
    return (members / members.sum(-1, keepdim=True).clamp(min=1)).to(tokens.dtype) @ tokens
