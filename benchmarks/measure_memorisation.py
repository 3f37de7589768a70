"""Measures the memory of --memorisation's search on synthetic thumbnails, and extends it to ImageNet's size.

Run it as `python benchmarks/measure_memorisation.py`. Each size runs in a process of its own.
"""

import multiprocessing
import resource

import torch

from vca_gen.evaluation.metrics.memorisation import THUMBNAIL_SIDE, NearestImages
from vca_gen.runtime.tables import markdown_table

FULL, CHUNK = (50_000, 1_281_167), 2048
SIZES = ((5_000, 128_000), (5_000, 8_192), (50_000, 8_192))


def peak_bytes(samples, training):
    """Every tenth sample is a training image, so the share of copies must be 0.1."""

    def images(count):
        return torch.randint(256, (count, 3, THUMBNAIL_SIDE, THUMBNAIL_SIDE), dtype=torch.uint8)

    queries = images(samples)
    search = NearestImages(queries, torch.device("cpu"))
    for chunk in queries[::10].split(CHUNK):
        search.add(chunk)
    for _ in range((training - samples // 10) // CHUNK):
        search.add(images(CHUNK))
    share = search.matches().share_of_copies
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, share


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = pool.starmap(peak_bytes, SIZES, chunksize=1)
    rows = [
        [f"{n:,}", f"{m:,}", f"{peak / 1e9:.2f}", share] for (n, m), (peak, share) in zip(SIZES, found, strict=True)
    ]
    print(markdown_table(["Samples", "Training images", "Peak GB", "Share of copies"], rows))
    (long, _), (short, _), (wide, _) = found
    each = max(0, long - short) / (SIZES[0][1] - SIZES[1][1])
    print(f"At {FULL[0]:,} against {FULL[1]:,}, that growth gives {(wide + each * FULL[1]) / 1e9:.2f} GB.")
