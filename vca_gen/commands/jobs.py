"""`train`, `compare`, `evaluate` and `open_dataset`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vca_gen.commands.comparison.entries import CompareConfig
from vca_gen.commands.comparison.outputs import Comparison
from vca_gen.commands.comparison.run import run_comparison
from vca_gen.commands.parsing import layers_of
from vca_gen.data.dataset import Dataset
from vca_gen.data.opening import DataConfig, open_examples
from vca_gen.data.sources.arrays import ArrayImages, as_pictures
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.survey.sizes import at_own_size, survey
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import run_evaluation
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import messages_shown
from vca_gen.runtime.storage.files import atomic_write, user_path
from vca_gen.runtime.storage.fingerprints import digest_array, digest_of
from vca_gen.runtime.tables import Figure, Table
from vca_gen.training.config import TrainConfig
from vca_gen.training.train import run_training


def _stored_arrays(images: Any, labels: Any, beside: Path) -> Path:
    """Writes the arrays to a file that is named by their content, so that the run can always read them again."""
    if hasattr(images, "detach"):
        images = images.detach().cpu()
    try:
        stacked = np.asarray(images)
    except ValueError:
        raise UserError("The images must all have one size. Save pictures of several sizes in a folder.") from None
    arrays: dict[str, Any] = {"images": as_pictures(stacked, "images")}
    if labels is not None:
        arrays["labels"] = np.asarray(labels.tolist() if hasattr(labels, "tolist") else list(labels))
        if arrays["labels"].dtype == object:
            raise UserError("The labels must be all names or all numbers, with none missing.")
    ArrayImages(
        Path("images"), ReadConfig(literal_labels=True), arrays["images"], arrays.get("labels")
    )  # It checks them.
    path = beside / f"pictures-{digest_of([[each.shape, digest_array(each)] for each in arrays.values()])[:8]}.npz"
    if not path.exists():
        with atomic_write(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)
    return path


@messages_shown()
def train(images: Any = None, **settings: Any) -> Path:
    """Trains to the end, or resumes, exactly as `vca-gen train` does. Returns the run's folder.

    Args:
        images: In place of `data_path`: uint8 (count, height, width[, channels]), or a tensor. `labels` is then a name
            or an index for each, or is left out for one class. They are saved in an .npz file beside the run's folder.
        **settings: The verb's flags as keywords, such as `model`, `data_path`, `run_dir`, `max_steps` and `config`.
    """
    if images is not None:
        if settings.get("data_path") or isinstance(settings.get("labels"), str | os.PathLike):
            raise UserError("images takes the place of data_path, and its labels are a sequence with one for each.")
        beside = user_path(settings.get("results_dir") or "results")
        if settings.get("run_dir"):
            beside = user_path(settings["run_dir"]).absolute().parent
        settings["data_path"] = _stored_arrays(images, settings.pop("labels", None), beside)
    return run_training(layers_of(settings, TrainConfig))


@messages_shown()
def compare(**settings: Any) -> Comparison | None:
    """Trains and scores each variant, exactly as `vca-gen compare` does. Under `report=False` it returns nothing.

    Args:
        **settings: The verb's flags as keywords, such as `data_path`, `out` and `seeds`.
    """
    return run_comparison(CompareConfig.resolve(layers_of(settings, CompareConfig)))


@dataclass(frozen=True)
class Evaluation:
    """What `result.json` holds."""

    metrics: dict[str, float]
    """Such as `fid` or `fd_pixels`: the mean over seeds, at a sweep's best point."""
    protocol: dict[str, Any]
    """How the samples were made and what they were measured against."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each metric that the reference could not support."""
    spread: dict[str, float] = field(default_factory=dict)
    """The standard deviation of each metric, where there were several seeds."""
    sweep: list["Evaluation"] = field(default_factory=list)
    """Every point, where there were several."""
    by_class: list[dict[str, Any]] = field(default_factory=list)
    """Under `by_class`: each class's distances and counts, the worst first."""
    memorisation: dict[str, Any] = field(default_factory=dict)
    """Where the training images are known: whether the model copies them, and the closest pairs."""
    yardsticks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Where the reference has images: each metric for equally many `samples`, `real` pictures and `noise`."""
    findings: list[str] = field(default_factory=list)
    """What the figures show, in sentences."""

    def _repr_html_(self) -> str:
        rows = [{"metric": name, "value": Figure(value, self.spread.get(name))} for name, value in self.metrics.items()]
        return Table(rows, self.findings).as_html()


def _typed(result: dict[str, Any]) -> Evaluation:
    sweep = [_typed(point) for point in result.get("sweep", [])]
    more = {
        name: result[name]
        for name in ("spread", "by_class", "memorisation", "yardsticks", "findings")
        if name in result
    }
    return Evaluation(result["metrics"], result["protocol"], result["skipped"], sweep=sweep, **more)


@messages_shown()
def evaluate(**settings: Any) -> Evaluation:
    """Scores a model or existing images, exactly as `vca-gen evaluate` does, and also writes `out`.

    Args:
        **settings: The verb's flags as keywords, such as `ckpt` or `samples`, `ref`, `features` and `num_fid_samples`.
    """
    return _typed(run_evaluation(EvaluateConfig.resolve(layers_of(settings, EvaluateConfig))))


def open_dataset(path: str | os.PathLike[str], **settings: Any) -> Dataset:
    """Opens images or a latent cache as a dataset, whose items are (tensor, label) as the model sees them.

    Args:
        path: Whatever `--data-path` takes.
        **settings: `image_size`, `vae`, `channels` and the other flags that say how data is read.
    """
    config = DataConfig.parse(settings | {"data_path": path})
    found = survey(config)
    return open_examples(at_own_size(config, found), source=found.source)
