"""vca-gen dataset"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from vca_gen.cli.parsing import read_settings
from vca_gen.data.small_sets import FASHION_SOURCE, write_digits, write_fashion_mnist
from vca_gen.runtime.settings import Settings, UserPath


class DatasetConfig(Settings):
    """The settings of `vca-gen dataset`."""

    name: Literal["digits", "fashion-mnist"]
    """Fashion-MNIST is written as train/ and test/."""
    out: UserPath | None = None
    """By default data/NAME."""
    source: UserPath = FASHION_SOURCE
    """The folder of Fashion-MNIST's four .gz files."""


def run(summary: str, arguments: Sequence[str]) -> None:
    config = DatasetConfig.parse(read_settings("dataset", summary, DatasetConfig, arguments, positional="name"))
    out = config.out or Path("data") / config.name
    if config.name == "digits":
        write_digits(out)
    else:
        write_fashion_mnist(out, config.source)
    print(f"Wrote {out}")
