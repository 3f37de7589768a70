"""vca-gen encode"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.data.caches.encoding import EncodeConfig, encode


def run(summary: str, arguments: Sequence[str]) -> None:
    encode(EncodeConfig.parse(read_settings("encode", summary, EncodeConfig, arguments, positional="data_path")))
