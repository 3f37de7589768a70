"""vca-gen configs"""

from collections.abc import Sequence

import yaml

from vca_gen.cli.parsing import read_settings
from vca_gen.runtime.config_files import read_config, shipped_configs
from vca_gen.runtime.settings import Settings


class ConfigsConfig(Settings):
    """The settings of `vca-gen configs`."""

    name: str | None = None
    """Show this config, with all that it extends."""


def run(summary: str, arguments: Sequence[str]) -> None:
    name = ConfigsConfig.parse(read_settings("configs", summary, ConfigsConfig, arguments, positional="name")).name
    if name:
        print(yaml.safe_dump(read_config(name), allow_unicode=True, sort_keys=False), end="")
        return
    width = 2 + max(map(len, shipped_configs()))
    for key, path in shipped_configs().items():
        print(f"{key:{width}}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
