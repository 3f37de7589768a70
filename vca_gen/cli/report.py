"""vca-gen report"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.reporting.report import ReportConfig, report


def run(summary: str, arguments: Sequence[str]) -> None:
    print(report(ReportConfig.parse(read_settings("report", summary, ReportConfig, arguments, positional="results"))))
