"""Flags and config files, made from a class of settings. Values stay text until the settings convert them."""

import argparse
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from vca_gen.api.settings import over_configs
from vca_gen.runtime.config_files import merge, parse_yaml
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.settings import Settings, alternatives, flag

_EVERY_VERB_S = {
    "config": "A YAML file of these same settings, or a name from vca-gen configs. Flags beat it. May repeat.",
    "plugin": "A module or .py file that registers parts of your own, such as a mixer or a sampler. May repeat.",
}


_REPEATABLE = ("class_labels", "condition", "condition_columns", "conditions")


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises a UserError on a bad argument instead of exiting."""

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
        options |= {"nargs": "+", "action": "extend" if dict in kinds or name in _REPEATABLE else "store"}
    choices = [kind for kind in kinds if isinstance(kind, str)]
    group.add_argument(flag(name), *aliases, metavar="|".join(choices) or name.rpartition("_")[2].upper(), **options)


def _mapping(items: list[str], name: str) -> dict[str, Any]:
    """Parses items such as `pool=4,4`, `vca.local=false` or a whole YAML mapping into one nested dict."""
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


def read_flags(
    verb: str,
    summary: str,
    settings: type[Settings],
    arguments: Sequence[str],
    positional: str | None = None,
    aliases: Mapping[str, Sequence[str]] = types.MappingProxyType({}),
    hints: Mapping[str, str] = types.MappingProxyType({}),
    groups: Mapping[str, str] = types.MappingProxyType({}),
) -> dict[str, Any]:
    """The flags that the user typed, by their settings' names. `hints` maps an argument of the original scripts to
    advice, and `groups` maps each heading of the help to its settings' names, separated by spaces."""
    parser = _Parser(
        prog=f"vca-gen {verb}", usage=f"%(prog)s {f'[{positional.upper()}] ' if positional else ''}[flags]",
        description=f"{summary} An on|off flag also has a --no- form.",
        allow_abbrev=False, argument_default=argparse.SUPPRESS,
    )  # fmt: skip
    # torch.distributed.launch passes it, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)
    if positional:
        several = list in alternatives(settings.model_fields[positional].annotation)
        parser.add_argument(
            "positional",
            nargs="*" if several else "?",
            metavar=positional.upper(),
            help=f"The same as {flag(positional)}.",
        )
    left = list(dict.fromkeys([*reversed(settings.model_fields), *_EVERY_VERB_S]))
    for title, names in {**groups, "Other flags" if groups else "Flags": " ".join(left)}.items():
        group = parser.add_argument_group(title)
        for name in (name for name in names.split() if name in left):
            left.remove(name)
            if name in _EVERY_VERB_S:
                group.add_argument(flag(name), action="append", help=_EVERY_VERB_S[name])
            else:
                _add_flag(group, name, settings.model_fields[name], aliases.get(name, ()))
    namespace, unknown = parser.parse_known_args(_respelt(arguments))
    if unknown:
        word = unknown[0].partition("=")[0]
        flags = [option for action in parser._actions for option in action.option_strings]
        raise UserError(
            f"Unknown argument '{word}'." + (f" {hints[word]}" if word in hints else suggestion(word, flags))
        )

    given = vars(namespace)
    if positional and "positional" in given:
        value = given.pop("positional")
        if isinstance(value, list):
            value = [*value, *given.get(positional, [])]
        elif value in hints or positional in given:
            raise UserError(f"Unknown argument '{value}'. {hints.get(value, f'{flag(positional)} is already given.')}")
        given[positional] = value
    given.pop("local_rank", None)
    for name in given.keys() & settings.model_fields.keys():
        if dict in alternatives(settings.model_fields[name].annotation):
            given[name] = _mapping(given[name], name)
    return given


def read_settings(
    verb: str,
    summary: str,
    settings: type[Settings],
    arguments: Sequence[str],
    positional: str | None = None,
    aliases: Mapping[str, Sequence[str]] = types.MappingProxyType({}),
    hints: Mapping[str, str] = types.MappingProxyType({}),
    groups: Mapping[str, str] = types.MappingProxyType({}),
) -> dict[str, Any]:
    """What the user chose, in config files and then in flags. The arguments are those of `read_flags`."""
    return over_configs(read_flags(verb, summary, settings, arguments, positional, aliases, hints, groups), settings)
