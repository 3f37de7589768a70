"""How conditions enter the transformer. Each embedding starts at zero, so adding one leaves a model unchanged."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vca_gen.models.config import ConditionInput, ModelConfig
from vca_gen.models.layers import PatchEmbedding
from vca_gen.runtime.errors import UserError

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

    Named quantities come in float64. They are standardised and given sine features, so that the network can
    follow fine changes in them.
    """

    def __init__(self, form: ConditionInput, width: int) -> None:
        super().__init__()
        self.statistics = list(zip(form.mean, form.deviation, strict=True))
        features = form.size * (2 + 2 * _OCTAVES if self.statistics else 2)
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


class ConditionEmbedders(nn.ModuleDict):
    """The embeddings of all of a model's conditions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.forms = config.conditions
        for name, form in self.forms.items():
            if form.is_picture:
                self[f"of_{name}"] = PictureEmbedding(form.size, config.width, config.patch_size)
            else:
                self[f"of_{name}"] = VectorEmbedding(form, config.width)

    def forward(self, tokens: Tensor, vector: Tensor, x: Tensor, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """What is added to the (batch, tokens, width) tokens, now with each picture, and the (batch, width) `vector` of
        time and label with each vector added.

        `x` is the model's input. A condition that `given` leaves out counts as dropped.
        """
        if unknown := given.keys() - self.forms.keys():
            raise UserError(f"This model has no condition '{min(unknown)}'.")
        for name, form in self.forms.items():
            shape = (x.shape[0], form.size, *x.shape[2:]) if form.is_picture else (x.shape[0], form.size)
            values = given[name] if name in given else x.new_full(shape, torch.nan)
            if values.shape != shape:
                raise UserError(f"The condition '{name}' must have the shape {shape}, not {tuple(values.shape)}.")
            if form.is_picture:
                tokens = tokens + self[f"of_{name}"](values)
            else:
                vector = vector + self[f"of_{name}"](values)
        return tokens, vector


def changed_embedders(old: ModelConfig, new: ModelConfig) -> tuple[str, ...]:
    """The prefixes of the names of `new`'s tensors that embed a condition which `old` lacks, or has in another form."""
    prefixes = []
    for name, form in new.conditions.items():
        if name not in old.conditions or old.conditions[name].in_order(form.names) != form:
            prefixes.append(f"condition_embedders.of_{name}.")
    return tuple(prefixes)


def reordered_embedders(tensors: Mapping[str, Tensor], old: ModelConfig, new: ModelConfig) -> dict[str, Tensor]:
    """Those of `old`'s tensors that read named quantities, with their columns in the order that `new` has."""
    moved = {}
    for name, form in old.conditions.items():
        key, wanted = f"condition_embedders.of_{name}.mlp.0.weight", new.conditions.get(name, form).names
        if key in tensors and wanted != form.names and sorted(wanted) == sorted(form.names):
            order = [form.names.index(each) for each in wanted]
            moved[key] = tensors[key].unflatten(1, (-1, form.size))[..., order].flatten(1)
    return moved
