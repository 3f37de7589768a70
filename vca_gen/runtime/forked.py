"""Runs a reading job in forked processes, so that decoding images is not held to one interpreter's lock."""

import mmap
import multiprocessing
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from signal import SIG_DFL, SIGTERM, signal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vca_gen.runtime.errors import UserError

Reader = Callable[..., tuple[Tensor, Any]]
_INHERITED: dict[str, Any] = {}


def _exit_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker(read: Reader, slots: np.ndarray) -> None:
    _INHERITED.update(read=read, slots=slots)
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which saves the run and then ends its workers.
    signal(SIGTERM, SIG_DFL)
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()


def _read_into_slot(slot: int, arguments: tuple[Any, ...]) -> tuple[tuple[int, ...], Any]:
    pixels, rest = _INHERITED["read"](*arguments)
    _INHERITED["slots"][slot, : pixels.numel()].reshape(pixels.shape)[:] = pixels.numpy()
    return tuple(pixels.shape), rest


class ForkedReaders(ExitStack):
    """Calls `read` in one of `count` processes. Up to that many threads may call it at once.

    `read` returns a uint8 tensor of at most `most_bytes`, and one more small value. The tensor comes back through
    anonymous shared memory: a pipe would cost the parent several copies, and containers keep /dev/shm small.
    """

    def __init__(self, read: Reader, most_bytes: int, count: int) -> None:
        super().__init__()
        self._slots = np.frombuffer(mmap.mmap(-1, count * most_bytes), np.uint8).reshape(count, most_bytes)
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(count):
            self._free.put(slot)
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (read, self._slots))
        self.callback(self._pool.shutdown, cancel_futures=True)
        self._pool.submit(int)  # The first task forks them all, which must happen before any loading thread runs.

    def __call__(self, *arguments: Any) -> tuple[Tensor, Any]:
        slot = self._free.get()
        try:
            shape, rest = self._pool.submit(_read_into_slot, slot, arguments).result()
            return torch.from_numpy(self._slots[slot, : np.prod(shape)].reshape(shape).copy()), rest
        except BrokenProcessPool:
            raise UserError(
                "A process that decodes images was killed, perhaps for lack of memory. Lower --decode-workers."
            ) from None
        finally:
            self._free.put(slot)
