"""The whole job in small: real digits in, a trained model, a grid and two scores out."""

import math
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from vca_gen.commands.jobs import evaluate, train
from vca_gen.commands.sample import SampleConfig, draw_samples
from vca_gen.data.small_sets import digits, write_digits
from vca_gen.runtime.settings.base import Settings, UserPath
from vca_gen.runtime.settings.config_files import read_config
from vca_gen.runtime.storage.files import read_json_object, write_json
from vca_gen.runtime.storage.outputs import require_own
from vca_gen.sampling.pipeline import Pipeline

_PER_DIGIT, _GRID_ROWS = 30, 5
_FLOW_MAP_GUIDANCE = 2.0
_SCORED = 500
_FLOW_MAP_RATE, _FLOW_MAP_SHARE = 1.5e-3, 0.4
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


def _draw(run: Path, grid: Path) -> tuple[np.ndarray, float]:
    """Writes a grid. Returns the samples, and the share that a classifier of real digits labels as requested."""
    from sklearn.svm import SVC

    labels = list(range(10)) * _PER_DIGIT
    drawn = Pipeline.from_pretrained(run)(labels, batch_size=100).images
    draw_samples(SampleConfig.parse({"ckpt": str(run), "per_class": _GRID_ROWS, "out": grid}))
    samples = np.stack([np.asarray(image) for image in drawn])
    real, real_labels = digits()
    classifier = SVC().fit(real.reshape(len(real), -1), real_labels)
    return samples, classifier.score(samples.reshape(len(samples), -1), labels)


def run_demo(config: DemoConfig) -> str:
    """Runs train, sample and evaluate on the digits, and then turns the model into a flow map. Returns a report."""
    out, count = config.out, 10 * _PER_DIGIT
    data, run, grid, quick_grid = out / "digits", out / "run", out / "grid.png", out / "grid-two-calls.png"
    for path, kind in {grid: "grid", quick_grid: "grid", out / "result.json": "result"}.items():
        require_own(path, "The demo's", kind)
    write_digits(data)
    length = {"max_steps": config.max_steps} if config.max_steps else {}
    train(config="demo", data_path=data, run_dir=run, **length)
    samples, accuracy = _draw(run, grid)
    scored = evaluate(ckpt=run, features=["filters", "pixels"], num_fid_samples=_SCORED, out=out / "result.json")
    write_json(out / "result.json", read_json_object(out / "result.json") | {"classifier_accuracy": accuracy})

    steps = config.max_steps or int(read_config("demo")["max_steps"])
    flow_map = train(
        config="one-step",
        init_from=run,
        data_path=data,
        run_dir=out / f"flow-map-{steps}",
        objective_options={"cfg_scale": _FLOW_MAP_GUIDANCE},
        lr=_FLOW_MAP_RATE,
        max_steps=math.ceil(steps * _FLOW_MAP_SHARE),
        warmup_steps=30,
        sample_every=0,
    )
    quick_samples, quick_accuracy = _draw(flow_map, quick_grid)
    return (
        f"\n{_as_text(samples[:10])}\n\n"
        f"A classifier fitted on the real digits gives {accuracy:.1%} of {count} samples the asked class.\n"
        f"Fréchet distance on pixels, for {_SCORED} samples: {scored.metrics['fd_pixels']:.3f}\n"
        f"The grid is {grid}\n\n{_as_text(quick_samples[:10])}\n\n"
        f"Those are from the same model as a flow map, in 2 network calls in place of "
        f"{scored.protocol['network_calls']:g}. The classifier gives "
        f"{quick_accuracy:.1%} the asked class.\nTheir grid is {quick_grid}"
    )
