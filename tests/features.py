"""Each main feature, through training and drawing, on whichever device the jobs take. Each gives its pictures."""

from pathlib import Path

import numpy as np
import torch
from helpers import cli, logged, train, write_images
from PIL import Image

import vca_gen
from vca_gen import Pipeline

PLAIN = ["--max-steps", 2, "--log-every", 1, "--num-workers", 0, "--model-options", "depth=3"]


def _trained(data, name, *flags, **options):
    """A run with a held-out loss, which as a side job could otherwise fail with only a warning."""
    run = train(
        data, Path(name), *PLAIN, "--val-share", 0.2, "--sample-every", 2, "--preview-steps", 2, *flags, **options
    )
    assert logged(run, "val_loss") and list((run / "samples").iterdir())
    return run


def _drawn(run, labels=(0, 1), **options):
    pipeline = Pipeline.from_pretrained(run)
    return pipeline(labels, **{"seed": 0, "num_steps": 2, "output_type": "np"} | options).images


def diffusion(data, **_):
    run = _trained(data, "run", model="DiT-Nano/2")
    return [_drawn(run, sampler=sampler) for sampler in ("ddpm", "ddim", "dpmpp")]


def flow_and_scores(data, **_):
    run = _trained(
        data,
        "run",
        "--early-head",
        1,
        "--posthoc-ema",
        "--score-ref",
        data,
        "--features",
        "pixels",
        "--score-samples",
        4,
    )
    assert logged(run, "fd_pixels_4")
    scoring = {"features": "pixels", "num_fid_samples": 8, "num_sampling_steps": 1, "by_class": True}
    assert vca_gen.evaluate(ckpt=run, ref=data, memorisation=data, **scoring).metrics["fd_pixels"] > 0
    mixed = _drawn(run, [None, {0: 0.5, 1: 0.5}], internal_guidance=1.2)
    return [mixed, *(_drawn(run, sampler=sampler) for sampler in ("sde", "unipc"))]


def recipes_on_a_cache(data, vae, teacher):
    cli("encode", data, "--vae", vae, "--image-size", 8, "--out", "cache")
    flags = ["--config", "fast", "--align-teacher", teacher, "--route-until", 1, "--cosine-weight", 1]
    return [_drawn(_trained("cache", "run", "--vae", vae, *flags))]


def sizes(data, **_):
    run = _trained(data, "run", "--model-options", "rope=true")
    grown = _trained(data, "grown", "--init-from", run, "--image-size", 16)
    return [_drawn(run, height=8, width=16), _drawn(grown)]


def buckets(data, **_):
    for number in range(12):
        Path("mixed/a").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 16) if number % 2 else (16, 16), (20 * number, 0, 0)).save(f"mixed/a/{number}.png")
    run = _trained("mixed", "run", "--buckets", "--image-size", 16)
    assert vca_gen.evaluate(ckpt=run, ref="mixed", features="pixels", num_fid_samples=4, num_sampling_steps=1)
    return [_drawn(run, [0]), _drawn(run, [0], height=12, width=20)]


def conditions(data, **_):
    write_images(Path("pairs"), {"cat": 7, "dog": 8, "red panda": 6}, seed=1)
    names = [path.relative_to(data) for path in sorted(data.glob("*/*.png"))]
    Path("ages.csv").write_text("\n".join(["file,age", *(f"{name},{age}" for age, name in enumerate(names))]))
    run = _trained(data, "run", "--condition-images", "pairs", "--labels", "ages.csv", "--condition-columns", "age")
    return [_drawn(run, condition_image="pairs/cat/000.png", condition={"age": [3, 4]}, condition_scale=1.5)]


def editing(data, vae, **_):
    run, photo = _trained(data, "run", "--vae", vae), data / "cat" / "000.png"
    mask = Image.fromarray(np.tri(8, dtype=np.uint8) * 255)
    noise = Pipeline.from_pretrained(run).invert(photo, [0, 1], num_steps=2)
    return [
        _drawn(run, image=photo, mask_image=mask),
        _drawn(run, image=photo, callback_on_step_end=lambda *given: given[-1]),
        _drawn(run, latents=noise),
        _drawn(run, generator=torch.Generator().manual_seed(0)),
    ]


def flow_maps(data, **_):
    run = _trained(data, "run", "--objective", "flow-map", "--objective-options", "cfg_scale=1.5")
    Pipeline.from_pretrained(run).save_pretrained("export")
    return [_drawn("export")]


def automatic(data, **_):
    short = ["--max-steps", 4, "--score-samples", 6, "--preview-steps", 2, "--num-workers", 0, "--encode"]
    augmented = ["--augment", "flip", "shift", "zoom", "--model-options", "dropout=0.1", "--no-compile"]
    cli("train", "--data-path", data, "--run-dir", "run", *short, *augmented)
    assert Path("run/verdict.txt").exists()
    return [_drawn("run")]


def conversion(data, **_):
    source = train(data, Path("source"), *PLAIN, "--attention", "softmax")
    short = ["--max-steps", 2, "--fit-steps", 1, "--global-batch-size", 4, "--score-samples", 4, "--preview-steps", 2]
    cli("train", "--config", "to-vca", "--init-from", source, "--run-dir", "run", *short, "--trainable", "*.attn.*")
    assert Path("run/conversion.md").exists()
    return [Pipeline.from_pretrained("run", guide=str(source))([0], 2, num_steps=2, output_type="np", seed=0).images]


FEATURES = [
    automatic,
    diffusion,
    flow_and_scores,
    recipes_on_a_cache,
    sizes,
    buckets,
    conditions,
    editing,
    flow_maps,
    conversion,
]
