"""vca-gen bench"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.studies.bench import BenchConfig, run_bench


def run(summary: str, arguments: Sequence[str]) -> None:
    print(run_bench(BenchConfig.parse(read_settings("bench", summary, BenchConfig, arguments))))
