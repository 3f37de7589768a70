"""vca-gen doctor"""

from collections.abc import Sequence

from vca_gen.bench.doctor import DoctorConfig, run_doctor
from vca_gen.cli.inspect import without_training_only
from vca_gen.cli.parsing import read_settings

_GROUPS = {"Most checks need only these": "config model global_batch_size processes batch_size jobs data_path"}


def run(summary: str, arguments: Sequence[str]) -> None:
    values = read_settings("doctor", summary, DoctorConfig, arguments, groups=_GROUPS)
    print(run_doctor(DoctorConfig.parse(without_training_only(values, DoctorConfig))))
