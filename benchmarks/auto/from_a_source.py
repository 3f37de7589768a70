"""Converts a trained softmax model to VCA, grows it, and fine-tunes it, against training from scratch.

Run it as `python benchmarks/auto/from_a_source.py FOLDER`. It needs the Debian package dataset-fashion-mnist. Each run
has one core, and its cost is its processor time. The same command again goes on where it stopped.
"""

import json
import math
import shutil
import time
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DPMSolverMultistepScheduler  # noqa: F401 (so that importing it is no part of a run's cost)
from jobs import add_flags_of_many_runs, parser_for, results_of
from PIL import Image
from sets import Judge, as_tensor, pictures

import vca_gen
from vca_gen.data.small_sets import FASHION_CLASSES, write_class_folders
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.runtime.tables import Figure, Table
from vca_gen.training.callbacks.conversion import ConversionReport
from vca_gen.training.trials import TrainingJob
from vca_gen.weights.native import checkpoints_in

SMALL, LARGE = 14, 28
SEEN, UNSEEN = (0, 1, 3, 4, 7), (2, 5, 6, 8, 9)
# Each set's classes, its pictures' side and their number.
SETS = {
    "all": (range(10), SMALL, 12_000),
    "large": (range(10), LARGE, 12_000),
    "seen": (SEEN, SMALL, 12_000),
    "unseen": (UNSEEN, SMALL, 200),
}
QUIET = {"sample_every": 0, "compile": False, "backend": "reference", "decode_workers": 0, "global_batch_size": 16}
SMALL_MODEL = {"model": "SiT-Nano/1", "model_options": {"depth": 2}, "vae": "none", "channels": 1}
MUON = {"optimizer": "muon", "lr_by_width": 0.15, "betas": [0.9, 0.95], "max_grad_norm": 1, "warmup_steps": 10}
FROM_SCRATCH = SMALL_MODEL | MUON
TEACHER = FROM_SCRATCH | {"attention": "softmax", "image_size": SMALL, "max_steps": 4000, "ckpt_every": 2000}
UNWATCHED = {"keep_best": False, "auto": False}
WITH_DATA = {"fit_steps": 250, "max_steps": 370, "global_batch_size": 8}
WITHOUT_DATA = {"fit_steps": 250, "max_steps": 750, "global_batch_size": 8, "source_samples": 10_000}
LARGE_FROM_SCRATCH = {"image_size": LARGE, "max_steps": 450}
GROWING = {"max_steps": 120, "ckpt_every": 40}
SMALL_SET_FROM_SCRATCH = {"max_steps": 2000, "ckpt_every": 500}
FINE_TUNING = {"max_steps": 1200, "ckpt_every": 300}
ONLY_BIASES = {"trainable": ["*.bias", "y_embedder.*"], "lr": 0.015, "max_steps": 300}
LENGTHS = ("max_steps", "ckpt_every", "fit_steps", "source_samples")


def real(flags, name, split):
    classes, side, count = SETS[name]
    images, labels, _ = pictures(flags, "fashion", split)
    chosen = np.flatnonzero(np.isin(labels, classes))[: count if split == "train" else None]
    resized = [Image.fromarray(image).resize((side, side), Image.Resampling.BOX) for image in images[chosen]]
    return np.stack(resized), labels[chosen]


def judge_of(flags, name):
    judge = Judge(flags, "fashion")
    judge.take_reference(enlarged(as_tensor(real(flags, name, "test")[0])))
    return judge


def enlarged(images):
    return F.interpolate(images.float(), size=LARGE, mode="bilinear")


@torch.no_grad()
def held_out_loss(flags, pipeline, name):
    images, labels = (each[: flags.samples] for each in real(flags, name, "test"))
    data, t = as_tensor(images) / 127.5 - 1, (torch.arange(len(images)) + 0.5) / len(images)
    y = torch.tensor([pipeline.class_names.index(FASHION_CLASSES[label]) for label in labels])
    noise = torch.randn(data.shape, generator=torch.Generator().manual_seed(0))
    x = torch.lerp(noise, data, t[:, None, None, None])
    outputs = [pipeline.model(*batch)[:, :1] for batch in zip(x.split(25), t.split(25), y.split(25), strict=True)]
    return F.mse_loss(torch.cat(outputs), data - noise).item()


def distance(flags, name, checkpoint, share, scale=1, **options):
    """The distance of that share of --samples."""
    count = max(2, round(share * flags.samples))
    pipeline = vca_gen.Pipeline.from_pretrained(checkpoint, compile=False, **options)
    labels = [index % len(pipeline.class_names) for index in range(count)]
    images = pipeline(labels, scale, seed=0, num_steps=flags.sampling_steps, batch_size=20, output_type="pt").images
    return judge_of(flags, name).distance(enlarged(255 * images))


def run(flags, title, name, settings, share):
    """Trains, and gives the cost, the last held-out loss, and the step and distance of each checkpoint."""
    folder = flags.folder
    place, record = folder / title, folder / f"{title}.json"
    if not record.exists():
        torch.set_num_threads(1)
        shutil.rmtree(place, ignore_errors=True)
        data = {} if "source_samples" in settings else {"data_path": folder / name}
        settings = QUIET | settings
        settings |= {key: math.ceil(settings[key] * flags.share_of_steps) for key in LENGTHS if key in settings}
        settings["global_batch_size"] = min(settings["global_batch_size"], flags.batch)
        began = time.process_time()
        # The report that closes a conversion is no part of its cost.
        with mock.patch.multiple(ConversionReport, start=mock.Mock(), __call__=mock.Mock()):
            vca_gen.train(run_dir=place, **data, **settings)
        found = {"seconds": time.process_time() - began}
        checkpoints = checkpoints_in(place / "checkpoints")
        found["curve"] = [(int(each.stem), distance(flags, name, each, share)) for each in checkpoints]
        if name == "all":
            found["loss"] = held_out_loss(flags, vca_gen.Pipeline.from_pretrained(checkpoints[-1]), name)
        record.write_text(json.dumps(found))
    return json.loads(record.read_text())


def write_sets(flags):
    folder = flags.folder
    for name in SETS:
        if not (folder / name).exists():
            images, labels = real(flags, name, "train")
            classes = sorted(set(labels))
            names = [FASHION_CLASSES[label] for label in classes]
            write_class_folders(folder / name, images, np.searchsorted(classes, labels), names)
    Judge(flags, "fashion")


def time_to_reach(goal, result):
    """The seconds after which a run's distance first fell to the goal, by interpolation. Infinite if it never did."""
    curve = result["curve"]
    seconds_a_step = result["seconds"] / curve[-1][0]
    for (before, above), (step, value) in zip([curve[0], *curve], curve, strict=False):
        if value <= goal:
            share = (above - goal) / (above - value) if step > before else 0
            return seconds_a_step * (before + share * (step - before))
    return math.inf


def bytes_in_training(model, trainable):
    """Those of weights, gradients, the optimiser and the average after a step, for four blocks of that model."""
    config = ModelConfig.parse(shape_of(model) | {"depth": 4, "input_size": 4})
    job = TrainingJob(model=config, precision="fp32", batch=1, trainable=trainable)
    step = job.step_to_time(Speedups(), 1, torch.device("cpu"))
    step()
    trainer = step.func
    weights = [*trainer.model.parameters(), *trainer.ema.model.parameters()]
    tensors = [*weights, *(each.grad for each in weights if each.grad is not None), *trainer.optimizer.state().values()]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def main(flags):
    folder, seeds = flags.folder, flags.seeds

    def converting(steps):
        return {"config": "to-vca", "init_from": folder / "teacher"} | steps

    def growing(seed):
        return {"config": "grow", "init_from": folder / f"converted-{seed}", "image_size": LARGE} | GROWING

    tuning = {"config": "fine-tune", "init_from": folder / "source"} | UNWATCHED | FINE_TUNING

    def results(jobs):
        return dict(zip(jobs, results_of(run, flags, [(title, *job) for title, job in jobs.items()]), strict=True))

    def seeded(title, name, settings, share):
        return {f"{title}-{seed}": (name, settings(seed) | {"global_seed": seed}, share) for seed in seeds}

    results_of(write_sets, flags, [[]])
    found = results({"teacher": ("all", TEACHER, 1), "source": ("seen", TEACHER, 1)})
    found |= results(
        seeded("large", "large", lambda _: FROM_SCRATCH | LARGE_FROM_SCRATCH, 0.3)
        | seeded("small-set", "unseen", lambda _: TEACHER | SMALL_SET_FROM_SCRATCH, 0.5)
        | seeded("converted", "all", lambda _: converting(WITH_DATA), 1)
        | seeded("without-data", "all", lambda _: converting(WITHOUT_DATA), 1)
        | seeded("tuned", "unseen", lambda _: tuning, 0.5)
        | {"biases": ("unseen", tuning | ONLY_BIASES, 0.5)}
    )
    found |= results(seeded("grown", "large", growing, 0.3))

    def of(title):
        return [found[f"{title}-{seed}"] for seed in seeds]

    teacher, rows = found["teacher"], []
    print(f"The teacher's steps and distances: {teacher['curve']}. Its held-out loss: {teacher['loss']:.4f}")
    for title in ("converted", "without-data"):
        row = {key: Figure.over([each[key] / teacher[key] for each in of(title)]) for key in ("seconds", "loss")}
        row["distance"] = Figure.over([each["curve"][-1][1] / teacher["curve"][-1][1] for each in of(title)])
        rows.append({"over the teacher's": title} | row)
    print(Table(rows).as_text())
    free = [{"seconds": 0}] * len(seeds)
    for ours, rival, before in (("grown", "large", of("converted")), ("tuned", "small-set", free)):
        shares = []
        for own, theirs, earlier in zip(of(ours), of(rival), before, strict=True):
            best = min(value for _, value in theirs["curve"])
            shares.append((earlier["seconds"] + time_to_reach(best, own)) / time_to_reach(best, theirs))
            print(f"{ours}: {own['curve']}, and from scratch: {theirs['curve']}")
        print(f"{ours}: shares of the time to the best distance from scratch: {[round(each, 3) for each in shares]}")
    print(f"tuned, with only biases and classes trained: {found['biases']['curve']}")
    for guide in (None, folder / "source"):
        guided = distance(flags, "unseen", folder / f"tuned-{seeds[0]}", 0.5, 1.5, guide=guide)
        print(f"tuned, and guided by {'the source' if guide else 'itself'}: {guided:.3g}")
    share = bytes_in_training(flags.weighed, ONLY_BIASES["trainable"]) / bytes_in_training(flags.weighed, [])
    print(f"Memory with only biases and classes trained, over that with all: {share:.3f}")


if __name__ == "__main__":
    parser = parser_for(__doc__, samples=1000)
    add_flags_of_many_runs(parser)
    parser.add_argument("--share-of-steps", type=float, default=1, help="Multiplies the length of every run.")
    parser.add_argument("--sampling-steps", type=int, default=8, help="Steps of the default sampler for each sample.")
    parser.add_argument("--batch", type=int, default=16, help="The largest batch of any run.")
    parser.add_argument("--weighed", default="SiT-XL/2", help="The model whose memory in training is counted.")
    main(parser.parse_args())
