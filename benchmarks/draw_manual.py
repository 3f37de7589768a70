"""Trains small models on Fashion-MNIST, and draws the manual's pictures of growing, buckets and super-resolution.

Run it as `python benchmarks/draw_manual.py DATA FOLDER`.
"""

import argparse
import math
from pathlib import Path

from PIL import Image

import vca_gen
from vca_gen.sampling.grid import draw_grid

SHARED = {"config": "fast", "model": "SiT-Nano/2", "vae": "none", "channels": 1, "route": False, "flip": False}
SHARED |= {"sample_every": 0, "compile": False, "backend": "reference", "num_workers": 0}


def trained(flags, name, steps, **own):
    settings = SHARED | {"global_batch_size": flags.batch, "max_steps": math.ceil(steps * flags.share_of_steps)}
    return vca_gen.train(**settings | own, run_dir=flags.folder / name)


def drawn_by(run, flags, labels, scale, **how):
    pipeline = vca_gen.Pipeline.from_pretrained(run)
    return pipeline(labels, scale, num_steps=flags.sampling_steps, sampler="dpmpp", **{"seed": 0} | how).images


def converted(source, folder, change):
    for path in source.glob("*/*.png"):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        change(Image.open(path)).save(folder / path.relative_to(source))
    return folder


def outlined(image):
    return image.crop(image.point(lambda value: value > 24).getbbox())


def shrunk(image):
    return image.resize((7, 7), Image.Resampling.BOX)


def draw_growing(flags):
    data = flags.data / "train"
    small = trained(flags, "small-model", 2000, data_path=data, image_size=14)
    grown = trained(flags, "grown", 300, data_path=data, image_size=28, config=["fast", "grow"], init_from=small)
    rows = {"trained at 14 px": (small, 14), "drawn at 28 px": (small, 28), "grown": (grown, 28)}
    images = [
        image.resize((28, 28), Image.Resampling.NEAREST)
        for run, side in rows.values()
        for image in drawn_by(run, flags, range(8), 2, height=side, width=side)
    ]
    draw_grid(images, [caption for caption in rows for _ in range(8)], 8).save(flags.folder / "growing.png")


def draw_buckets(flags):
    """Each garment is cut to its outline, so that trousers are tall and shoes are wide."""
    cut = converted(flags.data / "train", flags.folder / "cut", outlined)
    run, images, captions = trained(flags, "buckets", 1500, data_path=cut, image_size=20, buckets=True), [], []
    shapes = sorted(vca_gen.Pipeline.from_pretrained(run).card.model.buckets)
    for name, (height, width) in zip(("Sneaker", "Ankle boot", "Pullover", "Dress", "Trouser"), shapes, strict=True):
        for image in drawn_by(run, flags, [name] * 3, 2, height=height, width=width):
            images.append(canvas := Image.new("L", (28, 28), "white"))
            canvas.paste(image, (14 - width // 2, 14 - height // 2))
            captions.append(f"{name}, {height}x{width}")
    order = [column * 3 + row for row in range(3) for column in range(5)]
    draw_grid([images[at] for at in order], [captions[at] * (at % 3 == 2) for at in order], 5).save(
        flags.folder / "buckets.png"
    )


def draw_super_resolution(flags):
    data = flags.data / "train"
    small = converted(data, flags.folder / "small", shrunk)
    run = trained(flags, "super-resolution", 800, data_path=data, condition_images=small, image_size=28)
    names = vca_gen.Pipeline.from_pretrained(run).class_names[:8]
    real = [Image.open(min((flags.data / "test" / name).iterdir())) for name in names]
    given = [shrunk(image) for image in real]
    drawn = drawn_by(run, flags, range(8), 1, condition_image=given)
    given = [image.resize((28, 28), Image.Resampling.NEAREST) for image in given]
    captions = [text for text in ("given", "drawn", "real") for _ in real]
    draw_grid([*given, *drawn, *real], captions, 8).save(flags.folder / "super-resolution.png")


if __name__ == "__main__":
    pictures = {"growing": draw_growing, "buckets": draw_buckets, "super-resolution": draw_super_resolution}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="Holds Fashion-MNIST's train and test folders.")
    parser.add_argument("folder", type=Path, help="Where the runs and the pictures are kept.")
    parser.add_argument("--pictures", nargs="+", choices=pictures, default=list(pictures), help="Those to draw.")
    parser.add_argument("--share-of-steps", type=float, default=1, help="Multiplies the length of every run.")
    parser.add_argument("--batch", type=int, default=32, help="The runs' batch.")
    parser.add_argument("--sampling-steps", type=int, default=20, help="Steps of dpmpp for each picture.")
    flags = parser.parse_args()
    for name in flags.pictures:
        pictures[name](flags)
