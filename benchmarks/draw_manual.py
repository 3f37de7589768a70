"""Trains small models on Fashion-MNIST, and draws the manual's pictures of growing, buckets and super-resolution.

Run it as `python benchmarks/draw_manual.py DATA FOLDER [PICTURE...]`. DATA holds the train and test folders.
"""

import sys
from pathlib import Path

from PIL import Image

import vca_gen
from vca_gen.sampling.grid import draw_grid

SHARED = {"config": "fast", "model": "SiT-Nano/2", "vae": "none", "channels": 1, "route": False, "flip": False}
SHARED |= {"global_batch_size": 32, "sample_every": 0, "compile": False, "backend": "reference", "num_workers": 0}
DRAWING = {"num_steps": 20, "sampler": "dpmpp"}


def converted(source, folder, change):
    for path in source.glob("*/*.png"):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        change(Image.open(path)).save(folder / path.relative_to(source))
    return folder


def shrunk(image):
    return image.resize((7, 7), Image.Resampling.BOX)


def draw_growing(data, folder):
    how = {"data_path": data / "train", "image_size": 14, "max_steps": 2000}
    small = vca_gen.train(**SHARED, **how, run_dir=folder / "small-model")
    how |= {"config": ["fast", "grow"], "init_from": small, "image_size": 28, "max_steps": 300}
    grown = vca_gen.train(**SHARED | how, run_dir=folder / "grown")
    rows = {"trained at 14 px": (small, 14), "drawn at 28 px": (small, 28), "grown": (grown, 28)}
    images = [
        image.resize((28, 28), Image.Resampling.NEAREST)
        for run, side in rows.values()
        for image in vca_gen.Pipeline.from_pretrained(run)(range(8), 2, height=side, width=side, **DRAWING).images
    ]
    draw_grid(images, [caption for caption in rows for _ in range(8)], 8).save(folder / "growing.png")


def draw_buckets(data, folder):
    """Each garment is cut to its outline, so that trousers are tall and shoes are wide."""
    cut = converted(data / "train", folder / "cut", lambda image: image.crop(image.point(lambda v: v > 24).getbbox()))
    run = vca_gen.train(
        **SHARED, data_path=cut, image_size=20, buckets=True, max_steps=1500, run_dir=folder / "buckets"
    )
    pipeline, images, captions = vca_gen.Pipeline.from_pretrained(run), [], []
    shapes = sorted(pipeline.card.model.buckets)
    for name, (height, width) in zip(("Sneaker", "Ankle boot", "Pullover", "Dress", "Trouser"), shapes, strict=True):
        for image in pipeline([name] * 3, 2, height=height, width=width, **DRAWING).images:
            images.append(canvas := Image.new("L", (28, 28), "white"))
            canvas.paste(image, (14 - width // 2, 14 - height // 2))
            captions.append(f"{name}, {height}x{width}")
    order = [column * 3 + row for row in range(3) for column in range(5)]
    draw_grid([images[at] for at in order], [captions[at] * (at % 3 == 2) for at in order], 5).save(
        folder / "buckets.png"
    )


def draw_super_resolution(data, folder):
    small = converted(data / "train", folder / "small", shrunk)
    how = {"data_path": data / "train", "condition_images": small, "image_size": 28, "max_steps": 800}
    pipeline = vca_gen.Pipeline.from_pretrained(vca_gen.train(**SHARED, **how, run_dir=folder / "super-resolution"))
    real = [Image.open(min((data / "test" / name).iterdir())) for name in pipeline.class_names[:8]]
    given = [shrunk(image) for image in real]
    drawn = pipeline(range(8), 1, condition_image=given, **DRAWING).images
    given = [image.resize((28, 28), Image.Resampling.NEAREST) for image in given]
    captions = [text for text in ("given", "drawn", "real") for _ in real]
    draw_grid([*given, *drawn, *real], captions, 8).save(folder / "super-resolution.png")


if __name__ == "__main__":
    pictures = {"growing": draw_growing, "buckets": draw_buckets, "super-resolution": draw_super_resolution}
    for name in sys.argv[3:] or pictures:
        pictures[name](*map(Path, sys.argv[1:3]))
