"""Calls a model for sampling, in its number format and with its speed-ups."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vca_gen.attention.backend import describe_backend, set_backend
from vca_gen.diffusion.guidance import internally_guided
from vca_gen.models.network import with_inputs
from vca_gen.models.transformer import Backbone
from vca_gen.models.trials import TRIAL_STEPS, ModelJob, Results, subsample
from vca_gen.runtime.devices import DTYPES, Precision, cast_linear_layers, computing_in, resolve_precision
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.timing import Work


class Denoiser:
    """A frozen model with its speed-ups. It counts its calls."""

    def __init__(self, model: Backbone, precision: Precision = "auto", speedups: Speedups | None = None) -> None:
        self.device, self.speedups, self.calls = model.device, speedups or Speedups(), 0
        self.precision = resolve_precision(precision, self.device)
        self._graphs: dict[tuple[Any, ...], Callable[..., Tensor]] = {}
        if self.speedups.compile or self.speedups.tiles:
            model = copy.deepcopy(model)
            cast_linear_layers(model, self.precision)
        if self.speedups.compile:
            model.compile_blocks()
        self.model = model
        set_backend(model, self.speedups.backend, self.speedups.tiles)
        self.backend = describe_backend(model, self.device, DTYPES[self.precision])

    def _forward(
        self, factor: float, names: Sequence[str], x: Tensor, t: Tensor, labels: Tensor, *rest: Tensor
    ) -> Tensor:
        """`rest` holds the inputs of those names, and then any end time. A CUDA graph takes only flat tensors."""
        model = with_inputs(self.model, dict(zip(names, rest, strict=False))) if names else self.model
        end = {"end": rest[-1]} if len(rest) > len(names) else {}
        with torch.no_grad(), computing_in(self.precision, self.device):
            if factor == 1:
                return model(x, t, labels, **end).float()
            final, _, early = model(x, t, labels, early=True, **end)
        return internally_guided(final.float(), early, factor, x.shape[1])

    def __call__(
        self,
        x: Tensor,
        t: Tensor,
        labels: Tensor,
        end: Tensor | None = None,
        internal_guidance: float = 1,
        inputs: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """The model's fp32 output for x, as (batch, channels, height, width)."""
        self.calls += 1
        names, tensors = tuple(inputs or ()), [x, t, labels, *(inputs or {}).values()]
        if end is not None:
            tensors.append(end)
        forward = functools.partial(self._forward, internal_guidance, names)
        if not self.speedups.cuda_graph:
            return forward(*tensors)
        graph = self._graphs.setdefault((x.shape, len(tensors), internal_guidance, names), Graphed(forward))
        return graph(*tensors).clone()  # Heun and dopri5 keep earlier outputs, which the next replay would overwrite.


class SamplingJob(ModelJob):
    """Sampling, as the self-check tries it."""

    training = False

    def run_steps(self, model: Backbone, speedups: Speedups) -> tuple[Results, Work]:
        denoiser, device = Denoiser(model.eval(), self.precision, speedups), model.device
        outputs = []
        for _ in range(TRIAL_STEPS):
            x, labels = self.synthetic_examples(self.batch, device)
            t = self.model.last_time * torch.rand(self.batch, device=device)
            outputs.append(denoiser(x, t, labels))
        return {"the outputs": subsample(outputs)}, lambda: denoiser(x, t, labels)
