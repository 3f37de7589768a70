"""Races a model that is grown from 196 tokens against models that train at 784 throughout, and prints the tables.

Run it as `OMP_NUM_THREADS=1 python benchmarks/recipes/growing.py FOLDER [SEED...]`. The same command continues it.
"""

import sys
from pathlib import Path

from judge import Judge
from runs import choose_images, kept, step_costs

import vca_gen
from vca_gen.commands.comparison.race import time_to_reach
from vca_gen.data.caches.encoding import EncodeConfig, encode
from vca_gen.runtime.tables import Figure, markdown_table

FULL_STEPS, SAMPLES = 600, 300
# Each is a share of the time that FULL_STEPS steps of VCA take at full size.
SMALL_SHARE, GROWN_SHARES = 0.2, (0.33, 0.5, 0.75)
PIXELS = {"vae": "none", "channels": 1}
SHARED = PIXELS | {"model": "SiT-Nano/1", "global_batch_size": 16, "compile": False, "backend": "reference"}
SHARED |= {"sample_every": 0, "num_workers": 0, "time_sampling": "logit-normal"}
SCRATCH = {"lr": 3e-3, "betas": [0.9, 0.95], "warmup_steps": 20, "max_grad_norm": 1, "ema_warmup": True}
# Growing doubles the time shift, so the rivals get the same one.
FULL = SCRATCH | {"image_size": 28, "time_shift": 2}
VARIANTS = {"VCA": FULL, "softmax": FULL | {"attention": "softmax"}, "VCA at 14 px": SCRATCH | {"image_size": 14}}


def of_one_seed(folder, shared, judge, costs, seed):
    """The distances at equal time, and the grown model's as a curve of (share of the time, distance)."""

    def trained(name, steps, **own):
        return vca_gen.train(**shared, **own, global_seed=seed, max_steps=round(steps), run_dir=folder / name)

    def distance(name, steps, **own):
        def compute():
            pipeline = vca_gen.Pipeline.from_pretrained(trained(name, steps, **own), compile=False, backend="reference")
            how = {"num_steps": 8, "sampler": "dpmpp", "batch_size": 10, "output_type": "latent"}
            return judge.distance(pipeline([index % 10 for index in range(SAMPLES)], 1, **how).images.clamp(-1, 1))

        return kept(folder / f"{name}-{round(steps)}.json", compute)

    full = {name: distance(name, FULL_STEPS / costs[name], **VARIANTS[name]) for name in ("VCA", "softmax")}
    small = trained("small", SMALL_SHARE * FULL_STEPS / costs["VCA at 14 px"], **VARIANTS["VCA at 14 px"])
    grow = {"config": "grow", "init_from": small, "image_size": 28}
    return full, [(share, distance("grown", (share - SMALL_SHARE) * FULL_STEPS, **grow)) for share in GROWN_SHARES]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    choose_images(folder / "images")
    for part in ("train", "test"):
        encode(EncodeConfig(**PIXELS, data_path=folder / "images" / part, out=folder / "pixels" / part, image_size=28))
    judge, shared = Judge(folder / "pixels"), SHARED | {"data_path": folder / "images" / "train"}
    variants = {name: shared | own for name, own in VARIANTS.items()}
    costs = kept(folder / "growing" / "costs.json", lambda: step_costs(variants))
    print(markdown_table(["A step of", "Time"], [(name, f"{cost:.2f}") for name, cost in costs.items()]), flush=True)
    seeds = [
        of_one_seed(folder / "growing" / f"seed-{seed}", shared, judge, costs, int(seed))
        for seed in sys.argv[2:] or "012"
    ]
    rows = [(name, 1, Figure.over([full[name] for full, _ in seeds]).text()) for name in seeds[0][0]]
    for share in GROWN_SHARES:
        rows.append(("VCA, grown", share, Figure.over([dict(curve)[share] for _, curve in seeds]).text()))
    print(markdown_table(["Model", "Share of the time", "Distance"], rows))
    shares = [time_to_reach(curve, full["VCA"]) for full, curve in seeds]
    print("Share of the time in which growing reaches VCA's distance, by seed:", *shares)
    print(
        f"The judge is right on {judge.accuracy:.1%}. Real held-out images score {judge.distance_of_real_images:.1f}."
    )
