"""Progress: a bar on a terminal, and now and then a plain line where the output goes to a file, as under Slurm."""

import sys
import time
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
_PLAIN_FORMAT = "{desc}: {n_fmt}/{total_fmt}{unit} [{elapsed}, {remaining} left]"


def on_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class Progress(tqdm):
    """A tqdm bar. `plain_format` is the `bar_format` of the lines that stand in for it in a file."""

    def __init__(self, *arguments: Any, plain_format: str = _PLAIN_FORMAT, **options: Any) -> None:
        self._plain = not on_a_terminal()
        if self._plain:
            seconds = _SECONDS_BETWEEN_LINES
            options |= {"bar_format": plain_format, "delay": seconds, "mininterval": seconds, "leave": False}
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:  # type: ignore[override]
        if not self._plain:
            return bool(super().display(msg, pos))
        if msg is None and self.format_dict["elapsed"] >= _SECONDS_BETWEEN_LINES:
            print(self, file=sys.stderr, flush=True)
        return False

    def write_plain_line(self) -> None:
        """Where the output goes to a file, writes a line now, and starts the wait for the next one afresh."""
        if self._plain and not self.disable:
            print(self, file=sys.stderr, flush=True)
            self.last_print_t, self.last_print_n = time.time(), self.n


def say(line: str) -> None:
    """Writes a line to standard error, above any bar."""
    if on_a_terminal():
        tqdm.write(line, sys.stderr)
    else:
        print(line, file=sys.stderr, flush=True)
