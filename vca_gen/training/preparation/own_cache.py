"""--encode: a latent cache that a run makes of its images, in its own folder."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from vca_gen.data.caches.encoding import EncodeConfig, encode
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.dataset import Dataset, ImageConfig, split
from vca_gen.runtime.progress import unlogged
from vca_gen.runtime.settings.base import as_presets
from vca_gen.training.config import RunConfig
from vca_gen.training.planning.fine_tuning import follow_scaling
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)

OWN_CACHE = "cache"
# A shard is built in memory, where a large one would take more than a small model's training does.
_FEWEST_ROWS_A_SHARD, _MOST_SHARDS = 256, 500


def cache_bytes_each(shape: Sequence[int]) -> int:
    """One picture's bytes in a cache: two flips of a mean and a deviation, in fp32."""
    return 16 * math.prod(shape)


def from_own_cache(config: RunConfig, card: ModelCard, folder: Path) -> tuple[Dataset, Dataset | None]:
    """Writes or finishes the cache, and returns the training set and any --val-share as they lie in it."""
    out, images = folder / OWN_CACHE, config.part(ImageConfig)
    log.info("Encoding the images into %s", out)
    shard_size = max(_FEWEST_ROWS_A_SHARD, sum(card.examples_by_class()) // _MOST_SHARDS)
    writing = {"out": out, "num_workers": config.num_workers, "shard_size": shard_size}
    with unlogged():
        encode(EncodeConfig.parse(as_presets(images | writing)))
    cache = LatentCache(out)
    follow_scaling(card, [cache])
    return split(cache, config.val_share) if config.val_share else (cache, None)
