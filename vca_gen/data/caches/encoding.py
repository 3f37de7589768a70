"""Writes a latent cache.

Each shard is a fixed range of images, so any number of processes writes, or resumes, the same cache.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from vca_gen.data.buckets import bucket_folder, is_bucket_cache, sorted_into_buckets, write_bucket_list
from vca_gen.data.caches.latent_cache import MANIFEST, PLAN, Manifest, has_crops
from vca_gen.data.caches.shards import Shard, input_shape, shard_path, write_crops, write_inputs, write_shard
from vca_gen.data.dataset import CONTENT, ImageConfig, ImageDataset, Subset, content_of, encoded_inputs
from vca_gen.data.images import BrokenImage
from vca_gen.data.sources.listing import evenly_spaced
from vca_gen.data.survey.sizes import at_own_size, survey
from vca_gen.models.autoencoders.base import to_bytes
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.runtime.devices import usual_torch_state
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.base import UserPath
from vca_gen.runtime.settings.image_size import sides_of
from vca_gen.runtime.settings.limits import MOST_BATCH, BatchSize, Workers
from vca_gen.runtime.settings.resolver import Origin
from vca_gen.runtime.storage.files import remove_partial_files, sole_writer
from vca_gen.runtime.storage.fingerprints import differences
from vca_gen.runtime.storage.outputs import check_output
from vca_gen.runtime.storage.tensor_files import DamagedFile

log = logging.getLogger(__name__)
KnownRows = Mapping[int, tuple[Shard, int]]
"""By an image's digest: a shard and a row that hold its latents already."""
_ROWS_ENCODED_AGAIN = 8
# Above the rounding of a VAE in bf16, and far below the gap between two images.
_SAME_LATENT = 0.05
_SHARDS = "shard-[0-9]*.safetensors"
OWN_FILES = (PLAN, MANIFEST, _SHARDS, "crops-[0-9]*.safetensors", "condition-*-[0-9]*.safetensors")


class OtherCache(UserError):
    """Raised for a cache that was encoded from other images, or with other settings."""


class EncodeConfig(PluginConfig, ImageConfig):
    """The settings of vca-gen encode."""

    out: UserPath
    """The cache's folder. The same command again finishes an interrupted one, and mends a damaged one."""
    batch_size: BatchSize | None = None
    """Images through the VAE at a time. By default 32, or fewer where they are large and there is no GPU."""
    shard_size: int = Field(2048, gt=0, le=MOST_BATCH)
    """Images in one file. An interruption loses at most this many in each process."""
    num_workers: Workers = 4
    """Threads that decode images, for each process."""
    crops: bool | Literal["auto"] = "auto"
    """Also store each image's crop, so that alignment decodes no files. They take three times the latents' space.
    auto stores them for parquet, which cannot be read quickly out of order. They can be added to a cache later. A cache
    of pixels needs none."""


def whole_manifest(folder: Path) -> Manifest | None:
    for name in (PLAN, MANIFEST):
        with suppress(DamagedFile, FileNotFoundError):
            return Manifest.read(folder / name)
    return None


def _recorded_plan(folder: Path) -> Manifest | None:
    """The manifest or plan stored in the folder. None for a new folder, or if it is damaged or lost."""
    if recorded := whole_manifest(folder):
        return recorded
    if found := set(folder.glob("[!.]*")):
        own = {path for pattern in OWN_FILES for path in folder.glob(pattern)}
        if found - own or not any(map(_is_our_shard, folder.glob(_SHARDS))):
            raise UserError(f"{folder} holds other files. Choose an empty folder for --out.")
        log.warning("%s has no whole manifest, so its shards are checked against the images.", folder)
    return None


def _is_our_shard(path: Path) -> bool:
    with suppress(DamagedFile):
        return "sources" in Shard.open(path).columns
    return False


def _batches(sources: Any, size: int) -> list[Any]:
    return [sources[start : start + size] for start in range(0, len(sources), size)]


class _Encoder:
    """Checks one cache's shards against its images, and encodes and writes the missing ones.

    A row's source is its index in `examples`, which are all of the images, or those of one shape.
    """

    def __init__(self, examples: Subset, config: EncodeConfig, known: KnownRows) -> None:
        self.examples, self.config, self.out, self.known = examples, config, config.out, known
        self.images = cast(ImageDataset, examples.whole)
        self.digests, self.labels = self.images.digests[examples.indices], self.images.source.labels[examples.indices]
        self.input_digests = {name: each.digests[examples.indices] for name, each in self.images.input_values.items()}
        self.spans = _batches(range(len(examples)), config.shard_size)
        self.crop_shape = self.images.autoencoder.image_channels, *sides_of(examples.image_size)
        self.device = current_processes().device
        self.batch_size = config.batch_size or self.images.autoencoder.batch_size(examples.image_size, self.device, 32)
        self.is_of_pixels = examples.vae == PIXELS

    def _name_of(self, source: int) -> Path:
        return self.images.source.root / self.images.source.files[self.examples.indices[source]]

    def _load_inputs(self, sources: list[int]) -> dict[str, Tensor]:
        return self.examples.read_inputs(sources, [False] * len(sources))

    def _load(self, sources: Sequence[int]) -> dict[int, np.ndarray]:
        """The pixels of those images, less the broken ones that the user asked to skip."""
        loaded = {}
        for source in sources:
            try:
                if self.config.skip_broken:
                    self._load_inputs([source])
            except BrokenImage as error:
                log.error("Skipping %s: %s.", self._name_of(source), error)
                continue
            if example := self.examples.read(source, False):
                loaded[source] = example[0]
        return loaded

    def _moments(self, loaded: dict[int, np.ndarray]) -> Tensor:
        """The posteriors of both flips, as (images, 2, 2 x channels, height, width)."""
        images = torch.from_numpy(np.stack(list(loaded.values()))).to(self.device)
        return torch.stack([self.images.autoencoder.moments(view) for view in (images, images.flip(-1))], 1).cpu()

    def _known_or_new_moments(self, loaded: dict[int, np.ndarray]) -> Tensor:
        """As `_moments`, but an image that has been encoded before is only copied."""
        rows = {}
        for source in loaded:
            with suppress(KeyError, DamagedFile):
                shard, row = self.known[int(self.digests[source])]
                rows[source] = torch.from_numpy(np.stack([shard.read(row, flip) for flip in (0, 1)]))
        if new := {source: pixels for source, pixels in loaded.items() if source not in rows}:
            rows |= dict(zip(new, self._moments(new), strict=True))
        return torch.stack([rows[source] for source in loaded])

    def _refusal(self, source: int) -> UserError:
        changed = self._name_of(source)
        return OtherCache(f"{self.out} was encoded from other images: {changed} has changed. Choose another --out.")

    def check_by_encoding(self, shard: Shard, sources: Sequence[int]) -> None:
        """Encodes a few rows again and raises if they differ. For a shard whose settings are lost."""
        for row in evenly_spaced(len(shard), _ROWS_ENCODED_AGAIN):
            stored, loaded = shard.read(row), self._load([sources[row]])
            fresh = self._moments(loaded)[0, 0].numpy() if loaded else np.empty(0)
            if fresh.shape != stored.shape or np.linalg.norm(fresh - stored) > _SAME_LATENT * np.linalg.norm(stored):
                raise self._refusal(sources[row])

    def is_missing(self, number: int, trusts_settings: bool) -> bool:
        """Whether a shard is absent or damaged, or lacks an image that can be read now."""
        try:
            shard = Shard.open(shard_path(self.out, number))
            inputs = {name: shard.inputs(name, form) for name, form in self.examples.inputs.items()}
            for rows in (shard, *inputs.values()):
                rows.check_rows()
        except DamagedFile:
            return True
        sources, span = shard.columns["sources"].tolist(), set(self.spans[number])
        if not span.issuperset(sources) or not np.array_equal(shard.columns["labels"], self.labels[sources]):
            return True
        changed = np.flatnonzero(shard.columns["source_digests"] != self.digests[sources])
        if len(changed):
            raise self._refusal(sources[changed[0]])
        for name, rows in inputs.items():
            if not np.array_equal(rows.columns["value_digests"], self.input_digests[name][sources]):
                return True
        if not trusts_settings:
            self.check_by_encoding(shard, sources)
        return bool(self._load(sorted(span - set(sources))))

    def lacks_crops(self, number: int) -> bool:
        """Whether the crops file of an intact shard is missing or damaged."""
        try:
            Shard.open(shard_path(self.out, number)).crops(self.crop_shape).check_rows()
        except DamagedFile:
            return True
        return False

    def stores_crops(self) -> bool:
        if self.is_of_pixels and not has_crops(self.out):
            return False
        if has_crops(self.out):  # They must follow the shards, or a mended shard would no longer match its crops.
            if self.config.crops is False:
                log.warning("%s has crops, which are kept. To free their space, delete its crops-* files.", self.out)
            return True
        if self.config.crops == "auto":
            return not self.images.source.reads_at_random
        return self.config.crops

    def _write_inputs(self, shard: Path, sources: list[int]) -> None:
        forms = self.examples.inputs
        rows = {name: [torch.empty(0, 2, *input_shape(form, self.examples.shape))] for name, form in forms.items()}
        batches = progress(_batches(sources, self.batch_size), desc="encoding inputs", unit=" batches")
        for loaded in prefetch(self._load_inputs, batches, self.config.num_workers):
            plain = {name: batch.to(self.device) for name, batch in loaded.items()}
            flipped = {name: batch.flip(-1) if forms[name].is_picture else batch for name, batch in plain.items()}
            views = [encoded_inputs(each, self.images.autoencoder) for each in (plain, flipped)]
            for name in forms:
                rows[name].append(torch.stack([view[name] for view in views], 1).cpu())
        for name, form in forms.items():
            values = torch.cat(rows[name])
            if form.is_picture and self.is_of_pixels:
                values = to_bytes(values[:, :1])
            write_inputs(shard, name, values, self.digests[sources], self.input_digests[name][sources])

    def write(self, number: int, with_latents: bool, with_crops: bool, bar: Any) -> None:
        """Writes one shard with its conditions, or its crops, or both, from one reading of its images."""
        channels, *sides = self.examples.shape
        rows = [torch.empty(0, 2, 2 * channels, *sides)]
        crops = np.empty((len(self.spans[number]) if with_crops else 0, *self.crop_shape), np.uint8)
        kept: list[int] = []
        batches = _batches(self.spans[number], self.batch_size)
        for batch, loaded in zip(batches, prefetch(self._load, batches, self.config.num_workers), strict=True):
            if loaded and with_latents:
                rows.append(self._known_or_new_moments(loaded))
            if loaded and with_crops:
                crops[len(kept) : len(kept) + len(loaded)] = list(loaded.values())
            kept += loaded
            bar.update(len(batch))
        moments, path = torch.cat(rows), shard_path(self.out, number)
        if not moments.isfinite().all():
            raise UserError("The VAE gave values that are not finite. Try --vae-precision fp32.")
        if with_crops:
            write_crops(path, torch.from_numpy(crops[: len(kept)]), self.digests[kept])
        if with_latents:
            write_shard(path, moments, self.labels[kept], np.array(kept), self.digests[kept], self.is_of_pixels)
            if self.examples.inputs:
                self._write_inputs(path, kept)

    def plan(self) -> Manifest:
        """The manifest, but for what only the finished shards can tell."""
        examples, autoencoder = self.examples, self.images.autoencoder
        return Manifest(
            vae=examples.vae,
            image_size=examples.image_size,
            shape=examples.shape,
            conditions=examples.inputs,
            class_names=examples.class_names,
            named_classes=examples.named_classes,
            # The shards record the content, so that a broken image can be replaced before its turn.
            identity={name: value for name, value in examples.fingerprint.items() if name != CONTENT},
            exclude=self.config.exclude,
            source=os.fsencode(self.config.data_path.resolve()).decode(errors="replace"),
            latent_shift=autoencoder.shift,
            latent_scale=autoencoder.scale,
            scaled_by_channel=autoencoder.scaling is not None,
            shard_size=self.config.shard_size,
            shard_rows=[],
            shard_bytes=[],
        )

    def finish(self) -> None:
        plan = self.plan()
        shards = [Shard.open(shard_path(self.out, number)) for number in range(len(self.spans))]
        rows = [len(shard) for shard in shards]
        if not any(rows):
            raise UserError("No image could be read, so the cache is empty.")
        values = 2 * sum(rows) * plan.shape[1] * plan.shape[2]
        mean, mean_square = np.sum([shard.columns["channel_sums"] for shard in shards], axis=0) / values
        sources = np.concatenate([shard.columns["sources"] for shard in shards]).tolist()
        of_inputs = [digests[sources] for digests in self.input_digests.values()]
        plan.replace(
            identity=plan.identity | {CONTENT: content_of(self.digests[sources], of_inputs)},
            shard_rows=rows,
            shard_bytes=[shard.path.stat().st_size for shard in shards],
            shard_crc32=[shard.checksum for shard in shards],
            channel_mean=mean.tolist(),
            channel_std=np.sqrt((mean_square - mean**2).clip(min=0)).tolist(),
        ).write(self.out / MANIFEST)
        (self.out / PLAN).unlink(missing_ok=True)
        log.info("%s holds %d rows in %d class(es).", self.out, sum(rows), len(plan.class_names))

    def check_settings(self, recorded: Manifest) -> None:
        before, now = (each.identity | {"shard_size": each.shard_size} for each in (recorded, self.plan()))
        advice = "Choose another --out."
        if recorded.class_names != self.examples.class_names:
            advice += " If its classes were the top folders, pass --labels folders."
        if changed := differences({"colour_profiles": False} | before, {"conditions": None} | now):
            raise OtherCache(f"{self.out} was encoded with other settings: {'; '.join(changed)}. {advice}")


def encode_examples(examples: Subset, config: EncodeConfig, known: KnownRows | None = None) -> None:
    """Writes, finishes or mends one cache, of images that are open already. Every rank takes part."""
    processes, out, encoder = current_processes(), config.out, _Encoder(examples, config, known or {})

    def shards_where(holds: Callable[[int], bool], among: Sequence[int], what: str) -> set[int]:
        mine = among[processes.rank :: processes.count]
        shown = progress(mine, desc=f"checking {what}", disable=not processes.is_main)
        return set().union(*processes.on_each(lambda: set(filter(holds, shown))))

    def write_mine(numbers: list[int]) -> None:
        total = sum(len(encoder.spans[number]) for number in numbers)
        with progress(total=total, desc="encoding", unit=" images", disable=not processes.is_main) as bar:
            for number in numbers:
                encoder.write(number, number in missing, with_crops, bar)

    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(out)))
        with_crops = processes.on_main(encoder.stores_crops)
        if recorded := processes.on_main(lambda: _recorded_plan(out)):
            encoder.check_settings(recorded)
        # Nothing is written until every shard that is there has been found to come from these images.
        numbers = range(len(encoder.spans))
        missing = shards_where(lambda number: encoder.is_missing(number, bool(recorded)), numbers, "shards")
        whole = [number for number in numbers if number not in missing]
        without_crops = shards_where(encoder.lacks_crops, whole, "crops") if with_crops else set()
        if whole:
            log.info("%d of %d shards are already there.", len(whole), len(numbers))
        processes.on_main(lambda: remove_partial_files(out))
        if missing:
            processes.on_main(lambda: encoder.plan().write(out / PLAN))
        processes.on_each(lambda: write_mine(sorted(missing | without_crops)[processes.rank :: processes.count]))
        processes.on_main(encoder.finish)


@usual_torch_state()
def encode(config: EncodeConfig) -> None:
    """Writes, finishes or mends the cache."""
    processes, out = current_processes(), config.out
    config.load_plugins()
    check_output(out, "--out", [config.data_path, config.condition_images], folder=True)
    earlier = next(filter(None, map(whole_manifest, [out, *sorted(out.glob("bucket-*"))])), None)
    if earlier and not earlier.has_checksums:
        raise UserError(
            f"{out} has no checksums, so it cannot be checked or mended. Train from it, or choose another --out."
        )
    if earlier:
        stored: dict[str, Any] = {
            "exif_rotate": earlier.identity.get("exif_rotate"),
            "colour_profiles": earlier.identity.get("colour_profiles", False),
            "exclude": earlier.exclude,
        }
        if not is_bucket_cache(out):
            stored["image_size"] = earlier.image_size
        config = config.with_layer(Origin.CHECKPOINT, stored).with_layer(Origin.AUTOMATIC, {"vae": earlier.vae})
    found = survey(config, is_new_work=not earlier)
    config = at_own_size(config, found)
    images = ImageDataset(config, source=found.source)
    if images.vae != PIXELS and config.channels != 3:
        config.refuse_idle(["channels"], "with a VAE")
    if not config.buckets:
        return encode_examples(Subset(images, np.arange(len(images))), config)
    buckets = sorted_into_buckets(images)
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(out)))
        processes.on_main(lambda: write_bucket_list(out, config.image_size, [each.image_size for each in buckets]))
        for bucket in buckets:
            encode_examples(bucket, config.replace(out=bucket_folder(out, bucket.image_size)))
