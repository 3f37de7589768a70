"""The model as a sampler calls it: in a chosen precision, counted, and for a long job compiled and graphed."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vca_gen.models.backbone import Backbone
from vca_gen.ops.backend import Backend, describe_backend, set_backend
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import DTYPES, Precision, computing_in, resolve_precision

# Parameters x tokens x images x calls. An estimate: about a minute of eager sampling at 150 TFLOP/s, which is what
# saving a third of the time needs to pay for compiling.
_WORK_THAT_REPAYS_COMPILING = 4e15


def repays_compiling(model: Backbone, image_calls: int) -> bool:
    work = sum(parameter.numel() for parameter in model.parameters()) * model.pos_embed.shape[1] * image_calls
    return model.pos_embed.is_cuda and work > _WORK_THAT_REPAYS_COMPILING


class Denoiser:
    def __init__(
        self,
        model: Backbone,
        precision: Precision = "auto",
        backend: Backend = "auto",
        compiled: bool = False,
        graphed: bool = False,
    ) -> None:
        self.device = model.pos_embed.device
        self.precision = resolve_precision(precision, self.device)
        self.compiled, self.graphed, self.calls = compiled, graphed, 0
        self._graphs: dict[int, Callable[..., Tensor]] = {}
        dtype = DTYPES[self.precision]
        if compiled:
            model = copy.deepcopy(model)
            # Autocast would make these same casts again in every call.
            for layer in model.modules():
                if isinstance(layer, nn.Linear):
                    layer.to(dtype)
            model.compile_blocks()
        self.model = model
        # Triton compiles its kernels too, which a short job would wait on.
        short_job = backend == "auto" and not compiled
        set_backend(model, "reference" if short_job else backend)
        self.backend = "reference (nothing to compile)" if short_job else describe_backend(model, self.device, dtype)

    def _forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad(), computing_in(self.precision, self.device):
            return self.model(x, t, labels).float()

    def __call__(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        self.calls += 1
        if not self.graphed:
            return self._forward(x, t, labels)
        if len(x) not in self._graphs:
            self._graphs[len(x)] = Graphed(self._forward)
        # Heun and dopri5 keep earlier outputs, which the next replay would overwrite.
        return self._graphs[len(x)](x, t, labels).clone()
