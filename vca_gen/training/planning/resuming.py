"""What makes a run this run, and whether a command may resume it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from vca_gen.data.conditions import DropoutConfig
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.config import meanings
from vca_gen.runtime.errors import UserError, first_few
from vca_gen.runtime.seeds import batch_indices
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import check_unchanged, digest_array, digest_of
from vca_gen.runtime.storage.outputs import run_of
from vca_gen.runtime.storage.tensor_files import DamagedFile, checksum_of
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.loss import Loss, RecipeConfig
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.recipes.alignment import Alignment
from vca_gen.training.run_folder import BROKEN_IMAGE_MARKER
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.loading import load_weights, run_checkpoints
from vca_gen.weights.native import read_native, write_weights

log = logging.getLogger(__name__)
KEPT_SOURCE = "source-weights.safetensors"
PLUGINS = "the plugins' code"
CLASSES = "the number of classes"
TEACHER = "the weights of align_teacher"
# The keys that `--allow-changed` can lift.
_LIFTED = {"data": (CONTENT, "data_path"), "plugin": (PLUGINS,)}
_OTHER_START = (
    "This run did not start from {} as it is now. To start from that, give a new --run-dir. To go on with this run, "
    "leave --init-from out, or restore those weights if the run distils them."
)
_FIXED_SETTINGS = [
    name
    for name in (
        *OptimizationConfig.model_fields,
        *DropoutConfig.model_fields,
        *FlowConfig.model_fields,
        *RecipeConfig.model_fields,
        "val_share",
        "normalise_latents",
    )
    if name not in ("sample_eps", "align_teacher")
]


def _described(card: ModelCard) -> dict[str, Any]:
    model = card.model
    names = {"attention", "attention_options", "backbone", "backbone_options", "early_head", "buckets"}
    return model.model_dump(mode="json", include=names) | {
        "model": model.name,
        "model_options": model.options(),
        "conditions": meanings(model.conditions),
        "objective": card.objective_name,
        "objective_options": card.objective_options,
        CLASSES: len(card.class_names),
        "the list of classes": f"{first_few(card.class_names, 4)} ({digest_of(card.class_names)[:8]})",
    }


def run_fingerprint(config: RunConfig, card: ModelCard, examples: Dataset, loss: Loss) -> dict[str, Any]:
    """The settings and digests that define the run, and so must be unchanged when it resumes."""
    teacher = next((term.teacher.fingerprint for term in loss.terms if isinstance(term, Alignment)), None)
    fixed = config.model_dump(mode="json", include=set(_FIXED_SETTINGS))
    return examples.fingerprint | _described(card) | fixed | {PLUGINS: config.plugin_digests(), TEACHER: teacher}


def seen_so_far(examples: Dataset, config: OptimizationConfig, step: int) -> str | None:
    """A digest of the files that the first `step` steps have read. None at step 0, once every file has been read, or if
    the data has no per-file digests or is read by class."""
    count = step * config.global_batch_size
    if examples.digests is None or config.balance_classes or not 0 < count < len(examples):
        return None
    return digest_array(examples.digests[batch_indices(len(examples), count, config.global_seed, 0).numpy()])


def has_other_data(saved: Checkpoint, examples: Dataset) -> bool:
    recorded = saved.training["identity"]
    return any(recorded.get(key, now) != now for key in _LIFTED["data"] if (now := examples.fingerprint.get(key)))


def check_resume(saved: Checkpoint, now: dict[str, Any], config: TrainConfig, examples: Dataset) -> None:
    """Raises unless the run's fingerprint is `now`, but for the changes that the user has allowed."""
    recorded, folder, allowed = saved.training["identity"], saved.run_folder, set(config.allow_changed)
    if saved.caveat:
        log.warning(saved.caveat)
    # After a stop at a broken image, allow changed data if every file read so far is unchanged: the run is then the
    # same as if it had started on the repaired data.
    seen = saved.training["seen"]
    if seen and (folder / BROKEN_IMAGE_MARKER).exists() and seen == seen_so_far(examples, config, saved.step):
        allowed.add("data")
    # A setting that a run did not record had its default.
    defaults = RunConfig.model_construct().model_dump(mode="json", include=set(_FIXED_SETTINGS))
    before = now | defaults | {TEACHER: None} | recorded | _described(saved.card)
    before |= {key: now.get(key) for name in allowed for key in _LIFTED[name]}
    if config.lr_schedule == "linear":  # Its fall follows the run's length.
        before["decay_steps"] = now["decay_steps"]
    changed = {key for key in now if before.get(key) != now[key]}
    liftable = [name for name, keys in _LIFTED.items() if changed.intersection(keys)]
    if changed <= {key for name in liftable for key in _LIFTED[name]}:
        mend = f"pass --allow-changed {' '.join(liftable)} to go on with it as it is now."
    else:
        mend = f"start a new --run-dir with --init-from {folder}. "
        mend += "A run keeps each setting that the command and its --config leave out."
    if saved.card.class_names != examples.class_names:
        mend += " If its classes were the top folders, pass --labels folders."
    check_unchanged(before, now, f"Cannot resume {folder}", f"Restore what changed, or {mend}")


def describe_start(start: LoadedWeights) -> dict[str, str]:
    weights = {name: tensor.contiguous() for name, tensor in start.tensors.items()}
    described = {"file": start.path.name, "weights": f"{checksum_of(weights):08x}"}
    return described | ({"run": start.origin} if run_of(start.path) else {})


def needs_its_source(config: RunConfig) -> bool:
    """Whether the run learns from its --init-from weights, and so needs them again when it resumes."""
    return bool(config.distil or not config.data_path)


def keep_source(start: LoadedWeights | None, config: RunConfig, folder: Path) -> None:
    """Copies those weights into the run's folder, if they are of a run. That may replace them as it trains on."""
    if start and needs_its_source(config) and run_of(start.path):
        write_weights(folder / KEPT_SOURCE, start.card, {start.kind: start.tensors}, origin=start.origin)


def _is_the_start(saved: Checkpoint, weights: LoadedWeights) -> bool:
    return describe_start(weights)["weights"] == saved.training["start"]["weights"]


def _start_in(saved: Checkpoint, asked: str, config: RunConfig) -> LoadedWeights:
    """The weights that `asked` names. Of a run that has trained further since, it takes the checkpoint that this run
    began with, if that is still there."""
    recorded, source = saved.training["start"], user_path(asked)
    kept = [file for file in run_checkpoints(source) if file.name == recorded["file"]] if source.exists() else []
    return load_weights(next(iter(kept), asked), config.load_config())


def recorded_start(saved: Checkpoint, asked: str, config: RunConfig) -> LoadedWeights:
    """The weights that the run began with: its own copy, or else those that `asked` names."""
    with suppress(DamagedFile, FileNotFoundError):
        if _is_the_start(saved, start := read_native(saved.run_folder / KEPT_SOURCE, None)):
            return start
    if not _is_the_start(saved, start := _start_in(saved, asked, config)):
        raise UserError(_OTHER_START.format(asked))
    return start


def check_start(saved: Checkpoint, asked: str, config: RunConfig) -> None:
    """Raises if a resuming command's --init-from is not what the run began with. It compares checksums of the weights
    where it can, and otherwise file names. The folder of the same run passes, whichever weights it gives by now."""
    recorded = saved.training["start"]
    if recorded and user_path(asked).exists():
        start = _start_in(saved, asked, config)
        has_moved_on = user_path(asked).is_dir() or start.path.name == recorded["file"]
        if not (_is_the_start(saved, start) or (has_moved_on and start.origin == recorded.get("run"))):
            raise UserError(_OTHER_START.format(asked))
    elif user_path(asked).name != Path(saved.training["settings"].get("init_from") or "").name:
        raise UserError(_OTHER_START.format(asked))
