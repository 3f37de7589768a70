"""A latent cache of random numbers, for the scripts that time the training loop."""

import numpy as np
import torch

from vca_gen.data.caches.latent_cache import MANIFEST, Manifest
from vca_gen.data.caches.shards import Shard, shard_path, write_shard


def write_synthetic_cache(folder, rows):
    """SD's shape at 256 px. The shards are links to one file, as a real million rows take 66 GB."""
    shard_size = min(rows, 2048)
    first, shards = shard_path(folder, 0), -(-rows // shard_size)
    places = np.arange(shard_size)
    write_shard(first, torch.rand(shard_size, 2, 8, 32, 32), places % 1000, places, places)
    for index in range(1, shards):
        shard_path(folder, index).hardlink_to(first)
    manifest = Manifest(
        vae="synthetic", image_size=256, shape=(4, 32, 32), class_names=[str(index) for index in range(1000)],
        identity={}, shard_size=shard_size, shard_bytes=[first.stat().st_size] * shards,
        shard_crc32=[Shard.open(first).checksum] * shards,
        shard_rows=[min(shard_size, rows - index * shard_size) for index in range(shards)],
    )  # fmt: skip
    manifest.write(folder / MANIFEST)
