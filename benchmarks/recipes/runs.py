"""The data, runs and scores of the recipes' comparison. Each piece is kept in one folder, and made only once."""

import argparse
import functools
import json
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from judge import Judge
from stored_teacher import stored_teacher

import vca_gen
from vca_gen.commands.parsing import layers_of
from vca_gen.data.caches.encoding import EncodeConfig, encode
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

PARTS, GRID = ("train", "test"), (8, 8)
SHARED = {
    "model": "SiT-Nano/1",
    "log_every": 50,
    "val_every": 10**6,
    "sample_every": 0,
    "num_workers": 0,
}


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="Where the data, the judge and the runs are kept.")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Each is a run of every variant.")
    add("--share-of-steps", type=float, default=1, help="Multiplies the length of every run.")
    add("--batch", type=int, default=32, help="The runs' batch.")
    add("--depth", type=int, default=6, help="Blocks of the model. few_steps.py always has 4.")
    add("--sampling-steps", type=int, default=8, help="Steps of dpmpp behind a distance.")
    add("--samples", type=int, default=1000, help="Samples behind a distance.")
    add("--images", type=int, nargs=2, default=[400, 50], help="Images of each class to train on, and to hold out.")
    add("--judge-epochs", type=int, default=20, help="The length of the judge's training.")
    add("--rounds", type=int, default=40, help="Turns in which the variants' steps are timed.")
    add("--vae", default="ema", help="A VAE with a stride of 8.")
    return parser


def choose_images(folder: Path, counts: Sequence[int]) -> None:
    """Writes the first images of each Fashion-MNIST class to `folder`, unless it exists."""
    if folder.exists():
        return
    everything = folder.with_name("all-images")
    write_fashion_mnist(everything)
    for part, count in zip(PARTS, counts, strict=True):
        for name in FASHION_CLASSES:
            for path in sorted((everything / part / name).iterdir())[count:]:
                path.unlink()
    shutil.move(everything, folder)


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, which is stored in `path` and computed only once."""
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_text())


def step_costs(variants: dict[str, dict[str, Any]], rounds: int) -> dict[str, float]:
    """The median step under each variant's settings over that of the first, timed by turns."""
    steps, device = [], default_device()
    for settings in variants.values():
        plan = plan_run(layers_of(settings | {"max_steps": 1}, TrainConfig), None, current_processes())
        config, size = plan.config, plan.config.global_batch_size
        job = TrainingJob.of_run(config, plan.card.model, size, device)
        steps.append(job.step_to_time(config.asked_speedups(device), size, device))
    seconds = milliseconds_by_turns(steps, rounds)
    return {name: each / seconds[0] for name, each in zip(variants, seconds, strict=True)}


class Runs:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.folder = flags, flags.folder.resolve()
        images, latents = self.folder / "images", self.folder / "latents"
        choose_images(images, flags.images)
        if not (latents / "judge.safetensors").exists():
            how = {"image_size": 64, "vae": flags.vae, "vae_precision": "bf16"}
            for part in PARTS:
                encode(EncodeConfig.parse(how | {"data_path": images / part, "out": latents / part}))
        self.judge = Judge(latents, flags.judge_epochs)
        self.labels = [index % len(FASHION_CLASSES) for index in range(flags.samples)]

    def steps(self, count: float) -> int:
        """That many steps, under --share-of-steps."""
        return math.ceil(round(count) * self.flags.share_of_steps)

    @functools.cached_property
    def stored_teacher(self) -> AbstractContextManager[Any]:
        return stored_teacher(
            self.flags.teacher, GRID, self.folder / "latents" / "train", self.folder / "teacher.safetensors"
        )

    @functools.cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self.flags.teacher)

    def run_the_real_teacher(self) -> None:
        """On one batch."""
        self._teacher(torch.zeros(self.flags.batch, 3, 64, 64, dtype=torch.uint8, device=default_device()), GRID)

    def settings(self, own: dict[str, Any]) -> dict[str, Any]:
        data = {"data_path": self.folder / "latents" / "train", "val_path": self.folder / "latents" / "test"}
        own = {"global_batch_size": self.flags.batch} | own
        return SHARED | data | own | {"model_options": {"depth": self.flags.depth} | own.get("model_options", {})}

    def _checkpoint(self, name: str, seed: int, step: int) -> Path:
        return self.folder / "runs" / name / f"seed-{seed}" / "checkpoints" / f"{step:07d}.safetensors"

    def pipeline(self, name: str, seed: int, step: int) -> vca_gen.Pipeline:
        return vca_gen.Pipeline.from_pretrained(self._checkpoint(name, seed, step), compile=self.flags.compile)

    def distance(self, name: str, seed: int, step: int, sampler: str, solver_steps: int) -> float:
        path = self.folder / "runs" / name / f"seed-{seed}" / f"distance-{step}-{sampler}-{solver_steps}.json"
        if not path.exists():
            how = {"num_steps": solver_steps, "sampler": sampler, "batch_size": 50, "output_type": "latent"}
            write_json(
                path,
                {
                    "distance": self.judge.distance(
                        self.pipeline(name, seed, step)(self.labels, 1, seed=0, **how).images
                    )
                },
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
        distances = {step: self.distance(name, seed, step, "dpmpp", self.flags.sampling_steps) for step in steps}
        return read_metrics(run)[-1]["val_loss"], distances
