"""Loads ahead in threads. Decoding, resizing and reading all release the interpreter's lock."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")
_thread_pools = functools.cache(ThreadpoolController)


def _compute_on_one_core() -> None:
    """Limits this loader thread to one OpenMP thread. Each would otherwise start its own team, and with more threads
    than cores OpenMP puts idle ones to sleep at once, which slows a CPU's training step by a third."""
    torch.get_num_threads()  # A thread's first call to torch sets its limit, which must not come after ours.
    _thread_pools().limit(limits=1, user_api="openmp")


def prefetch(load: Callable[[Item], Loaded], items: Iterable[Item], workers: int) -> Generator[Loaded, None, None]:
    """Yields `load(item)` in order, with a bounded number loaded ahead."""
    if workers == 0:
        yield from map(load, items)
        return
    pool = ThreadPoolExecutor(workers, initializer=_compute_on_one_core)
    ahead: deque[Future[Loaded]] = deque()
    try:
        for item in items:
            ahead.append(pool.submit(load, item))
            if len(ahead) > workers + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
