"""A latent cache of SD's shape with as many rows as asked, whose shards are links to one file."""

import torch

from vca_gen.data.latent_cache import MANIFEST, Manifest, shard_path
from vca_gen.runtime.files import write_json
from vca_gen.runtime.tensor_files import write_tensors


def write_synthetic_cache(folder, rows, shard_size=2048):
    first, shards = shard_path(folder, 0), -(-rows // shard_size)
    labels = torch.arange(shard_size, dtype=torch.int32) % 1000
    write_tensors(first, {"moments": torch.rand(shard_size, 2, 8, 32, 32), "labels": labels})
    for index in range(1, shards):
        shard_path(folder, index).hardlink_to(first)
    manifest = Manifest(
        vae="synthetic", image_size=256, shape=(4, 32, 32), class_names=[str(index) for index in range(1000)],
        identity={}, shard_size=shard_size, shard_bytes=[first.stat().st_size] * shards,
        shard_rows=[min(shard_size, rows - index * shard_size) for index in range(shards)],
    )  # fmt: skip
    write_json(folder / MANIFEST, manifest.model_dump(mode="json"))
    return folder
