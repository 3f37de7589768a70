"""The settings that a checkpoint stores, and how a resuming command goes on from them."""

from pathlib import Path
from typing import Any

from vca_gen.data.labels.decision import is_label_file
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.runtime.settings.base import PRESETS
from vca_gen.runtime.settings.config_files import not_overruled
from vca_gen.runtime.storage.files import user_path
from vca_gen.training.config import RunConfig, TrainConfig

_PATHS_OR_NAMES = ("init_from", "score_ref", "dinov2_model", "align_teacher", "labels", "val_labels")


def given_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that the user gave, with paths made absolute, for a checkpoint to store. Plugins are left out, since
    opening a checkpoint must never import code."""
    given = config.model_dump(mode="json", exclude_unset=True, include=RunConfig.model_fields.keys() - {"plugin"})
    paths = {name: str(value.resolve()) for name in given if isinstance(value := getattr(config, name), Path)}
    words = [name for name in ("labels", "val_labels") if not is_label_file(given.get(name))]
    maybe_paths = {name: user_path(given[name]) for name in _PATHS_OR_NAMES if given.get(name) and name not in words}
    paths |= {name: str(path.resolve()) for name, path in maybe_paths.items() if path.exists()}
    if "vae" in given:
        paths["vae"] = vae_source(config.vae)
    return given | paths


def continue_settings(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Merges a resumed run's saved settings with the new command's. It keeps each one that the command leaves out."""
    # What the run was started with counts as a preset, even where the command repeats it.
    repeated = {name for name in earlier if name not in now or str(now[name]) == str(earlier[name])}
    merged = not_overruled(earlier, now) | now | {PRESETS: repeated.union(now.get(PRESETS, ()))}
    if earlier.get("model_options") and "model_options" in now:
        merged["model_options"] = earlier["model_options"] | now["model_options"]
    if earlier and now.get("init_from"):
        merged["init_from"] = earlier.get("init_from")
    return merged
