"""vca-gen convert. Every kind of file opens the same way, so it is export by the name that importers look for."""

from collections.abc import Sequence

from vca_gen.cli import export


def run(summary: str, arguments: Sequence[str]) -> None:
    export.run(summary, arguments, verb="convert")
