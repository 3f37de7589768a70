"""Races the automatic plan against a plain transformer and diffusers' U-Net, at equal time on one core each.

Run it as `OMP_NUM_THREADS=1 python benchmarks/photographs/race.py FOLDER CIFAR`, on an idle machine. No run scores
itself, and the judge is DINOv2. The same command again goes on where it stopped.
"""

import json
import multiprocessing
from pathlib import Path

from judged_runs import add_flags_of_the_judge, judge_features
from picture_sets import parser_for, real_pictures, written_set

import vca_gen
from vca_gen.data.caches.encoding import EncodeConfig, encode
from vca_gen.evaluation.metrics.fidelity import KernelDistance
from vca_gen.runtime.tables import Figure, Table

RIVAL = str(Path(__file__).with_name("unet.py"))
UNET = {"plugin": RIVAL, "backbone": "unet", "model": "SiT-Nano/4", "compile": False, "backend": "reference"}
UNDER_MUON = UNET | {"optimizer": "muon-for-convolutions", "lr": 3e-3, "logit_mean": 0.4}
# Each contender's share of the time, and what it has in place of the plan's own choices.
CONTENDERS = {
    "transformer": (
        1,
        {"model": "SiT-Nano/4", "model_options": {"depth": 2, "width": 96, "heads": 3}, "lr_schedule": "constant"},
    ),
    "planned": (1, {}),
    "planned-quarter": (0.25, {}),
    "planned-batch-16": (0.25, {"global_batch_size": 16}),
    "planned-batch-64": (0.25, {"global_batch_size": 64}),
    "stem": (1, {"model": "SiT-Nano/4", "model_options": {"depth": 2, "width": 96, "heads": 3, "stem": [48]}}),
    "unet-muon": (1, UNDER_MUON),
    "unet-muon-narrow": (1, UNDER_MUON | {"backbone_options": {"widths": [8, 16, 32]}}),
    "unet-muon-wide": (1, UNDER_MUON | {"backbone_options": {"widths": [24, 48, 64]}}),
    "unet-adamw": (1, UNET | {"optimizer": "adamw", "lr": 1e-3, "logit_mean": 0.4}),
}


def data_of(flags, kind, count):
    """The settings of a set. Latents are encoded once, outside any run's time."""
    folder = written_set(flags, kind, count)
    if kind != "latents":
        return {"data_path": folder}
    cache = folder.with_name("cache")
    if not (cache / "manifest.json").exists():
        encode(EncodeConfig(data_path=folder, out=cache, image_size=64, vae="ema", vae_precision="bf16"))
    return {"data_path": cache}


def judged(flags, kind, count, name, seed):
    """The run's steps, and the kernel distance of its samples to its pictures: unguided, and under internal guidance
    where the plan has given it an early head."""
    place = flags.folder / f"{kind}-{count}" / f"{name}-{flags.minutes:g}-{seed}"
    if not (record := Path(f"{place}.json")).exists():
        share, own = CONTENDERS[name]
        if kind == "latents" and "model" in own:
            own = own | {"model": "SiT-Nano/2"}
        limits = {"max_minutes": share * flags.minutes} | ({"max_steps": flags.max_steps} if flags.max_steps else {})
        given = data_of(flags, kind, count) | {"run_dir": place, "global_seed": seed, "decode_workers": 0}
        vca_gen.train(**given, **limits, **own, auto=True, keep_best=False, sample_every=0, val_every=10**6)
        pipeline = vca_gen.Pipeline.from_pretrained(place, plugin=own.get("plugin", []), vae_precision="bf16")
        names = [pipeline.class_names[index % len(pipeline.class_names)] for index in range(flags.judge_samples)]
        real = judge_features(flags, real_pictures(flags.cifar, kind, count)[0][:count][: flags.judge_samples])

        def distance_under(**guidance):
            images = pipeline(names, 1, seed=0, num_steps=8, batch_size=50, output_type="pt", **guidance).images
            return KernelDistance(real)(judge_features(flags, (255 * images).round().byte()))

        distance = distance_under()
        found = {"steps": pipeline.card.step, "distance": distance.value, "error": distance.error}
        if pipeline.card.model.early_head:
            found["guided"] = distance_under(internal_guidance=1.5).value
        record.write_text(json.dumps(found))
    return json.loads(record.read_text())


def main(flags):
    sets = [(kind, count) for kind in flags.kinds for count in flags.counts]
    for each in sets:
        data_of(flags, *each)
    jobs = [(*each, name, seed) for seed in flags.seeds for each in sets for name in flags.contenders]
    if flags.workers:
        with multiprocessing.get_context("spawn").Pool(flags.workers, maxtasksperchild=1) as pool:
            found = pool.starmap(judged, [(flags, *job) for job in jobs], 1)
    else:
        found = [judged(flags, *job) for job in jobs]
    rows = [
        {"set": f"{kind}, {count:,}", "contender": name, "seed": seed, "steps": own["steps"]}
        | {"distance": Figure(own["distance"], own["error"]), "internally guided": own.get("guided")}
        for (kind, count, name, seed), own in zip(jobs, found, strict=True)
    ]
    print(Table(rows, ["± is the standard error of the distance."]).as_text())


if __name__ == "__main__":
    parser = parser_for(__doc__)
    add_flags_of_the_judge(parser)
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=[name for name in CONTENDERS if name != "stem"]
    )
    parser.add_argument("--minutes", type=float, default=10, help="The time of a whole run.")
    parser.add_argument("--max-steps", type=int, help="Ends each run sooner than its time does.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="Each is a run of every contender.")
    parser.add_argument("--workers", type=int, default=2, help="Runs at a time. With 0 they share this process.")
    parser.set_defaults(kinds=["cifar"], counts=[5000], judge_samples=1000)
    main(parser.parse_args())
