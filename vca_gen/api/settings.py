"""Lays what the user gave, as flags or as keywords, over the config files that they named."""

import logging
from collections.abc import Mapping
from typing import Any

from vca_gen.attention.registry import list_attentions, mixer_names
from vca_gen.runtime.config_files import lay_over, settings_from_file, spelt_out
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.settings import Settings, as_items, as_list

log = logging.getLogger(__name__)


def _options_that_apply(file: dict[str, Any], attention: str) -> dict[str, Any]:
    """The file's attention options that still apply when a flag sets `attention`. Plain options were written for the
    file's mixers, so they are dropped unless all of those remain. Options under a mixer's name stay."""
    stays = set(as_items(mixer_names(file.get("attention", "vca")))) <= set(as_items(attention))
    return {key: value for key, value in file["attention_options"].items() if stays or key in list_attentions()}


def over_configs(given: Mapping[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """Merges `given` over the config files that its `config` names. It also loads the plugins that either names, since
    the other settings may need them."""
    given = spelt_out(given, settings)
    values: dict[str, Any] = {}
    for name in as_list(given.pop("config", None) or []):
        values = lay_over(values, settings_from_file(name, settings))
    names = [*as_list(values.pop("plugin", None)), *as_list(given.pop("plugin", None))]
    if (plugins := PluginConfig.parse({"plugin": names}).load_plugins()) and "plugin" in settings.model_fields:
        given["plugin"] = plugins
    if given.get("run_dir") and given.get("results_dir"):
        log.warning("--run-dir is given, so --results-dir has no effect.")
    if "attention" in given and isinstance(values.get("attention_options"), dict):
        values["attention_options"] = _options_that_apply(values, mixer_names(given["attention"]))
    return lay_over(values, given)
