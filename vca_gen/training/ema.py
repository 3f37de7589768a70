"""The moving average of the weights, always in fp32."""

import copy

import torch
from torch import Tensor, nn

from vca_gen.models.backbone import Backbone

# In floats. It keeps every parameter as well aligned as one of its own would be.
_ALIGNMENT = 128


def _flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Moves the parameters into one buffer, so that the average is a single kernel."""
    sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, slot in zip(parameters, flat.split(sizes), strict=True):
        parameter.data = slot[: parameter.numel()].view_as(parameter).copy_(parameter.data)
    return flat


def _blend(average: Tensor, weights: Tensor, share: Tensor) -> None:
    average.lerp_(weights, share)


class MovingAverage:
    def __init__(self, model: Backbone, compiled: bool) -> None:
        self.model = copy.deepcopy(model).eval()
        self._source = model
        self._weights, self._average = (
            _flatten([parameter for parameter in each.parameters() if parameter.requires_grad])
            for each in (model, self.model)
        )
        self.model.requires_grad_(False)
        self._blend = torch.compile(_blend, dynamic=False) if compiled else _blend

    def update(self, share: Tensor) -> None:
        self._blend(self._average, self._weights, share)

    def current(self) -> Backbone:
        """The averaged model, with the buffers that a user's mixer may keep."""
        for ours, theirs in zip(self.model.buffers(), self._source.buffers(), strict=True):
            ours.copy_(theirs)
        return self.model
