"""Sets the automatic plan beside itself under --augment shift zoom: how much of that shows, and what it gains."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch

import vca_gen
from vca_gen.runtime.tables import Table

CLASSES, SIDE = ("apple", "sunflower", "castle"), 24


def centred_boxes(count):
    """uint8 (count, height, width, 3): a box of some size and colour in the very centre of each."""
    random, pictures, centre = np.random.default_rng(0), np.zeros((count, SIDE, SIDE, 3), np.uint8), SIDE // 2
    for picture in pictures:
        down, across = random.integers(3, 7, 2)
        picture[centre - down : centre + down, centre - across : centre + across] = random.integers(120, 256, 3)
    return pictures


def share_off_centre(pipeline, count):
    """The share of the samples whose box lies about a pixel or more from the centre."""
    is_box = (pipeline([0] * count, seed=0, output_type="pt").images.amax(1) > 0.25).float()
    places, area = torch.arange(SIDE) - (SIDE - 1) / 2, is_box.sum((1, 2)).clamp(min=1)
    across, down = ((is_box * each).sum((1, 2)).abs() / area for each in (places, places[:, None]))
    return (torch.maximum(across, down) >= 0.9).float().mean().item()


def main(flags):
    photographs = flags.folder / "photographs"
    for name in CLASSES:
        (photographs / name).mkdir(parents=True, exist_ok=True)
        for path in sorted(flags.cifar.glob(f"train/{name}/*"))[: flags.count // len(CLASSES)]:
            shutil.copy(path, photographs / name)
    usual = {"auto": True, "max_steps": flags.max_steps, "decode_workers": 0, "compile": False, "backend": "reference"}
    rows = []
    for name, augment in {"none": [], "shift zoom": ["shift", "zoom"]}.items():
        boxes, photos = (
            vca_gen.Pipeline.from_pretrained(
                vca_gen.train(run_dir=flags.folder / f"{kind} {name}", augment=augment, **data, **usual)
            )
            for kind, data in (("boxes", {"images": centred_boxes(flags.count)}), ("run", {"data_path": photographs}))
        )
        row = {"augmented by": name, "boxes off centre": share_off_centre(boxes, flags.samples)}
        rows.append(row | {"distance": photos.card.scores["distance"], "at step": photos.card.step})
    print(Table(rows, ["The distance is that of the photographs' verdict."]).as_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="Where the sets and the runs are kept.")
    parser.add_argument("cifar", type=Path, help="CIFAR-100 as train/CLASS/*.png.")
    parser.add_argument("--count", type=int, default=300, help="The pictures of each set.")
    parser.add_argument("--samples", type=int, default=400, help="The boxes that are drawn.")
    parser.add_argument("--max-steps", type=int, default=8000, help="Each run may stop sooner.")
    main(parser.parse_args())
