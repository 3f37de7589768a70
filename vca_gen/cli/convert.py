"""vca-gen convert: an alias of export, which opens every kind of file, for users who are importing weights."""

from collections.abc import Sequence

from vca_gen.cli import export


def run(summary: str, arguments: Sequence[str]) -> None:
    export.run(summary, arguments, verb="convert")
