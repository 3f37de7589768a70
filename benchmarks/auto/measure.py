"""Compares `--config auto` with a small sweep by hand and with the papers' optimiser, at equal time.

Run it as `python benchmarks/auto/measure.py FOLDER [MINUTES]`. It needs the Debian package dataset-fashion-mnist, and
scikit-image. Each run has one core and a process of its own, and the same command again goes on where it stopped.
"""

import json
import logging
import multiprocessing
import os
import re
import resource
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import yaml
from sets import SETS, Judge, as_tensor, pictures, write_set

import vca_gen
from vca_gen.evaluation.metrics.memorisation import NearestImages, thumbnails
from vca_gen.runtime.tables import Figure, Table
from vca_gen.training import train
from vca_gen.training.loop import Loop
from vca_gen.training.monitors import Monitors

SEEDS, SAMPLES = (0, 1, 2), 1000
# Runs by hand spend no time on scores, and train on the held-out pictures too.
UNWATCHED = {"sample_every": 0, "max_steps": 10**6, "compile": False, "backend": "reference"}
TUNED = {"model": "SiT-Nano/4", "global_batch_size": 32, "config": "fast", "route": False}
PLAIN_BLOCK = {"norm": "layer", "mlp": "gelu", "rope": False, "qk_norm": False}
SWEEP = {
    "fast": TUNED,
    "two blocks": TUNED | {"model_options": PLAIN_BLOCK | {"depth": 2}, "lr": 5e-3},
    "two wide blocks": TUNED | {"model_options": PLAIN_BLOCK | {"depth": 2, "width": 96, "heads": 3}, "lr": 3e-3},
}
OF_THE_MODEL = ("model", "model_options", "prediction", "global_batch_size")


def settings_of(variant, folder, name):
    if variant == "auto":
        return {}
    planned = yaml.safe_load((folder / name / "auto-0" / "config.yaml").read_text())
    shared = UNWATCHED | {key: planned[key] for key in ("vae", "channels", "image_size", "encode")}
    return shared | ({key: planned[key] for key in OF_THE_MODEL} if variant == "papers" else SWEEP[variant])


def timed(spent, function):
    def call(*arguments, **named):
        began = time.monotonic()
        result = function(*arguments, **named)
        spent["watching"] += time.monotonic() - began
        return result

    return call


def run(folder, minutes, name, variant, seed):
    place = folder / name / f"{variant}-{seed}"
    if (record := place.with_suffix(".json")).exists():
        return json.loads(record.read_text())
    torch.set_num_threads(1)
    logging.basicConfig(filename=place.with_suffix(".log"), filemode="w", level="INFO")
    spent, began = Counter(), time.monotonic()
    with (
        mock.patch.object(Loop, "_run_side_jobs", timed(spent, Loop._run_side_jobs)),
        mock.patch.object(Monitors, "__init__", timed(spent, Monitors.__init__)),
        mock.patch.object(Monitors.judge, "func", timed(spent, Monitors.judge.func)),
        mock.patch.object(train, "finish", timed(spent, train.finish)),
    ):
        given = {"data_path": folder / name / "pictures", "run_dir": place, "max_minutes": minutes, "global_seed": seed}
        vca_gen.train(decode_workers=0, **given, **settings_of(variant, folder, name))
    seconds, memory = time.monotonic() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pipeline = vca_gen.Pipeline.from_pretrained(place)
    labels = [index % len(pipeline.class_names) for index in range(SAMPLES)]
    found = {"watching": spent["watching"] / seconds, "step": pipeline.card.step}

    def drawn(scale):
        images = pipeline(labels, scale, num_steps=10, sampler="dpmpp", batch_size=50, output_type="pt").images
        return (255 * images).round().byte()

    judge, samples = Judge(name, folder), drawn(1)
    found["distance"] = judge.distance(samples)
    if variant == "auto":
        samples = drawn(None)
        found["guided"] = judge.distance(samples)
        search = NearestImages(thumbnails(samples), torch.device("cpu"))
        search.add(thumbnails(as_tensor(pictures(name, "train")[0][: min(SETS[name], 3000)])))
        found["copies"] = search.matches().share_of_copies
        plan = place.with_suffix(".log").read_text()
        expected = re.search(r"about ([\d,]+) steps.*up to ([\d.]+) minutes, ([\d.]+) (.)B of memory", plan, re.S)
        last_step = json.loads((place / "metrics.jsonl").read_text().splitlines()[-1])["step"]
        found["steps"] = int(expected[1].replace(",", "")) / last_step
        found["time"] = 60 * float(expected[2]) / seconds
        found["memory"] = float(expected[3]) * {"G": 1e9, "M": 1e6}[expected[4]] / memory
    record.write_text(json.dumps(found))
    return found


def prepare(folder, name):
    write_set(name, folder / name / "pictures")
    Judge(name, folder)


def main(folder, minutes):
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:

        def results(jobs):
            return dict(zip(jobs, pool.starmap(run, [(folder, minutes, *job) for job in jobs], 1), strict=True))

        for name in SETS:
            pool.apply(prepare, (folder, name))
        found = results([(name, "auto", seed) for seed in SEEDS for name in SETS])
        found |= results([(name, variant, 0) for variant in SWEEP for name in SETS])
        best = {name: min(SWEEP, key=lambda variant: found[name, variant, 0]["distance"]) for name in SETS}
        found |= results([(name, each, seed) for seed in SEEDS for name in SETS for each in (best[name], "papers")])

    def over_seeds(name, variant, key):
        return [found[name, variant, seed][key] for seed in SEEDS]

    rows = []
    for name in SETS:
        ours = over_seeds(name, "auto", "distance")
        row = {"set": name, "distance": Figure.over(ours), "guided": Figure.over(over_seeds(name, "auto", "guided"))}
        row["best by hand"] = best[name]
        for title, variant in (("over it", best[name]), ("over the papers'", "papers")):
            row[title] = Figure(statistics.fmean(ours) / statistics.fmean(over_seeds(name, variant, "distance")))
        keys = ("copies", "watching", "steps", "time", "memory")
        rows.append(row | {key: Figure.over(over_seeds(name, "auto", key)) for key in keys})
    print(Table(rows).as_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else 1.5)
