"""The exceptions that the command line prints without a traceback, and parts of their messages."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

log = logging.getLogger(__name__)
# Maps other tools' names for a setting to ours. The first of ours that the command has is suggested.
_OTHER_TOOLS_NAMES = {
    name: ours.split()
    for names, ours in {
        "learning_rate base_lr blr": "lr",
        "guidance_scale guidance cfg": "cfg_scale",
        "num_inference_steps inference_steps num_steps sampling_steps": "num_steps num_sampling_steps preview_steps",
        "num_sampling_steps": "preview_steps",
        "seed generator": "global_seed seed",
        "steps": "max_steps num_sampling_steps",
        "max_train_steps train_steps iterations": "max_steps",
        "num_epochs num_train_epochs": "epochs",
        "batch_size batch train_batch_size": "global_batch_size batch_size",
        "gradient_accumulation_steps accum_iter": "micro_batch_size",
        "gradient_checkpointing": "activation_checkpointing",
        "mixed_precision dtype torch_dtype": "precision",
        "feature_path features_path data_dir train_data_dir data dataset": "data_path",
        "resolution img_size": "image_size",
        "output_dir outdir output": "run_dir out",
        "checkpoint": "ckpt",
        "checkpointing_steps": "ckpt_every",
        "lr_scheduler": "lr_schedule",
        "lr_warmup_steps": "warmup_steps",
        "cfg_prob class_dropout_prob": "label_dropout",
        "num_samples num_images": "num_fid_samples per_class",
        "labels classes": "class_labels",
    }.items()
    for name in names.split()
}


class UserError(ValueError):
    """Something the user can mend. The command line prints it without a traceback."""


class Diverged(UserError):
    """A model whose loss, weights or samples are not finite."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing when none is near."""
    by_folded = {name.casefold(): name for name in known}
    dashed, key = word.startswith("--"), word.removeprefix("--").replace("-", "_")
    synonyms = ["--" + name.replace("_", "-") if dashed else name for name in _OTHER_TOOLS_NAMES.get(key, [])]
    nearest = [name for name in synonyms if name in by_folded]
    nearest += difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.55)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def first_few(names: Sequence[str], count: int) -> str:
    """The first `count` names with commas between, and an ellipsis if there are more."""
    shown = ", ".join(names[:count])
    return f"{shown}, ..." if len(names) > count else shown


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def side_job(missing: str) -> Iterator[None]:
    """Turns an error in a preview, plot or score into the warning "No <missing>: ...", so the main work goes on."""
    try:
        yield
    except Exception as error:
        log.warning("No %s: %s", missing, first_line(error))


@contextmanager
def second_set_flags(names: Mapping[str, str]) -> Iterator[None]:
    """Adds to an error about a second data set what that set's own flags are, such as --val-split for --split."""
    try:
        yield
    except UserError as error:
        notes = [f"For this set, {usual} is called {own}." for usual, own in names.items() if usual in str(error)]
        raise type(error)(" ".join([str(error), *notes])) from None


def import_extra(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {module} ({error}). Run: pip install {module}") from error


class Interrupted(Exception):
    """The run was asked to stop, and has saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
