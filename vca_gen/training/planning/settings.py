"""The layers of a run's settings that come from its checkpoint, and the settings that a checkpoint stores."""

from pathlib import Path
from typing import Any

from vca_gen.data.labels.decision import is_label_file
from vca_gen.models.autoencoders.names import vae_source
from vca_gen.runtime.registry import require_plugins
from vca_gen.runtime.settings.resolver import Layers, Origin
from vca_gen.runtime.storage.files import user_path
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import RunConfig, TrainConfig

LENGTHS = ("max_steps", "epochs")
_PATHS_OR_NAMES = ("init_from", "score_ref", "dinov2_model", "align_teacher", "labels", "val_labels")


def stored_settings(config: RunConfig) -> dict[str, Any]:
    """The settings for a checkpoint to store, with paths made absolute. Plugins are left out, since opening a
    checkpoint must never import code."""
    stored = config.to_store(RunConfig.model_fields.keys() - {"plugin"})
    paths = {name: str(value.resolve()) for name in stored if isinstance(value := getattr(config, name), Path)}
    words = [name for name in ("labels", "val_labels") if not is_label_file(stored.get(name))]
    maybe_paths = {name: user_path(stored[name]) for name in _PATHS_OR_NAMES if stored.get(name) and name not in words}
    paths |= {name: str(path.resolve()) for name, path in maybe_paths.items() if path.exists()}
    if "vae" in stored:
        paths["vae"] = vae_source(config.vae)
    return stored | paths


def settings_in(training: dict[str, Any]) -> dict[str, Any]:
    """All the settings of a checkpoint's record. Those of the data are in its description."""
    return training["settings"] | training["data"]["reading"]


def over_the_checkpoint(asked: Layers, saved: Checkpoint | None) -> TrainConfig:
    """The settings of a command, over those of the checkpoint that it resumes."""
    if saved is None:
        return TrainConfig.resolve(asked)
    require_plugins(saved.card.plugins, "objective", "optimizer", "autoencoder")
    stored, now = settings_in(saved.training), asked.values
    # A command that only repeats what the run was started with is never refused for it.
    repeated = [name for name in stored if str(now.get(name)) == str(stored[name])]
    return TrainConfig.resolve(asked.without(["init_from"]).add(Origin.CHECKPOINT, stored).excusing(repeated))


def gives_a_length(asked: Layers) -> bool:
    return any(asked.values.get(name) for name in LENGTHS)


def is_planned(asked: Layers, config: TrainConfig) -> bool:
    """Whether a new run gets the automatic plan. By default only one with both a model and a length goes without."""
    if config.auto is not None:
        return config.auto
    has_model = asked.values.get("model") or config.init_from
    return bool(config.data_path) and not (has_model and gives_a_length(asked))
