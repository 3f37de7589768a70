"""What makes a run this run, and whether a command may resume it."""

import logging
from pathlib import Path
from typing import Any

from vca_gen.data.conditions import DropoutConfig
from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.diffusion.flow import FlowConfig
from vca_gen.models.config import meanings
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import batch_indices
from vca_gen.runtime.storage.files import user_path
from vca_gen.runtime.storage.fingerprints import check_unchanged, differences, digest_array
from vca_gen.runtime.storage.tensor_files import checksum_of
from vca_gen.training.checkpoints import Checkpoint
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.loss import Loss, RecipeConfig
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.recipes.alignment import Alignment
from vca_gen.training.run_folder import BROKEN_IMAGE_MARKER
from vca_gen.weights.card import LoadedWeights, ModelCard
from vca_gen.weights.loading import load_weights, run_checkpoints

log = logging.getLogger(__name__)
PLUGINS = "the plugins' code"
CLASSES = "the number of classes"
TEACHER = "the weights of align_teacher"
# The keys that `--allow-changed` can lift.
_CONTENTS = {"data": CONTENT, "plugin": PLUGINS}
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
    }


def run_fingerprint(config: RunConfig, card: ModelCard, examples: Dataset, loss: Loss) -> dict[str, Any]:
    """The settings and digests that define the run, and so must be unchanged when it resumes."""
    teacher = next((term.teacher.fingerprint for term in loss.terms if isinstance(term, Alignment)), None)
    fixed = config.model_dump(mode="json", include=set(_FIXED_SETTINGS))
    return examples.fingerprint | _described(card) | fixed | {PLUGINS: config.plugin_digests(), TEACHER: teacher}


def seen_so_far(examples: Dataset, config: OptimizationConfig, step: int) -> str | None:
    """A digest of the files that the first `step` steps have read. None at step 0, once every file has been read, or if
    the data has no per-file digests."""
    count = step * config.global_batch_size
    if examples.digests is None or not 0 < count < len(examples):
        return None
    return digest_array(examples.digests[batch_indices(len(examples), count, config.global_seed, 0).numpy()])


def check_resume(saved: Checkpoint, now: dict[str, Any], config: TrainConfig, examples: Dataset) -> None:
    """Raises unless the run's fingerprint is `now`, but for the changes that the user has allowed."""
    recorded, folder, allowed = saved.training["identity"], saved.run_folder, set(config.allow_changed)
    if CONTENT not in recorded:
        log.warning(
            "%s is of format version 1, which knows its data by file names alone. See that they are the same.",
            saved.path,
        )
    # After a stop at a broken image, allow changed data if every file read so far is unchanged: the run is then the
    # same as if it had started on the repaired data.
    seen = saved.training["seen"]
    if seen and (folder / BROKEN_IMAGE_MARKER).exists() and seen == seen_so_far(examples, config, saved.step):
        allowed.add("data")
    # A run that predates a setting or an option was trained under its default.
    defaults = RunConfig.model_construct().model_dump(mode="json", include=set(_FIXED_SETTINGS))
    before = now | defaults | {TEACHER: None} | recorded | _described(saved.card)
    before |= {_CONTENTS[name]: now.get(_CONTENTS[name]) for name in allowed}
    liftable = [name for name, key in _CONTENTS.items() if before.get(key) != now.get(key)]
    if len(liftable) == len(differences(before, now)):
        mend = f"pass --allow-changed {' '.join(liftable)} to go on regardless."
    else:
        mend = f"start a new --run-dir with --init-from {folder}. "
        mend += "A run keeps each setting that the command and its --config leave out."
    if saved.card.class_names != examples.class_names:
        mend += " If its classes were the top folders, pass --labels folders."
    check_unchanged(before, now, f"Cannot resume {folder}", f"Restore what changed, or {mend}")


def describe_start(start: LoadedWeights) -> dict[str, str]:
    weights = {name: tensor.contiguous() for name, tensor in start.tensors.items()}
    return {"file": start.path.name, "weights": f"{checksum_of(weights):08x}"}


def recorded_start(saved: Checkpoint, asked: str, config: RunConfig) -> LoadedWeights:
    """The weights that `asked` names, which must be those that the run began with."""
    recorded, source = saved.training["start"], user_path(asked)
    # If --init-from is a run that has trained further since, use its checkpoint that this run began with.
    kept = [file for file in run_checkpoints(source) if file.name == recorded["file"]] if source.exists() else []
    start = load_weights(next(iter(kept), asked), config.load_config())
    if describe_start(start)["weights"] != recorded["weights"]:
        raise UserError(_OTHER_START.format(asked))
    return start


def check_start(saved: Checkpoint, asked: str, config: RunConfig) -> None:
    """Raises if a resuming command's --init-from is not what the run began with. It compares checksums of the weights
    where it can, and otherwise file names."""
    if saved.training["start"] and user_path(asked).exists():
        recorded_start(saved, asked, config)
    elif user_path(asked).name != Path(saved.training["settings"].get("init_from") or "").name:
        raise UserError(_OTHER_START.format(asked))
