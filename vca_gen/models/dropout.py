"""Dropout whose masks follow from one key for each example.

A run draws the keys for the whole global batch. So dropout resumes exactly, works in a CUDA graph, and does not depend
on the number of processes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.runtime.seeds import generator_for

_OFFSETS = 65_521  # A prime, so that the multiples of a key visit every offset.


def draw_dropout_keys(size: int, generator: torch.Generator | None) -> Tensor:
    return torch.randint(1, _OFFSETS, (size,), generator=generator)


class KeyedDropout(nn.Module):
    """Dropout on (batch, tokens, width). Each token's mask is a window of one random table, at an offset that its
    example's key decides. Without keys, as in a user's own loop, it is torch's dropout.

    Args:
        place: A number that no other dropout layer of the model has.
    """

    table: Tensor

    def __init__(self, share: float, width: int, place: int) -> None:
        super().__init__()
        self.share = share
        kept = torch.rand(_OFFSETS + width, generator=generator_for("dropout", place), device="cpu") >= share
        self.register_buffer("table", (kept / (1 - share)).to(torch.get_default_device()), persistent=False)

    def forward(self, values: Tensor, keys: Tensor | None) -> Tensor:
        if not self.training:
            return values
        if keys is None:
            return F.dropout(values, self.share)
        offsets = keys[:, None] * torch.arange(1, values.shape[1] + 1, device=keys.device) % _OFFSETS
        return values * self.table.unfold(0, values.shape[2], 1)[offsets].to(values.dtype)
