"""Moving averages of the weights, always in fp32."""

import copy
from collections.abc import Callable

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
    """An exponential moving average (EMA) of a model's trainable weights, held in a frozen copy of the model.
    `decay` gives its decay at a step."""

    def __init__(self, model: Backbone, decay: Callable[[int], float], compiled: bool) -> None:
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        self.model = copy.deepcopy(model, frozen).eval()  # As its memo, those are shared and not copied.
        self._source, self._decay = model, decay
        self._share = torch.zeros((), device=model.device)
        self._weights, self._average = (
            _flatten([parameter for parameter in each.parameters() if parameter.requires_grad])
            for each in (model, self.model)
        )
        self.model.requires_grad_(False)
        self._blend = torch.compile(_blend, dynamic=False) if compiled else _blend

    def prepare(self, step: int) -> None:
        """Sets the blend weight for this step. It changes every step, so this runs outside a CUDA graph."""
        self._share.fill_(1 - self._decay(step))

    def update(self, finite: Tensor) -> None:
        """Moves towards the model's weights, unless the step was skipped because it was not `finite`."""
        self._blend(self._average, self._weights, self._share * finite)

    def current(self) -> Backbone:
        """The averaged model, with the buffers that a user's mixer may keep."""
        for ours, theirs in zip(self.model.buffers(), self._source.buffers(), strict=True):
            ours.copy_(theirs)
        return self.model
