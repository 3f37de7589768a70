"""YAML config files: found by path or by shipped name, and chained with `extends`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.plugins import loaded_plugins
from vca_gen.runtime.settings.base import Settings, as_list
from vca_gen.runtime.settings.resolver import Layers, Origin
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.outputs import RUN_MARK

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the configs inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


# A config that was saved from --dry-run has this default spelt out beside its max_steps.
_EPOCHS_OF_A_DRY_RUN = ("1400", "1400.0")


# libyaml's reader, since PyYAML's own refuses the tab that YAML allows after a colon.
class _TextLoader(yaml.CSafeLoader):
    """Leaves scalars as text for the settings to convert: YAML alone makes `no` false, `010` eight and `1e-4` text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value).replace("-", "_") in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value).replace("-", "_"))
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(source: str | bytes, where: str) -> Any:
    try:
        return yaml.load(source, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{where} is not readable text ({error.reason}). Save it as UTF-8.") from None


def shipped_configs() -> dict[str, Path]:
    return {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in sorted(SHIPPED.rglob("*.yaml"))}


def find_config(name: str, beside: Path = Path()) -> Path:
    if (path := beside / user_path(name)).is_file():
        return path
    shipped = shipped_configs()
    key = name.removeprefix("configs/").removesuffix(".yaml").lower()
    if key not in shipped:
        raise UserError(f"No config file or shipped config is named '{name}'.{suggestion(key, shipped)}")
    return shipped[key]


def _chain_of(name: str, children: tuple[Path, ...] = ()) -> Layers:
    """A layer for the config, after those of the configs that it extends."""
    path = find_config(name, children[-1].parent if children else Path()).resolve()
    if path in children:
        raise UserError(f"{path} extends itself.")
    content = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'name: value' lines.")
    values = {str(key).replace("-", "_"): value for key, value in content.items()}
    if values.get("max_steps") and values.get("epochs") in _EPOCHS_OF_A_DRY_RUN:
        del values["epochs"]
    parent = values.pop("extends", None)
    earlier = _chain_of(str(parent), (*children, path)) if parent else Layers()
    is_ours = path.is_relative_to(SHIPPED.resolve()) or path.read_bytes().startswith(RUN_MARK)
    return earlier.add(Origin.SHIPPED_CONFIG if is_ours else Origin.USERS_CONFIG, values)


def read_config(name: str) -> dict[str, Any]:
    """The settings of a config, laid over those of the config that it extends."""
    return _chain_of(name).values


class _Switch(Settings):
    """Parses one boolean by the same rules as a setting."""

    on: bool


def spelt_out(given: Mapping[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """The settings with `no_flip: true` turned into `flip: false`, and without empty values, which mean the default."""
    values = {}
    for key, value in given.items():
        if key.startswith("no_") and key[3:] in settings.model_fields:
            key, value = key[3:], not _Switch.parse({"on": value}).on
        field = settings.model_fields.get(key)
        if value is not None or field is None or field.default is None:
            values[key] = value
    return values


def config_layers(name: str, settings: type[Settings]) -> Layers:
    """A config's settings. The plugins that it names must be loaded already, since a config never runs code."""
    values, origins = _chain_of(name).resolve()
    loaded = {Path(plugin).name for plugin in loaded_plugins()}
    for plugin in filter(None, as_list(values.pop("plugin", None))):
        if Path(str(plugin)).name not in loaded:
            raise UserError(
                f"The config {name} needs the plugin {plugin}, and a config never runs code. If you trust that plugin, "
                "name it with --plugin."
            )
    layers = Layers()
    for origin in (Origin.SHIPPED_CONFIG, Origin.USERS_CONFIG):
        layers = layers.add(origin, spelt_out({key: values[key] for key in values if origins[key] == origin}, settings))
    return layers
