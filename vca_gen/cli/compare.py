"""vca-gen compare"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.comparison.run import CompareConfig, compare
from vca_gen.runtime.processes import current_processes


def run(summary: str, arguments: Sequence[str]) -> None:
    report = compare(CompareConfig.parse(read_settings("compare", summary, CompareConfig, arguments)))
    if current_processes().is_main:
        print(report)
