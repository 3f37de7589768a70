"""Moving averages of the weights, always in fp32."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from vca_gen.models.transformer import Backbone

# In floats. Each parameter in the flat buffer is then as well aligned as a separate allocation would be.
_ALIGNMENT = 128


def _flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Moves the parameters into one flat buffer and returns it, so that an EMA update is a single kernel. Parameters
    that are already in such a buffer stay there, since a second move would leave an earlier average tracking a stale
    copy."""
    sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    storage = parameters[0].untyped_storage()
    if storage.nbytes() == 4 * sum(sizes) and all(
        each.untyped_storage().data_ptr() == storage.data_ptr() for each in parameters
    ):
        return parameters[0].detach().as_strided((sum(sizes),), (1,), 0)
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, slot in zip(parameters, flat.split(sizes), strict=True):
        parameter.data = slot[: parameter.numel()].view_as(parameter).copy_(parameter.data)
    return flat


def _blend(average: Tensor, weights: Tensor, share: Tensor) -> None:
    average.lerp_(weights, share)


class MovingAverage:
    """An exponential moving average (EMA) of a model's trainable weights, held in a frozen copy of the model."""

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


class Averages(dict[str, MovingAverage]):
    """A run's moving averages, by the names that checkpoints save them under. `decays` gives each one's decay as a
    function of the step."""

    def __init__(self, model: Backbone, decays: Mapping[str, Callable[[int], float]], compiled: bool) -> None:
        super().__init__({name: MovingAverage(model, compiled) for name in decays})
        self._decays = decays
        self._shares = {name: torch.zeros((), device=model.device) for name in decays}

    def prepare(self, step: int) -> None:
        """Sets each average's blend weight for this step. It changes every step, so this runs outside a CUDA graph."""
        for name, decay in self._decays.items():
            self._shares[name].fill_(1 - decay(step))

    def follow(self, finite: Tensor) -> None:
        for name, average in self.items():
            average.update(self._shares[name] * finite)
