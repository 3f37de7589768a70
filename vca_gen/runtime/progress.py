"""Progress: a bar on a terminal, and now and then a plain line where the output goes to a file, as under Slurm."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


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


def progress(iterable: Any = None, **options: Any) -> Any:
    """A tqdm bar that shows itself only once the work has lasted a while. `options` are tqdm's."""
    if on_a_terminal():
        return tqdm(iterable, delay=options.pop("delay", 2), leave=False, **options)
    seconds, line = _SECONDS_BETWEEN_LINES, "{desc} {n_fmt}/{total_fmt}{unit} [{elapsed}, {remaining} left{postfix}]"
    options |= {"bar_format": line, "delay": seconds, "mininterval": seconds, "leave": False, "position": 0}
    return tqdm(iterable, file=_Lines(), **options)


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
