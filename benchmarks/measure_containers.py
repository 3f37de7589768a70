"""Prints the rate and peak memory of `encode` on each container, without a VAE, which would hide the reading.

Run it as `python benchmarks/measure_containers.py [COUNT...]`. The images are 128 px JPEG crops of a photograph.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from containers import WRITERS
from PIL import Image
from sklearn.datasets import load_sample_image

from vca_gen.data.caches.encoding import EncodeConfig, encode
from vca_gen.runtime.processes import current_processes


def write_photos(folder, count):
    photo, random = Image.fromarray(load_sample_image("china.jpg")), np.random.default_rng(0)
    for index, (left, top) in enumerate(random.integers(0, 290, (count, 2)).tolist()):
        (folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        photo.crop((left, top, left + 128, top + 128)).save(folder / str(index % 10) / f"{index:07d}.jpg")
    return folder


def encoded(source, out):
    current_processes()
    start = time.perf_counter()
    encode(EncodeConfig(data_path=source, out=out, vae="none", image_size=8))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return time.perf_counter() - start, int(peak.split()[1]) * 1024 / 1e9


def measured(source, out, one_process):
    if one_process:
        return encoded(source, out)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(encoded, (source, out))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000], help="Numbers of images.")
    parser.add_argument("--one-process", action="store_true", help="Start no processes. The peaks then only grow.")
    flags = parser.parse_args()
    for count in flags.counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_photos(Path(scratch, "folder"), count)
            sources = {"folder": folder}
            sources |= {each.__name__[3:]: each(folder, Path(scratch, each.__name__)) for each in WRITERS}
            found = {
                name: measured(source, Path(scratch, f"cache-{name}"), flags.one_process)
                for name, source in sources.items()
            }
        for name, (seconds, peak) in found.items():
            print(f"{count:8,} {name:12} {found['folder'][0] / seconds:5.3g} times the folder's rate, {peak:.2f} GB")
