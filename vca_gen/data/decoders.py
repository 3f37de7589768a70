"""Processes that decode and crop image files, since that work is largely held to one interpreter's lock.

They are sent the files' bytes and know nothing of the set, so they start quickly and alike on every system.
"""

import functools
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import loky
import numpy as np
import psutil

from vca_gen.data.images import BrokenImage, Decoding, open_image, to_array
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.image_size import ImageSize


def _exit_with(parent: int) -> None:
    try:
        psutil.Process(parent).wait()
    finally:
        os._exit(1)


def _start_worker(parent: int) -> None:
    # A terminal and Slurm signal every process of a job, and the run needs its decoders until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()


def _crops(files: Sequence[bytes], decoding: Decoding, size: ImageSize, channels: int) -> np.ndarray | None:
    try:
        images = (open_image("", decoding, functools.partial(io.BytesIO, file)) for file in files)
        return np.stack([to_array(image, size, channels) for image in images])
    except BrokenImage:
        return None


@contextmanager
def _with_our_own_path() -> Iterator[None]:
    """Gives any Python that starts in it this one's path. It would otherwise import a threading.py of the working
    folder. The pool's own `env` would not reach the process that tracks its resources."""
    changes = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


class Decoders:
    """A pool of decoding processes, which several threads may use at once."""

    def __init__(self, count: int) -> None:
        with _with_our_own_path():
            self._pool = loky.ProcessPoolExecutor(count, initializer=_start_worker, initargs=[os.getpid()])
            self._pool.submit(os.getpid)  # The first task starts every process.

    def crops(self, files: Sequence[bytes], decoding: Decoding, size: ImageSize, channels: int) -> np.ndarray | None:
        """The files' uint8 (batch, channels, height, width) crops. None if one of them is broken."""
        try:
            return self._pool.submit(_crops, files, decoding, size, channels).result()
        except loky.BrokenProcessPool:
            raise UserError(
                "A process that decodes images died, perhaps for lack of memory. Lower --decode-workers."
            ) from None

    def close(self) -> None:
        self._pool.shutdown()
