"""The whole job in small: real digits in, a trained model, a grid and two scores out."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt

from vca_gen.data.small_sets import digits, write_digits
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import run_evaluation
from vca_gen.runtime.config_files import read_config, shipped_configs
from vca_gen.runtime.files import write_json
from vca_gen.runtime.outputs import require_own
from vca_gen.runtime.pictures import save_picture
from vca_gen.runtime.settings import Settings, UserPath
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.training.train import run_training

_PER_DIGIT, _GRID_ROWS = 30, 5
_GUIDANCE, _STEPS = 2.0, 12
_SCORED = 500
_FLOW_MAP_RATE, _FLOW_MAP_SHARE = 1.5e-3, 0.3
_SHADES = " .:*#@"


class DemoConfig(Settings):
    """The settings of `vca-gen demo`."""

    out: UserPath = Path("results/demo")
    """The folder for the digits, the run and the results. The same command again resumes it."""
    max_steps: PositiveInt | None = None
    """Train for this long instead."""


def _as_text(images: np.ndarray) -> str:
    """A row of digits for a terminal."""
    levels = np.concatenate(np.pad(images, ((0, 0), (0, 0), (0, 1))), axis=1).astype(int) * len(_SHADES) // 256
    return "\n".join("".join(_SHADES[level] for level in row).rstrip() for row in levels)


def _draw(run: Path, grid: Path, **sampling: Any) -> tuple[np.ndarray, float]:
    """Writes a grid. Returns the samples, and the share that a classifier of real digits labels as requested."""
    from sklearn.svm import SVC

    labels, shown = list(range(10)) * _PER_DIGIT, 10 * _GRID_ROWS
    drawn = Pipeline.from_pretrained(run)(labels, _GUIDANCE, batch_size=100, **sampling).images
    save_picture(draw_grid(drawn[:shown], [str(label) for label in labels[:shown]], columns=10), grid)
    samples = np.stack([np.asarray(image) for image in drawn])
    real, real_labels = digits()
    classifier = SVC().fit(real.reshape(len(real), -1), real_labels)
    return samples, classifier.score(samples.reshape(len(samples), -1), labels)


def run_demo(config: DemoConfig) -> str:
    """Trains a flow on the digits, draws and scores it, and then turns it into a flow map. Returns a report."""
    out, count = config.out, 10 * _PER_DIGIT
    data, run, grid, quick_grid = out / "digits", out / "run", out / "grid.png", out / "grid-two-calls.png"
    for path, kind in {grid: "grid", quick_grid: "grid", out / "result.json": "result"}.items():
        require_own(path, "The demo's", kind)
    write_digits(data)
    settings: dict[str, Any] = read_config(str(shipped_configs()["demo"])) | {"data_path": data}
    if config.max_steps:
        settings["max_steps"] = config.max_steps
    run_training(settings | {"run_dir": run})
    samples, accuracy = _draw(run, grid, num_steps=_STEPS)
    scoring = {"ckpt": str(run), "ref": str(data), "labels": "random", "features": "pixels", "out": out / "result.json"}
    result = run_evaluation(EvaluateConfig.parse(scoring | {"num_fid_samples": _SCORED, "num_sampling_steps": _STEPS}))
    write_json(out / "result.json", result | {"classifier_accuracy": accuracy})

    steps = int(settings["max_steps"])
    settings |= {
        "objective": "flow-map",
        "objective_options": {"cfg_scale": _GUIDANCE},
        "lr": _FLOW_MAP_RATE,
        "init_from": str(run),
        "max_steps": math.ceil(steps * _FLOW_MAP_SHARE),
        "sample_every": 0,
        "run_dir": out / f"flow-map-{steps}",
    }
    quick_samples, quick_accuracy = _draw(run_training(settings), quick_grid)
    return (
        f"\n{_as_text(samples[:10])}\n\n"
        f"A classifier fitted on the real digits gives {accuracy:.1%} of {count} samples the asked class.\n"
        f"Fréchet distance on pixels, for {_SCORED} unguided samples: {result['metrics']['fd_pixels']:.3f}\n"
        f"The grid is {grid}\n\n{_as_text(quick_samples[:10])}\n\n"
        f"Those are from the same model as a flow map, in 2 network calls in place of {2 * _STEPS}. The classifier "
        f"gives {quick_accuracy:.1%} the asked class.\nTheir grid is {quick_grid}"
    )
