"""How a trial measures error and time."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY

# A relative error that rounding alone can reach: two units in the last place, and for fp32 a long sum's worth.
ROUNDING = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.6e-2}
_ROUNDS, _MILLISECONDS_A_ROUND = 5, 30
Work = Callable[[], object]


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite where either is not finite."""
    gap = torch.linalg.vector_norm(found.float() - expected.float()).item()
    error = gap and gap / max(torch.linalg.vector_norm(expected.float()).item(), 1e-30)
    return error if math.isfinite(error) else math.inf


def _milliseconds(work: Work, calls: int, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return 1000 * (time.perf_counter() - began) / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def interleaved_times(works: list[Work], device: torch.device) -> list[float]:
    """The median milliseconds of each. They take turns, so that a change of clock or load falls on all alike."""
    for work in works:
        _milliseconds(work, CALLS_UNTIL_STEADY, device)
    calls = [math.ceil(_MILLISECONDS_A_ROUND / _milliseconds(work, 1, device)) for work in works]
    rounds = [[_milliseconds(*each, device) for each in zip(works, calls, strict=True)] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
