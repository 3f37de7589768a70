"""vca-gen bench"""

from collections.abc import Sequence

from vca_gen.bench.run import BenchConfig, run_bench
from vca_gen.cli.parsing import read_settings


def run(summary: str, arguments: Sequence[str]) -> None:
    print(run_bench(BenchConfig.parse(read_settings("bench", summary, BenchConfig, arguments))))
