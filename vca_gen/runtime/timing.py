"""Times pieces of work against each other, and finds their peak memory."""

import gc
import itertools
import math
import os
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vca_gen.runtime.devices import default_device
from vca_gen.runtime.graphs import CALLS_UNTIL_STEADY
from vca_gen.runtime.progress import progress

Work = Callable[[], object]


def _clock_after_queued_work() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif default_device().type == "mps":
        torch.mps.synchronize()
    return timeit.default_timer()


def _seconds_each(work: Work, calls: int) -> float:
    return timeit.timeit(work, timer=_clock_after_queued_work, number=calls) / calls


def least_seconds(work: Work) -> float:
    """The time of the quickest of a few calls, and of fewer where they are long. It is for a forecast."""
    times = [_seconds_each(work, 1)]
    while len(times) < 6 and sum(times) < (0.3 if len(times) > 1 else 10):
        times.append(_seconds_each(work, 1))
    return min(times)


def milliseconds_by_turns(works: Sequence[Work], rounds: int = 5, seconds: float = 0.03) -> list[float]:
    """The median milliseconds of one call of each work, once it is compiled and captured.

    They take turns of about `seconds`, so that drift in the machine's speed affects all alike.
    """
    for work in works:
        _seconds_each(work, CALLS_UNTIL_STEADY)
    turns = [(work, math.ceil(seconds / _seconds_each(work, 1))) for work in works]
    times = [[_seconds_each(*turn) for turn in turns] for _ in progress(range(rounds), desc="timing", unit=" rounds")]
    return [1000 * statistics.median(own) for own in zip(*times, strict=True)]


def _peak_on_gpu(prepare: Callable[[], Work]) -> tuple[Work, int]:
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    work = prepare()
    _seconds_each(work, 2)  # Compiling and tuning take memory that later calls do not.
    torch.cuda.reset_peak_memory_stats()
    work()
    return work, torch.cuda.max_memory_allocated() - before


def _peak_on_cpu(prepare: Callable[[], Work]) -> tuple[Work, int]:
    """The CPU's allocator keeps no count, so the peak is summed from what it reports to the profiler."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print at every start and stop.
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True)
    with profiler:
        work = prepare()
        _seconds_each(work, 2)
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return work, max(itertools.accumulate(event.nbytes() for event in changes), default=0)


def measure(prepare: Callable[[], Work], device: torch.device, seconds: float) -> tuple[float, int]:
    """The milliseconds of the work that `prepare` returns, as the median of three stretches of about `seconds`, and
    the peak bytes of its tensors, which include all that `prepare` allocates."""
    torch.compiler.reset()  # Dynamo allows each function only a few variants, and every contender is another.
    gc.collect()
    work, peak = _peak_on_gpu(prepare) if device.type == "cuda" else _peak_on_cpu(prepare)
    return milliseconds_by_turns([work], 3, seconds)[0], peak
