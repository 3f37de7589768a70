"""vca-gen train"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.training.config import TrainConfig
from vca_gen.training.train import train

_HINTS = {"--ckpt": "To resume a run, give its folder as --run-dir. To start from other weights, use --init-from."}
_HINTS["--resume"] = _HINTS["--ckpt"]


def run(summary: str, arguments: Sequence[str]) -> None:
    train(read_settings("train", summary, TrainConfig, arguments, hints=_HINTS))
