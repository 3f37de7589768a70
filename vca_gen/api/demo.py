"""The whole job in small: real digits in, a trained model, a grid and two scores out."""

from pathlib import Path

import numpy as np

from vca_gen.data.own_folders import is_run_folder
from vca_gen.data.small_sets import digits, write_digits
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import evaluate
from vca_gen.generation.grid import draw_grid, save_picture
from vca_gen.generation.pipeline import Pipeline
from vca_gen.runtime.config_files import read_config, shipped_configs
from vca_gen.runtime.files import write_json
from vca_gen.runtime.outputs import is_json_with, require_own
from vca_gen.runtime.pictures import is_own_picture
from vca_gen.runtime.settings import Count, Settings, UserPath
from vca_gen.training.train import train

_PER_DIGIT, _GRID_ROWS, _GUIDANCE, _STEPS, _SCORED = 30, 5, 2.0, 12, 500
_SHADES = " .:*#@"


class DemoConfig(Settings):
    out: UserPath = Path("results/demo")
    """The folder for the digits, the run and the results. The same command again resumes it."""
    max_steps: Count | None = None
    """Train for this long instead."""


def _as_text(images: np.ndarray) -> str:
    """A row of digits for a terminal."""
    levels = np.concatenate(np.pad(images, ((0, 0), (0, 0), (0, 1))), axis=1).astype(int) * len(_SHADES) // 256
    return "\n".join("".join(_SHADES[level] for level in row).rstrip() for row in levels)


def run_demo(config: DemoConfig) -> str:
    from sklearn.svm import SVC

    data, run, grid = config.out / "digits", config.out / "run", config.out / "grid.png"
    if not is_run_folder(run):
        require_own(grid, "The demo's", "grid", is_own_picture("grid"))
    require_own(config.out / "result.json", "The demo's", "result", is_json_with("metrics", "protocol"))
    write_digits(data)
    length = {"max_steps": config.max_steps} if config.max_steps else {}
    train(read_config(str(shipped_configs()["demo"])) | {"data_path": data, "run_dir": run} | length)

    labels = list(range(10)) * _PER_DIGIT
    drawn = Pipeline.from_pretrained(run)(labels, _GUIDANCE, num_steps=_STEPS, batch_size=100).images
    shown = 10 * _GRID_ROWS
    save_picture(draw_grid(drawn[:shown], [str(label) for label in labels[:shown]], columns=10), grid)
    samples, (real, real_labels) = np.stack([np.asarray(image) for image in drawn]), digits()
    classifier = SVC().fit(real.reshape(len(real), -1), real_labels)
    accuracy = classifier.score(samples.reshape(len(samples), -1), labels)

    scoring = {"ckpt": str(run), "ref": str(data), "features": "pixels", "out": config.out / "result.json"}
    result = evaluate(EvaluateConfig.parse(scoring | {"num_fid_samples": _SCORED, "num_sampling_steps": _STEPS}))
    write_json(config.out / "result.json", result | {"classifier_accuracy": accuracy})
    return (
        f"\n{_as_text(samples[:10])}\n\n"
        f"A classifier fitted on the real digits gives {accuracy:.1%} of {len(labels)} samples the asked class.\n"
        f"Fréchet distance on pixels, for {_SCORED} unguided samples: {result['metrics']['fd_pixels']:.3f}\n"
        f"The grid is {grid}"
    )
