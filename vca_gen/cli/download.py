"""vca-gen download"""

from collections.abc import Sequence

from vca_gen.api.download import DownloadConfig, download, download_settings
from vca_gen.cli.parsing import read_flags


def run(summary: str, arguments: Sequence[str]) -> None:
    print(download(download_settings(read_flags("download", summary, DownloadConfig, arguments))))
