"""`train`, `evaluate` and `open_dataset`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vca_gen.commands.parsing import layers_of
from vca_gen.data.dataset import Dataset
from vca_gen.data.opening import DataConfig, open_examples
from vca_gen.data.survey.sizes import at_own_size, survey
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import run_evaluation
from vca_gen.training.config import TrainConfig
from vca_gen.training.train import run_training


def train(**settings: Any) -> Path:
    """Trains to the end, or resumes, exactly as `vca-gen train` does. Returns the run's folder.

    Args:
        **settings: The verb's flags as keywords, such as `model`, `data_path`, `run_dir`, `max_steps` and `config`.
    """
    return run_training(layers_of(settings, TrainConfig))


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


def _typed(result: dict[str, Any]) -> Evaluation:
    sweep = [_typed(point) for point in result.get("sweep", [])]
    more = {
        name: result[name]
        for name in ("spread", "by_class", "memorisation", "yardsticks", "findings")
        if name in result
    }
    return Evaluation(result["metrics"], result["protocol"], result["skipped"], sweep=sweep, **more)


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
