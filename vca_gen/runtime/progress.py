"""Progress: a bar on a terminal, and now and then a plain line where the output goes to a file, as under Slurm."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from vca_gen.runtime.errors import UserError

_SECONDS_BETWEEN_LINES = 15
_DEADLINE: ContextVar[tuple[float, str] | None] = ContextVar("deadline", default=None)
COMMAND_BEGAN: ContextVar[float | None] = ContextVar("when the command began", default=None)
"""By `time.monotonic`, since a command's time limit also covers the loading of its libraries."""


def on_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def say(line: str) -> None:
    """Writes a line to standard error, above any bar."""
    if on_a_terminal():
        tqdm.write(line, sys.stderr)
    else:
        print(line, file=sys.stderr, flush=True)


class _Lines(io.TextIOBase):
    """Writes each state of a bar as a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            say(text.strip())
        return len(text)


@contextmanager
def deadline(at: float, limit: str) -> Iterator[None]:
    """Makes all work that shows its progress raise once `time.monotonic` has passed `at`. `limit` names the cause."""
    token = _DEADLINE.set((at, limit))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


class _Bar(tqdm):
    """A bar that holds its work to the deadline, even where it is not shown."""

    def __init__(self, iterable: Any, **options: Any) -> None:
        super().__init__(iterable, **options)
        self._deadline, self._title = _DEADLINE.get(), options.get("desc", "the work")
        self._began, self._done = time.monotonic() if self._deadline else 0.0, 0

    def __iter__(self) -> Iterator[Any]:
        with self:
            for item in self.iterable:
                yield item
                self.update()

    def update(self, n: float = 1) -> None:
        super().update(n)
        self._done += int(n)
        if self._deadline and self._done != self.total and (now := time.monotonic()) > self._deadline[0]:
            message = f"{self._deadline[1]} ran out while {self._title}"
            if self.total and self._done:
                message += f", which takes about {duration((now - self._began) * self.total / self._done)} in all"
            raise UserError(f"{message}. Allow more time.")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def progress(iterable: Any = None, **options: Any) -> Any:
    """A tqdm bar that shows itself only once the work has lasted a while. `options` are tqdm's."""
    if on_a_terminal():
        return _Bar(iterable, delay=options.pop("delay", 2), leave=False, **options)
    seconds, line = _SECONDS_BETWEEN_LINES, "{desc} {n_fmt}/{total_fmt}{unit} [{elapsed}, {remaining} left{postfix}]"
    options |= {"bar_format": line, "delay": seconds, "mininterval": seconds, "leave": False, "position": 0}
    return _Bar(iterable, file=_Lines(), **{"unit": ""} | options)


@contextmanager
def unlogged() -> Iterator[None]:
    """Holds back notes and warnings, for work that repeats other work which gives them."""
    logger = logging.getLogger("vca_gen")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _Messages(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def messages_shown() -> Iterator[None]:
    """Writes a job's notes and warnings to standard error, unless the caller has given our logger a handler. Its level,
    where the caller has set one, still holds."""
    logger, handler = logging.getLogger("vca_gen"), _Messages()
    logger.setLevel(logger.level or logging.INFO)
    if not logger.handlers:
        logger.addHandler(handler)
    # A handler on the root logger that also writes there, as Colab's does, would repeat each line.
    propagates = logger.propagate
    logger.propagate = propagates and not any(type(each) is logging.StreamHandler for each in logging.root.handlers)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates
