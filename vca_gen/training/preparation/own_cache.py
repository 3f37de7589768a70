"""--encode: a latent cache that a run makes of its images, in its own folder, and mends when they change."""

import logging
import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from vca_gen.data.caches.encoding import OWN_FILES, EncodeConfig, KnownRows, OtherCache, encode_examples, whole_manifest
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.caches.shards import Shard
from vca_gen.data.dataset import CONTENT, Dataset, ImageDataset, Subset
from vca_gen.data.opening import whole_of
from vca_gen.models.autoencoders.names import PIXELS, vae_source
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.progress import unlogged
from vca_gen.runtime.storage.tensor_files import DamagedFile
from vca_gen.training.planning.fine_tuning import follow_scaling
from vca_gen.training.planning.plan import Plan

log = logging.getLogger(__name__)

OWN_CACHE = "cache"
# Holds the cache of the earlier pictures while that of the new ones is written.
_EARLIER_CACHE = ".earlier-cache"
# A shard is built in memory, where a large one would take more than a small model's training does.
_FEWEST_ROWS_A_SHARD, _MOST_SHARDS = 256, 500


def cache_bytes_each(shape: Sequence[int], vae: str) -> int:
    """One picture's bytes in a cache: its pixels, or two flips of a mean and a deviation in fp32."""
    return math.prod(shape) * (1 if vae_source(vae) == PIXELS else 16)


def has_own_cache(plan: Plan) -> bool:
    return plan.config.encode and plan.examples.decodes_files(with_images=False)


def _images_of(plan: Plan) -> ImageDataset:
    return cast(ImageDataset, whole_of(plan.examples))


def _way_of_encoding(fingerprint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fingerprint.items() if key not in ("data_path", CONTENT)}


def _known_rows(cache: Path, images: ImageDataset) -> KnownRows:
    """The rows of that cache, whole or unfinished, if it was encoded as these images will be."""
    manifest = whole_manifest(cache)
    rows: dict[int, tuple[Shard, int]] = {}
    if manifest and _way_of_encoding(manifest.identity) == _way_of_encoding(images.fingerprint):
        for path in cache.glob("shard-*.safetensors"):
            with suppress(DamagedFile):
                shard = Shard.open(path)
                rows |= {digest: (shard, row) for row, digest in enumerate(shard.columns["source_digests"].tolist())}
    return rows


def encoding_seconds(plan: Plan, folder: Path) -> float:
    """The time that one process would take for the pictures that the run has not encoded yet."""
    if not has_own_cache(plan):
        return 0.0
    images = _images_of(plan)
    known = {digest for name in (OWN_CACHE, _EARLIER_CACHE) for digest in _known_rows(folder / name, images)}
    new = sum(digest not in known for digest in images.digests.tolist())
    return (
        new * (plan.costs.read + 2 * plan.costs.encode) * (1 + sum(form.is_picture for form in images.inputs.values()))
    )


def _move_files(cache: Path, earlier: Path) -> None:
    shutil.rmtree(earlier, ignore_errors=True)
    earlier.mkdir()
    for path in [path for pattern in OWN_FILES for path in cache.glob(pattern)]:
        path.rename(earlier / path.name)


def _encode(plan: Plan, folder: Path, processes: Processes) -> None:
    images, cache, earlier = _images_of(plan), folder / OWN_CACHE, folder / _EARLIER_CACHE
    everything = Subset(images, np.arange(len(images)))
    writing = {"out": cache, "shard_size": max(_FEWEST_ROWS_A_SHARD, len(images) // _MOST_SHARDS)}
    config = EncodeConfig.derived(writing | {name: getattr(plan.config, name) for name in ("data_path", "num_workers")})
    with suppress(OtherCache), unlogged():
        return encode_examples(everything, config, _known_rows(earlier, images))
    log.info("The pictures or their settings have changed, so the cache is written again.")
    processes.on_main(lambda: _move_files(cache, earlier))
    with unlogged():
        encode_examples(everything, config, _known_rows(earlier, images))


def move_to_own_cache(plan: Plan, folder: Path, processes: Processes) -> None:
    """Writes, finishes or mends the cache, and makes the plan read its training set and any --val-share from there."""
    log.info("Encoding the images into %s", folder / OWN_CACHE)
    _encode(plan, folder, processes)
    processes.on_main(lambda: shutil.rmtree(folder / _EARLIER_CACHE, ignore_errors=True))
    cache, images = LatentCache(folder / OWN_CACHE), _images_of(plan)
    follow_scaling(plan.card, [cache])

    def in_the_cache(part: Dataset) -> Dataset:
        if whole_of(part) is not images:
            return part
        return cache.subset(part.indices) if isinstance(part, Subset) else cache

    plan.examples = in_the_cache(plan.examples)
    plan.held_out = None if plan.held_out is None else in_the_cache(plan.held_out)
    if plan.loss.wants_images(plan.schedule.step):
        plan.examples.find_images(None)
