"""The stored description of a run's data, from which every later job reopens it."""

from pathlib import Path
from typing import Any, Self

from vca_gen.data.caches.latent_cache import pictures_of_caches
from vca_gen.data.dataset import CONTENT, Dataset, ImageDataset
from vca_gen.data.opening import DataConfig, is_cache, open_examples, own_caches, whole_of
from vca_gen.data.sources.base import ImageSource, ReadConfig
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.shard_sets import matching
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings
from vca_gen.runtime.storage.fingerprints import digest_array

CHOOSING_PICTURES = frozenset({"split", "image_column", "label_column"})
"""The settings of reading under which a set gives other pictures or classes."""


class HeldOutPictures(Settings):
    """The pictures that --val-share holds out. They stay the same when the set changes, so that no picture which was
    trained on is ever taken for a held-out one."""

    digests: list[int]
    first_content: str
    """The content of the set as it was when it was split."""


class DataDescription(Settings):
    """Which pictures a run has, and how it reads them."""

    reading: dict[str, Any]
    """The fields of `DataConfig` that the run has set, with absolute paths."""
    content: str | None = None
    """The digest of the pictures' bytes, or of the cache. None where it is unknown."""
    listing: str | None = None
    """The digest of the pictures' names and classes."""
    held_out: HeldOutPictures | None = None
    holds_out_by_class: bool = False
    """Whether the held-out pictures were chosen by class and by group, and are kept apart from the training ones."""
    since_step: int = 0
    """The step at which the run last took changed data. Its scores from before do not compare with later ones."""

    @classmethod
    def of(cls, examples: Dataset, reading: dict[str, Any]) -> Self:
        """The description of the set of which `examples` are all or a part."""
        whole = whole_of(examples.by_shape[0])
        if isinstance(whole, ImageDataset):
            return cls(reading=reading, content=digest_array(whole.digests), listing=whole.source.listing())
        return cls(reading=reading, content=examples.fingerprint[CONTENT])

    def _require_unchanged(self, path: Path, content: str, listing: str | None = None) -> None:
        if self.content not in (None, content) or self.listing not in (None, listing):
            raise UserError(f"{path} no longer holds just the pictures that the run was trained on.")

    def pictures(self, changes: dict[str, Any]) -> ImageSource:
        """The run's pictures with their classes, read as the run read them. It raises if they are gone or changed.

        `changes` are fields of `ReadConfig` with which a user asks for another reading, which is then not checked.
        """
        if not self.reading.get("data_path"):
            raise UserError("The run was trained on another model's samples, and has no pictures.")
        config = DataConfig.derived(self.reading)
        path = config.data_path
        if not (path.exists() or matching(path)):
            raise UserError(f"The run's data is no longer in {path}.")
        if is_cache(path):
            examples = open_examples(DataConfig(data_path=path))
            self._require_unchanged(path, examples.fingerprint[CONTENT])
            return pictures_of_caches(own_caches(examples), changes)
        changes = {name: value for name, value in changes.items() if value != config.part(ReadConfig)[name]}
        source = open_images(path, config.replace(**changes), labels=config.labels)
        if not changes.keys() & CHOOSING_PICTURES:
            self._require_unchanged(path, digest_array(source.digests), source.listing())
        return source
