"""vca-gen demo"""

from collections.abc import Sequence

from vca_gen.api.demo import DemoConfig, run_demo
from vca_gen.cli.parsing import read_settings


def run(summary: str, arguments: Sequence[str]) -> None:
    print(run_demo(DemoConfig.parse(read_settings("demo", summary, DemoConfig, arguments))))
