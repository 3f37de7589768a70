"""Replays a function as one CUDA graph."""

import gc
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")
_WARM_UP_CALLS = 2
# The calls after which compilation, tuning, the capture and a first replay are all over.
CALLS_UNTIL_STEADY = _WARM_UP_CALLS + 2


class Graphed(Generic[T]):
    """Runs a function of fixed-shape tensors as a CUDA graph. Its result is overwritten by the next call.

    Each call does the function's work exactly once: the warm-up calls are real ones, and capture runs nothing.
    """

    def __init__(self, function: Callable[..., T], device: torch.device | None = None) -> None:
        """`device` is where the function works: by default that of its first input, or else the current one."""
        self._function, self._device = function, device
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: torch.Tensor) -> T:
        # A capture records only the work on its stream's device, so a graph on another would replay nothing.
        self._device = self._device or (inputs[0].device if inputs else torch.device("cuda"))
        with torch.cuda.device(self._device):
            return self._call(inputs)

    def _call(self, inputs: tuple[torch.Tensor, ...]) -> T:
        if self._calls == 0:
            self._stream = torch.cuda.Stream(self._device)
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self._graph is None:
            gc.collect()  # Freeing an older graph in the middle of a capture would break it.
            self._inputs = [tensor.clone() for tensor in inputs]
            self._graph = torch.cuda.CUDAGraph()
            # Loader threads pin memory meanwhile, which the default mode would count against the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._function(*self._inputs)
        for slot, tensor in zip(self._inputs, inputs, strict=True):
            slot.copy_(tensor)
        self._graph.replay()
        return self._result

    def _warm_up(self, inputs: tuple[torch.Tensor, ...]) -> T:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result
