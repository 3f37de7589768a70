"""Times a piece of work, and finds its peak memory and the device's matrix rate."""

import gc
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY
from vca_gen.runtime.progress import Progress

Work = Callable[[], object]
# Compiling, tuning and graph capture are over by then.
_CALLS_BEFORE_MEMORY, _CALLS_BEFORE_TIME = 2, 2
_REPEATS = 3
_TRIAL_ROUNDS, _SECONDS_A_TURN = 5, 0.03


class Timing(NamedTuple):
    """The median time of one call, and the peak memory."""

    milliseconds: float
    peak_bytes: int
    """The peak memory of tensors alone."""


def _seconds_each(work: Work, calls: int, device: torch.device) -> float:
    synchronise = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronise()
    return (time.perf_counter() - start) / calls


def _prepare_on_gpu(prepare: Callable[[], Work], device: torch.device) -> tuple[Work, int]:
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    work = prepare()
    _seconds_each(work, _CALLS_BEFORE_MEMORY, device)
    torch.cuda.reset_peak_memory_stats()
    _seconds_each(work, 1, device)
    return work, torch.cuda.max_memory_allocated() - before


def _prepare_on_cpu(prepare: Callable[[], Work], device: torch.device) -> tuple[Work, int]:
    """Returns the prepared work and its peak memory in bytes. The CPU's allocator keeps no count, so the peak is summed
    from the allocations and releases that it reports to the profiler."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print at every start and stop.
    gc.collect()
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True)
    with profiler:
        work = prepare()
        _seconds_each(work, _CALLS_BEFORE_MEMORY, device)
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return work, max(itertools.accumulate(event.nbytes() for event in changes), default=0)


def measure(prepare: Callable[[], Work], device: torch.device, seconds: float) -> Timing:
    """Times the work that `prepare` returns, as the median of three stretches of about `seconds` each. The peak memory
    includes all that `prepare` allocates."""
    # Dynamo allows each function only a few variants, and every contender is another.
    torch.compiler.reset()
    work, peak = (_prepare_on_gpu if device.type == "cuda" else _prepare_on_cpu)(prepare, device)
    calls = max(1, round(seconds / _seconds_each(work, _CALLS_BEFORE_TIME, device)))
    median = statistics.median(_seconds_each(work, calls, device) for _ in range(_REPEATS))
    return Timing(1000 * median, peak)


def seconds_by_turns(
    works: Sequence[Work], rounds: int, device: torch.device, calls: Sequence[int] = ()
) -> list[float]:
    """The median seconds a call of each work. They take turns, so that drift in the machine's speed affects all alike.
    `calls` says how often each is called in its turn, by default once."""
    turns = list(zip(works, calls or [1] * len(works), strict=True))
    times = [
        [_seconds_each(*turn, device) for turn in turns] for _ in Progress(range(rounds), desc="timing", unit=" rounds")
    ]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def interleaved_times(works: list[Work], device: torch.device) -> list[float]:
    """The self-check's timing: the median milliseconds of each, once it is compiled and captured."""
    for work in works:
        _seconds_each(work, CALLS_UNTIL_STEADY, device)
    calls = [math.ceil(_SECONDS_A_TURN / _seconds_each(work, 1, device)) for work in works]
    return [1000 * seconds for seconds in seconds_by_turns(works, _TRIAL_ROUNDS, device, calls)]


def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Floating-point operations a second, in one large product."""
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2000 * side**3 / measure(lambda: lambda: matrix @ matrix, device, min(seconds, 0.02)).milliseconds
