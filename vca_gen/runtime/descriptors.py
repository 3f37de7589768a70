"""Files that are read by position and stay open, since opening a file is slow on a network file system."""

import os
import resource
import threading
import weakref
from pathlib import Path
from typing import Any

_OPEN: weakref.WeakSet["KeptOpen"] = weakref.WeakSet()
_OPENING = threading.Lock()


def _has_room() -> bool:
    """Whether another file may stay open, with half of the process's descriptors left for everything else. The usual
    soft limit of 1,024 is too low for ImageNet's shards, so it is raised as needed, up to the hard limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if len(_OPEN) >= soft // 2 and soft < hard:
        soft = min(2 * soft, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return len(_OPEN) < soft // 2


class KeptOpen:
    """A file that opens at its first read and closes with this object. Threads and forked processes may share it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A descriptor means nothing in another process, so a copy opens the file anew."""
        return KeptOpen, (self.path,)

    def read_into(self, buffer: Any, offset: int) -> int:
        """Fills a contiguous, writable buffer from that offset, and returns the number of bytes read."""
        if self._descriptor is None:
            with _OPENING:
                if self._descriptor is None and _has_room():
                    self._descriptor = os.open(self.path, os.O_RDONLY)
                    weakref.finalize(self, os.close, self._descriptor)
                    _OPEN.add(self)
        if self._descriptor is not None:
            return os.preadv(self._descriptor, [buffer], offset)
        with self.path.open("rb", buffering=0) as file:
            return os.preadv(file.fileno(), [buffer], offset)
