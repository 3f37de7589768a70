"""The model as a sampler calls it: in a chosen precision, counted, and for a long job compiled and graphed."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor

from vca_gen.models.backbone import Backbone
from vca_gen.ops.backend import Backend, describe_backend, set_backend
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import DTYPES, Precision, cast_linear_layers, computing_in, resolve_precision
from vca_gen.selfcheck.paths import FastPath, Job


def repays_compiling(model: Backbone, image_calls: int, batch_size: int = 32) -> bool:
    job = Job(model=model.config, training=False, precision="auto", batch=batch_size)
    return job.repays_checking(image_calls, model.device)


class Denoiser:
    def __init__(
        self,
        model: Backbone,
        precision: Precision = "auto",
        backend: Backend = "auto",
        compiled: bool = False,
        graphed: bool = False,
        tiles: Mapping[str, str] | None = None,
    ) -> None:
        self.device = model.device
        self.precision = resolve_precision(precision, self.device)
        self.compiled, self.graphed, self.calls = compiled, graphed, 0
        self._graphs: dict[tuple[float, ...], Callable[..., Tensor]] = {}
        dtype = DTYPES[self.precision]
        if compiled or tiles:
            model = copy.deepcopy(model)
            cast_linear_layers(model, self.precision)
        if compiled:
            model.compile_blocks()
        self.model = model
        set_backend(model, backend, tiles)
        self.backend = describe_backend(model, self.device, dtype)

    @classmethod
    def on_path(cls, model: Backbone, precision: Precision, path: FastPath) -> Self:
        return cls(model, precision, path.backend, path.compile, path.cuda_graph, path.tiles)

    def _forward(self, internal_guidance: float, x: Tensor, t: Tensor, labels: Tensor, *end: Tensor) -> Tensor:
        with torch.no_grad(), computing_in(self.precision, self.device):
            if internal_guidance == 1:
                return (self.model(x, t, labels, end=end[0]) if end else self.model(x, t, labels)).float()
            final, _, early = self.model(x, t, labels, early=True)
        # A DiT's further channels are its variance, which is not guided.
        final, channels = final.float(), x.shape[1]
        pushed = early[:, :channels].float().lerp(final[:, :channels], internal_guidance)
        return torch.cat([pushed, final[:, channels:]], dim=1)

    def __call__(self, x: Tensor, t: Tensor, labels: Tensor, *end: Tensor, internal_guidance: float = 1) -> Tensor:
        """The model's fp32 output for x, as (batch, channels, height, width). `end` is a flow map's second time."""
        self.calls += 1
        if not self.graphed:
            return self._forward(internal_guidance, x, t, labels, *end)
        if (key := (len(x), len(end), internal_guidance)) not in self._graphs:
            self._graphs[key] = Graphed(functools.partial(self._forward, internal_guidance))
        # Heun and dopri5 keep earlier outputs, which the next replay would overwrite.
        return self._graphs[key](x, t, labels, *end).clone()
