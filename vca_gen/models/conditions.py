"""How conditions enter the transformer. Each embedding starts at zero, so adding one leaves a model unchanged."""

import math

import torch
from torch import Tensor, nn

from vca_gen.conditions.base import ConditionInput
from vca_gen.models.embeddings import PatchEmbedding

_OCTAVES = 4


class PictureEmbedding(PatchEmbedding):
    """Embeds (batch, channels, height, width) as (batch, tokens, width). A picture of NaN is absent, and gives zero.

    Adding this to the tokens is the same as joining the picture to the model's input by channel.
    """

    def init_weights(self) -> None:
        for parameter in self.parameters():
            parameter.zero_()

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.nan_to_num()) * ~images[:, :1, :1, 0].isnan()


class VectorEmbedding(nn.Module):
    """Embeds (batch, size) as (batch, width). An entry of NaN is absent, which the network can tell from a zero.

    Named quantities are standardised and given sine features, so that the network can follow fine changes in them.
    """

    def __init__(self, form: ConditionInput, width: int) -> None:
        super().__init__()
        self.statistics = list(zip(form.mean, form.deviation, strict=True))
        features = form.size * (2 + 2 * _OCTAVES * bool(self.statistics))
        self.mlp = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))

    def init_weights(self) -> None:
        for parameter in self.mlp[-1].parameters():
            parameter.zero_()

    def forward(self, values: Tensor) -> Tensor:
        present, features = ~values.isnan(), [values]
        if self.statistics:
            # The constants are Python floats, since copying a tensor to the GPU would break a CUDA graph.
            pairs = zip(values.unbind(1), self.statistics, strict=True)
            values = torch.stack([(column - mean) / deviation for column, (mean, deviation) in pairs], dim=1)
            angles = [values * (math.pi / 4 * 2**octave) for octave in range(_OCTAVES)]
            features = [values, *map(torch.sin, angles), *map(torch.cos, angles)]
        joined = torch.cat([present, *(each.where(present, 0) for each in features)], dim=1)
        return self.mlp(joined.to(next(self.parameters()).dtype))


def condition_embedding(form: ConditionInput, width: int, patch_size: int) -> nn.Module:
    return PictureEmbedding(form.size, width, patch_size) if form.is_picture else VectorEmbedding(form, width)
