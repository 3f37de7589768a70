"""Flags and config files, made from a class of settings. Values stay text until the settings convert them."""

import argparse
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from vca_gen.attention.registry import list_attentions, mixer_names
from vca_gen.commands.help import HELP
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings.base import Settings, alternatives, as_items, as_list, flag
from vca_gen.runtime.settings.config_files import config_layers, parse_yaml, spelt_out
from vca_gen.runtime.settings.resolver import Layers, Origin, merge

log = logging.getLogger(__name__)

_COMMON_FLAGS = {
    "config": "A YAML file of these same settings, or a name from vca-gen configs. Flags beat it. May repeat.",
    "plugin": "A module or .py file that registers parts of your own, such as a mixer or a sampler. May repeat.",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises a UserError on a bad argument instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _default_in_words(field: Any, decided: str | None) -> str:
    """What holds where the flag is left out. `decided` says what takes the place of the field's own default."""
    default = " ".join(map(str, field.default)) if isinstance(field.default, list | tuple) else field.default
    has_default = not field.is_required() and default not in (None, "", {})
    if decided:
        return f" [{decided.format(default if has_default else 'none')}]"
    return f" [{default}]" if has_default else ""


def _add_flag(group: Any, name: str, field: Any, aliases: Sequence[str], decided: str | None) -> None:
    kinds, shown = list(alternatives(field.annotation)), _default_in_words(field, decided)
    options: dict[str, Any] = {"dest": name, "help": f"{field.description or ''}{shown}".replace("%", "%%")}
    if bool in kinds:
        group.add_argument(flag(name), nargs="?", const="true", metavar="on|off", **options)
        group.add_argument(flag(f"no_{name}"), dest=name, action="store_const", const="false", help=argparse.SUPPRESS)
        return
    if list in kinds or dict in kinds:  # A flag that is given again adds to these.
        options |= {"nargs": "+", "action": "extend"}
    elif tuple in kinds:
        options["nargs"] = "+"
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
        else:
            value = parse_yaml(item, flag(name))
        if not isinstance(value, dict):
            raise UserError(f"{flag(name)} takes items such as pool=4,4 local=false, not '{item}'.")
        mapping = merge(mapping, value)
    return mapping


def _in_usual_spelling(arguments: Sequence[str]) -> list[str]:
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
            word = f"{flag(name)}={key}{value}" if key else flag(name) + (value or "")
        words.append(word)
    return words


def _parser_for(verb: str, settings: type[Settings]) -> _Parser:
    summary, positional, groups, _, aliases, decided = HELP[verb]
    parser = _Parser(
        prog=f"vca-gen {verb}", usage=f"%(prog)s {f'[{positional.upper()}] ' if positional else ''}[flags]",
        description=f"{summary} Defaults are in brackets. An on|off flag also has a --no- form.",
        allow_abbrev=False, argument_default=argparse.SUPPRESS,
    )  # fmt: skip
    # torch.distributed.launch passes it, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)
    if positional:
        count = "*" if list in alternatives(settings.model_fields[positional].annotation) else "?"
        parser.add_argument(
            "positional", nargs=count, metavar=positional.upper(), help=f"The same as {flag(positional)}."
        )
    left = list(dict.fromkeys([*reversed(settings.model_fields), *_COMMON_FLAGS]))
    for title, names in {**groups, "Other flags" if groups else "Flags": " ".join(left)}.items():
        group = parser.add_argument_group(title)
        for name in names.split():
            if name not in left:
                continue
            left.remove(name)
            if name in _COMMON_FLAGS:
                group.add_argument(flag(name), action="append", help=_COMMON_FLAGS[name])
            else:
                _add_flag(group, name, settings.model_fields[name], aliases.get(name, ()), decided.get(name))
    return parser


def read_flags(verb: str, settings: type[Settings], arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that the user typed, by their settings' names."""
    parser, positional, hints = _parser_for(verb, settings), HELP[verb].positional, HELP[verb].hints
    namespace, unknown = parser.parse_known_args(_in_usual_spelling(arguments))
    if unknown:
        word = unknown[0].partition("=")[0]
        flags = [option for action in parser._actions for option in action.option_strings]
        advice = f" {hints[word]}" if word in hints else suggestion(word, flags)
        raise UserError(f"Unknown argument '{word}'.{advice}")
    given = vars(namespace)
    if positional and "positional" in given:
        value = given.pop("positional")
        if isinstance(value, list):
            value += given.get(positional, [])
        elif value in hints:
            raise UserError(f"Unknown argument '{value}'. {hints[value]}")
        elif positional in given:
            raise UserError(f"Unknown argument '{value}'. {flag(positional)} is already given.")
        given[positional] = value
    given.pop("local_rank", None)
    for name in given.keys() & settings.model_fields.keys():
        if dict in alternatives(settings.model_fields[name].annotation):
            given[name] = _mapping(given[name], name)
    return given


def _without_other_mixers_options(configs: Layers, attention: str) -> Layers:
    """The configs under a flag that sets `attention`. Their plain attention options were written for their own mixers,
    so they are dropped unless all of those remain. Options under a mixer's name stay."""
    values = configs.values
    stays = set(as_items(mixer_names(values.get("attention", "vca")))) <= set(as_items(attention))
    if stays or not isinstance(options := values.get("attention_options"), dict):
        return configs
    scoped = {key: value for key, value in options.items() if key in list_attentions()}
    return configs.without(["attention_options"]).add(Origin.SHIPPED_CONFIG, {"attention_options": scoped})


def layers_of(given: Mapping[str, Any], settings: type[Settings]) -> Layers:
    """The flags or keywords that a user gave, over the config files that their `config` names. It first loads the
    plugins that they name, since the other settings may need those."""
    given = spelt_out(given, settings)
    plugins = PluginConfig.parse({"plugin": given.pop("plugin", None)}).load_plugins()
    configs = Layers()
    for name in as_list(given.pop("config", None) or []):
        configs = configs.extend(config_layers(name, settings))
    if plugins and "plugin" in settings.model_fields:
        given["plugin"] = plugins
    if given.get("run_dir") and given.get("results_dir"):
        log.warning("--run-dir is given, so --results-dir has no effect.")
    if "attention" in given:
        configs = _without_other_mixers_options(configs, mixer_names(given["attention"]))
    return configs.add(Origin.TYPED, given)
