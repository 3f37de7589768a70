"""The time for which a device waits for its batches."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vca_gen.runtime.errors import side_job

log = logging.getLogger(__name__)

_TOLERATED_SHARE, _SECONDS_BEFORE_ADVICE = 0.1, 20


class DataWait:
    """Times how long the device waits for batches, and warns if that is a large share of the run.

    The host runs ahead of a GPU, so its own wait says nothing of the GPU's. On a GPU the wait is therefore the time
    between two CUDA events, which is zero while earlier steps are still queued.

    Args:
        device: Where the step runs.
        advice: What the user should change if the device waits too long.
    """

    def __init__(self, device: torch.device, advice: str = "") -> None:
        self.advice = advice
        self._events: deque[list[Any]] = deque()
        self._on_gpu = self._advised = False
        self._waited = self._window_waited = self._window_seconds = 0.0
        if device.type == "cuda":
            with side_job("timing on the GPU, so data_wait is the host's own wait"):
                self._mark()
                self._on_gpu = True

    @staticmethod
    def _mark() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = self._mark() if self._on_gpu else time.perf_counter()
        yield
        if self._on_gpu:
            self._events.append([start, self._mark()])
            self._collect()
        else:
            self._waited += time.perf_counter() - start

    def _collect(self) -> None:
        while self._events and self._events[0][1].query():
            start, end = self._events.popleft()
            self._waited += start.elapsed_time(end) / 1000

    def take_seconds(self) -> float:
        """The wait since the last call."""
        self._collect()
        waited, self._waited = self._waited, 0.0
        return waited

    def advise(self, waited: float, elapsed: float) -> None:
        """Records that `waited` of `elapsed` seconds went on waiting. Warns, once, if that share is too high over a
        window of twenty seconds or more."""
        self._window_waited += waited
        self._window_seconds += elapsed
        if self._window_seconds < _SECONDS_BEFORE_ADVICE:
            return
        share = self._window_waited / self._window_seconds
        self._window_waited = self._window_seconds = 0.0
        if share > _TOLERATED_SHARE and not self._advised:
            self._advised = True
            log.warning("Training spends %.0f%% of its time waiting for data. %s", 100 * share, self.advice)
