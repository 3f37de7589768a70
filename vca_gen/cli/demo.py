"""vca-gen demo"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.studies.demo import DemoConfig, run_demo


def run(summary: str, arguments: Sequence[str]) -> None:
    print(run_demo(DemoConfig.parse(read_settings("demo", summary, DemoConfig, arguments))))
