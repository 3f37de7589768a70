"""The data, runs and scores of the recipes' comparison. Each piece is kept in one folder, and made only once."""

import functools
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from judge import Judge
from stored_teacher import stored_teacher

import vca_gen
from vca_gen.commands.parsing import layers_of
from vca_gen.data.small_sets import FASHION_CLASSES, write_fashion_mnist
from vca_gen.runtime.devices import default_device
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.storage.files import write_json
from vca_gen.runtime.timing import milliseconds_by_turns
from vca_gen.training.config import TrainConfig
from vca_gen.training.planning.planner import plan_run
from vca_gen.training.recipes.alignment import Teacher
from vca_gen.training.tracking import read_metrics
from vca_gen.training.trials import TrainingJob

IMAGES_A_CLASS = {"train": 400, "test": 50}
TEACHER, GRID, SAMPLES = "facebook/dinov2-small", (8, 8), 1000
SHARED = {
    "model": "SiT-Nano/1",
    "model_options": {"depth": 6},
    "global_batch_size": 32,
    "compile": True,
    "ckpt_every": 100,
    "log_every": 50,
    "val_every": 10**6,
    "sample_every": 0,
    "num_workers": 0,
}


def choose_images(folder: Path) -> None:
    """Writes the first images of each Fashion-MNIST class to `folder`, unless it exists."""
    if folder.exists():
        return
    everything = folder.with_name("all-images")
    write_fashion_mnist(everything)
    for part, count in IMAGES_A_CLASS.items():
        for name in FASHION_CLASSES:
            for path in sorted((everything / part / name).iterdir())[count:]:
                path.unlink()
    shutil.move(everything, folder)


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, which is stored in `path` and computed only once."""
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_text())


def step_costs(variants: dict[str, dict[str, Any]]) -> dict[str, float]:
    """The median step under each variant's settings over that of the first, timed by turns."""
    steps, device = [], default_device()
    for settings in variants.values():
        plan = plan_run(layers_of(settings | {"max_steps": 1}, TrainConfig), None, current_processes())
        config, size = plan.config, plan.config.global_batch_size
        job = TrainingJob.of_run(config, plan.card.model, size, device)
        steps.append(job.step_to_time(config.asked_speedups(device), size, device))
    seconds = milliseconds_by_turns(steps, 40)
    return {name: each / seconds[0] for name, each in zip(variants, seconds, strict=True)}


class Runs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Every variant compiles the same few functions again.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
        choose_images(folder / "images")
        if not (folder / "latents" / "judge.safetensors").exists():
            for part in IMAGES_A_CLASS:
                places = [folder / "images" / part, "--out", folder / "latents" / part]
                how = ["--image-size", "64", "--vae-precision", "bf16"]
                subprocess.run([sys.executable, "-m", "vca_gen", "encode", *places, *how], check=True)
        self.judge = Judge(folder / "latents")

    @functools.cached_property
    def stored_teacher(self) -> AbstractContextManager[Any]:
        return stored_teacher(TEACHER, GRID, self.folder / "latents" / "train", self.folder / "teacher.safetensors")

    @functools.cached_property
    def _teacher(self) -> Teacher:
        return Teacher(TEACHER)

    def run_the_real_teacher(self) -> None:
        """On one batch."""
        self._teacher(
            torch.zeros(SHARED["global_batch_size"], 3, 64, 64, dtype=torch.uint8, device=default_device()), GRID
        )

    def settings(self, own: dict[str, Any]) -> dict[str, Any]:
        data = {"data_path": self.folder / "latents" / "train", "val_path": self.folder / "latents" / "test"}
        return SHARED | data | own | {"model_options": SHARED["model_options"] | own.get("model_options", {})}

    def _checkpoint(self, name: str, seed: int, step: int) -> Path:
        return self.folder / "runs" / name / f"seed-{seed}" / "checkpoints" / f"{step:07d}.safetensors"

    def pipeline(self, name: str, seed: int, step: int) -> vca_gen.Pipeline:
        return vca_gen.Pipeline.from_pretrained(self._checkpoint(name, seed, step), compile=True)

    def distance(self, name: str, seed: int, step: int, sampler: str = "dpmpp", solver_steps: int = 8) -> float:
        path = self.folder / "runs" / name / f"seed-{seed}" / f"distance-{step}-{sampler}-{solver_steps}.json"
        if not path.exists():
            labels = [index % len(FASHION_CLASSES) for index in range(SAMPLES)]
            how = {"num_steps": solver_steps, "sampler": sampler, "batch_size": 50, "output_type": "latent"}
            write_json(
                path, {"distance": self.judge.distance(self.pipeline(name, seed, step)(labels, 1, **how).images)}
            )
        return json.loads(path.read_text())["distance"]

    def trained(
        self, name: str, own: dict[str, Any], seed: int, steps: Sequence[int]
    ) -> tuple[float, dict[int, float]]:
        """The run's last held-out loss, and its distance at each of those steps."""
        run = self.folder / "runs" / name / f"seed-{seed}"
        if not self._checkpoint(name, seed, own["max_steps"]).exists():
            with self.stored_teacher:
                vca_gen.train(**self.settings(own), global_seed=seed, run_dir=run)
        return read_metrics(run)[-1]["val_loss"], {step: self.distance(name, seed, step) for step in steps}
