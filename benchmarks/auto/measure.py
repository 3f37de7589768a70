"""Compares the automatic plan with a small sweep by hand and with the papers' optimiser, at equal time.

Run it as `python benchmarks/auto/measure.py FOLDER`. It needs the Debian package dataset-fashion-mnist, and
scikit-image. Each run has one core and a process of its own, and the same command again goes on where it stopped.
"""

import json
import statistics

import torch
import yaml
from jobs import add_flags_of_many_runs, parser_for, results_of
from sets import SETS, Judge, as_tensor, pictures, write_set

import vca_gen
from vca_gen.data.likeness.search import in_chunks, nearest_pictures, thumbnails
from vca_gen.runtime.tables import Figure, Table

# Runs by hand spend no time on scores, and train on the held-out pictures too.
UNWATCHED = {"auto": False, "sample_every": 0, "max_steps": 10**6, "compile": False, "backend": "reference"}
TUNED = {"model": "SiT-Nano/4", "global_batch_size": 32, "config": "fast", "route": False}
PLAIN_BLOCK = {"norm": "layer", "mlp": "gelu", "rope": False, "qk_norm": False}
SWEEP = {
    "fast": TUNED,
    "two blocks": TUNED | {"model_options": PLAIN_BLOCK | {"depth": 2}, "lr": 5e-3},
    "two wide blocks": TUNED | {"model_options": PLAIN_BLOCK | {"depth": 2, "width": 96, "heads": 3}, "lr": 3e-3},
}
OF_THE_MODEL = ("model", "model_options", "prediction", "global_batch_size")


def settings_of(flags, name, variant):
    if variant == "auto":
        return {"score_samples": flags.score_samples} if flags.score_samples else {}
    planned = yaml.safe_load((flags.folder / name / f"auto-{flags.seeds[0]}" / "config.yaml").read_text())
    shared = UNWATCHED | {key: planned[key] for key in ("vae", "channels", "image_size", "encode")}
    return shared | ({key: planned[key] for key in OF_THE_MODEL} if variant == "papers" else SWEEP[variant])


def run(flags, name, variant, seed):
    place = flags.folder / name / f"{variant}-{seed}"
    if (record := place.with_suffix(".json")).exists():
        return json.loads(record.read_text())
    torch.set_num_threads(1)
    limits = {"max_minutes": flags.minutes} | ({"max_steps": flags.max_steps} if flags.max_steps else {})
    given = {"data_path": write_set(flags, name), "run_dir": place, "global_seed": seed, "decode_workers": 0}
    vca_gen.train(**given, **settings_of(flags, name, variant) | limits)
    pipeline = vca_gen.Pipeline.from_pretrained(place)
    labels = [index % len(pipeline.class_names) for index in range(flags.samples)]

    def drawn(scale):
        images = pipeline(
            labels, scale, seed=0, num_steps=flags.sampling_steps, sampler="dpmpp", batch_size=50, output_type="pt"
        ).images
        return (255 * images).round().byte()

    judge, samples = Judge(flags, name), drawn(1)
    found = {"step": pipeline.card.step, "distance": judge.distance(samples)}
    if variant == "auto":
        samples = drawn(None)
        found["guided"] = judge.distance(samples)
        training = in_chunks(thumbnails(as_tensor(pictures(flags, name, "train")[0][: SETS[name]])))
        found["copies"] = nearest_pictures(thumbnails(samples), training, torch.device("cpu")).share_of_copies
    record.write_text(json.dumps(found))
    return found


def prepare(flags, name):
    write_set(flags, name)
    Judge(flags, name)


def main(flags):
    def results(jobs):
        return dict(zip(jobs, results_of(run, flags, jobs), strict=True))

    sets, seeds = flags.sets, flags.seeds
    for name in sets:  # One at a time, since some share a judge.
        results_of(prepare, flags, [[name]])
    found = results([(name, "auto", seed) for seed in seeds for name in sets])
    found |= results([(name, variant, seeds[0]) for variant in SWEEP for name in sets])
    best = {name: min(SWEEP, key=lambda variant: found[name, variant, seeds[0]]["distance"]) for name in sets}
    found |= results([(name, each, seed) for seed in seeds for name in sets for each in (best[name], "papers")])

    def over_seeds(name, variant, key):
        return [found[name, variant, seed][key] for seed in seeds]

    rows = []
    for name in sets:
        ours = over_seeds(name, "auto", "distance")
        row = {"set": name, "distance": Figure.over(ours), "guided": Figure.over(over_seeds(name, "auto", "guided"))}
        row["best by hand"] = best[name]
        for title, variant in (("over it", best[name]), ("over the papers'", "papers")):
            row[title] = Figure(statistics.fmean(ours) / statistics.fmean(over_seeds(name, variant, "distance")))
        rows.append(row | {"copies": Figure.over(over_seeds(name, "auto", "copies"))})
    print(Table(rows).as_text())


if __name__ == "__main__":
    parser = parser_for(__doc__, samples=1000)
    add_flags_of_many_runs(parser)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS), help="Each is a row.")
    parser.add_argument("--sampling-steps", type=int, default=10, help="Steps of dpmpp for each sample.")
    parser.add_argument("--minutes", type=float, default=1.5, help="The time of each run.")
    parser.add_argument("--max-steps", type=int, help="Ends each run sooner than its time does.")
    parser.add_argument("--score-samples", type=int, help="Overrules the plan on the size of its own scores.")
    main(parser.parse_args())
