"""Flags and config files, made from a class of settings. Values stay text until the settings convert them."""

import argparse
import logging
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from vca_gen.attention.registry import list_attentions, mixer_names
from vca_gen.runtime.config_files import lay_over, merge, parse_yaml, read_config
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings import Settings, alternatives, as_items, as_list, flag

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _add_flag(group: Any, name: str, field: Any, aliases: Sequence[str]) -> None:
    kinds = list(alternatives(field.annotation))
    default = " ".join(map(str, field.default)) if isinstance(field.default, list | tuple) else field.default
    shown = "" if field.is_required() or default in (None, "", {}) else f" [{default}]"
    options: dict[str, Any] = {"dest": name, "help": f"{field.description or ''}{shown}".replace("%", "%%")}
    if bool in kinds:
        group.add_argument(flag(name), nargs="?", const="true", metavar="on|off", **options)
        group.add_argument(flag(f"no_{name}"), dest=name, action="store_const", const="false", help=argparse.SUPPRESS)
        return
    if {list, tuple, dict} & set(kinds):
        options |= {"nargs": "+", "action": "extend" if dict in kinds or name == "class_labels" else "store"}
    choices = [kind for kind in kinds if isinstance(kind, str)]
    group.add_argument(flag(name), *aliases, metavar="|".join(choices) or name.rpartition("_")[2].upper(), **options)


def _mapping(items: list[str], name: str) -> dict[str, Any]:
    """From items such as `pool=4,4`, `vca.local=false` or a whole YAML mapping."""
    mapping: dict[str, Any] = {}
    for item in items:
        if keyed := re.fullmatch(r"([\w.-]+)=(.*)", item):
            value = parse_yaml(keyed[2], flag(name))
            for key in reversed(keyed[1].replace("-", "_").split(".")):
                value = {key: value}
        elif not isinstance(value := parse_yaml(item, flag(name)), dict):
            raise UserError(f"{flag(name)} takes items such as pool=4,4 local=false, not '{item}'.")
        mapping = merge(mapping, value)
    return mapping


def _respelt(arguments: Sequence[str]) -> list[str]:
    """Underscores in a flag count as hyphens, and `--options.key value` as `--options key=value`."""
    words, pending = [], list(arguments)
    while pending:
        word = pending.pop(0)
        if match := re.fullmatch(r"--([\w-]+)(?:\.([\w.-]+))?(=.*)?", word):
            name, key, value = match.groups()
            if key and not value:
                following = []
                while pending and not pending[0].startswith("--"):
                    following.append(pending.pop(0))
                value = "=" + " ".join(following)
            word = flag(name) + (f"={key}{value}" if key else value or "")
        words.append(word)
    return words


def settings_from_file(name: str, settings: type[Settings]) -> dict[str, Any]:
    values = {}
    for key, value in read_config(name).items():
        if key.startswith("no_") and key[3:] in settings.model_fields:
            key, value = key[3:], not Switch.parse({"on": value}).on
        field = settings.model_fields.get(key)
        # An empty value means the default.
        if value is not None or field is None or field.default is None:
            values[key] = value
    return values


class Switch(Settings):
    on: bool


def read_settings(
    verb: str,
    summary: str,
    settings: type[Settings],
    arguments: Sequence[str],
    positional: str | None = None,
    aliases: Mapping[str, Sequence[str]] = types.MappingProxyType({}),
    hints: Mapping[str, str] = types.MappingProxyType({}),
) -> dict[str, Any]:
    """What the user chose, in config files and then in flags. `hints` explain words that the originals took."""
    parser = _Parser(
        prog=f"vca-gen {verb}", usage=f"%(prog)s {f'[{positional.upper()}] ' if positional else ''}[flags]",
        description=f"{summary} An on|off flag also has a --no- form.",
        allow_abbrev=False, argument_default=argparse.SUPPRESS,
    )  # fmt: skip
    parser.add_argument("--config", action="append", help="A YAML file or a shipped name. Flags beat it. May repeat.")
    parser.add_argument("--plugin", action="append", help="A module or .py file that registers a mixer. May repeat.")
    # torch.distributed.launch passes it, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)
    if positional:
        parser.add_argument(
            "positional", nargs="?", metavar=positional.upper(), help=f"The same as {flag(positional)}."
        )
    for name, field in reversed(settings.model_fields.items()):
        if name != "plugin":
            _add_flag(parser, name, field, aliases.get(name, ()))
    namespace, unknown = parser.parse_known_args(_respelt(arguments))
    if unknown:
        word = unknown[0].partition("=")[0]
        flags = [option for action in parser._actions for option in action.option_strings]
        raise UserError(
            f"Unknown argument '{word}'." + (f" {hints[word]}" if word in hints else suggestion(word, flags))
        )

    given = vars(namespace)
    if positional and "positional" in given:
        word = given.pop("positional")
        if word in hints or positional in given:
            raise UserError(f"Unknown argument '{word}'. {hints.get(word, f'{flag(positional)} is already given.')}")
        given[positional] = word
    given.pop("local_rank", None)
    values: dict[str, Any] = {}
    for name in given.pop("config", []):
        values = lay_over(values, settings_from_file(name, settings))
    plugins = PluginConfig.parse(
        {"plugin": [*as_list(values.pop("plugin", None)), *given.pop("plugin", [])]}
    ).load_plugins()
    given |= {"plugin": plugins} if plugins and "plugin" in settings.model_fields else {}
    for name in given:
        if dict in alternatives(settings.model_fields[name].annotation):
            given[name] = _mapping(given[name], name)
    if {"run_dir", "results_dir"} <= given.keys():
        log.warning("--run-dir is given, so --results-dir has no effect.")
    if "attention" in given and isinstance(values.get("attention_options"), dict):
        values["attention_options"] = _options_that_apply(values, mixer_names(given["attention"]))
    return lay_over(values, given)


def _options_that_apply(file: dict[str, Any], attention: str) -> dict[str, Any]:
    """A file's plain options were written for the file's mixers, and leave with them."""
    stays = set(as_items(mixer_names(file.get("attention", "vca")))) <= set(as_items(attention))
    return {key: value for key, value in file["attention_options"].items() if stays or key in list_attentions()}
