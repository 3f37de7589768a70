"""Writes a latent cache.

Each shard is a fixed range of images, so any number of processes writes, or resumes, the same cache.
"""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from vca_gen.data.buckets import sorted_into_buckets
from vca_gen.data.caches.bucket_cache import bucket_folder, write_bucket_list
from vca_gen.data.caches.latent_cache import FORMAT_VERSION, MANIFEST, PLAIN_VERSION, PLAN, Manifest, has_crops
from vca_gen.data.caches.shards import (
    ConditionRows,
    Crops,
    Shard,
    condition_path,
    crops_path,
    shard_path,
    write_conditions,
    write_crops,
    write_shard,
)
from vca_gen.data.conditions import encoded
from vca_gen.data.dataset import CONTENT, ImageConfig, ImageDataset, as_first_recorded, content_of
from vca_gen.data.images import BrokenImage
from vca_gen.data.labels.decision import TOP_FOLDERS
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import check_output, remove_partial_files, sole_writer
from vca_gen.runtime.image_size import sides_of
from vca_gen.runtime.limits import MOST_BATCH, BatchSize, Workers
from vca_gen.runtime.plugins import PluginConfig
from vca_gen.runtime.precision import usual_torch_state
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.progress import Progress
from vca_gen.runtime.settings import UserPath, differences
from vca_gen.runtime.tensor_files import DamagedFile

log = logging.getLogger(__name__)
_ROWS_ENCODED_AGAIN = 8
# Above the rounding of a VAE in bf16, and far below the gap between two images.
_SAME_LATENT = 0.05


class EncodeConfig(PluginConfig, ImageConfig):
    """The settings of vca-gen encode."""

    out: UserPath
    """The cache's folder. The same command again finishes an interrupted one, and mends a damaged one."""
    batch_size: BatchSize = 32
    """Images through the VAE at a time."""
    shard_size: int = Field(2048, gt=0, le=MOST_BATCH)
    """Images in one file. An interruption loses at most this many in each process."""
    num_workers: Workers = 4
    """Threads that decode images, for each process."""
    crops: bool | Literal["auto"] = "auto"
    """Also store each image's crop, so that alignment decodes no files. They take three times the latents' space.
    auto stores them for parquet, which cannot be read quickly out of order. They can be added to a cache later."""


def _whole_manifest(folder: Path) -> Manifest | None:
    for name in (PLAN, MANIFEST):
        with suppress(DamagedFile, FileNotFoundError):
            return Manifest.read(folder / name)
    return None


def _recorded_plan(folder: Path) -> Manifest | None:
    """The manifest or plan stored in the folder. None for a new folder, or if it is damaged or lost."""
    if recorded := _whole_manifest(folder):
        return recorded
    shards = set(folder.glob("shard-[0-9]*.safetensors"))
    beside = {*folder.glob("crops-[0-9]*.safetensors"), *folder.glob("condition-*-[0-9]*.safetensors")}
    others = set(folder.glob("[!.]*")) - shards - (beside if shards else set())
    if (others - {folder / PLAN, folder / MANIFEST}) if any(map(_is_our_shard, shards)) else (others or shards):
        raise UserError(f"{folder} holds other files. Choose an empty folder for --out.")
    if shards:
        log.warning("%s has no whole manifest, so its shards are checked against the images.", folder)
    return None


def _is_our_shard(path: Path) -> bool:
    with suppress(DamagedFile):
        return "sources" in Shard.open(path).columns
    return False


def _hold_to(recorded: Manifest, plan: Manifest, folder: Path) -> Manifest:
    """Returns `plan` in the folder's format version, or raises if the folder was encoded with other settings."""
    before, now = (each.identity | {"shard_size": each.shard_size} for each in (recorded, plan))
    if changed := differences(before, {"conditions": None} | now):
        raise UserError(f"{folder} was encoded with other settings: {'; '.join(changed)}. Choose another --out.")
    if recorded.format_version == 1:
        log.warning("%s has format version 1, which has no checksums. For those, encode to a new --out.", folder)
    return plan.replace(format_version=recorded.format_version)


@dataclass
class _Encoder:
    """Checks a cache's existing shards against the images, and encodes and writes the missing ones."""

    examples: ImageDataset
    config: EncodeConfig
    device: torch.device
    stores_crops: bool

    def _load(self, indices: Sequence[int]) -> list[tuple[int, np.ndarray]]:
        wanted = filter(self._has_whole_conditions, indices) if self.config.skip_broken else indices
        return [(index, pixels) for index in wanted if (pixels := self.examples.pixels(index)) is not None]

    def _has_whole_conditions(self, index: int) -> bool:
        try:
            self._load_conditions([index])
        except BrokenImage as error:
            log.error("Skipping %s: %s.", self.examples.folder.files[index], error)
            return False
        return True

    def _moments(self, loaded: list[tuple[int, np.ndarray]]) -> Tensor:
        images = torch.from_numpy(np.stack([pixels for _, pixels in loaded])).to(self.device)
        return torch.stack([self.examples.autoencoder.moments(view) for view in (images, images.flip(-1))], 1).cpu()

    def _load_conditions(self, indices: list[int]) -> dict[str, Tensor]:
        return self.examples.read_conditions(indices, [False] * len(indices))

    def _write_conditions(self, shard: Path, kept: list[int]) -> None:
        examples, size = self.examples, self.config.batch_size
        rows = {
            name: [torch.empty(0, 2, each.size, *(examples.shape[1:] if each.is_picture else ()))]
            for name, each in examples.conditions.items()
        }
        batches = [kept[start : start + size] for start in range(0, len(kept), size)] if rows else []
        shown = Progress(batches, desc="encoding conditions", unit=" batches", delay=2, leave=False)
        for loaded in prefetch(self._load_conditions, shown, self.config.num_workers):
            for name, batch in loaded.items():
                views = batch, batch.flip(-1) if examples.conditions[name].is_picture else batch
                rows[name].append(
                    torch.stack([encoded(view.to(self.device), examples.autoencoder) for view in views], 1).cpu()
                )
        for name, values in examples.condition_values.items():
            digests = examples.digests[kept], values.digests[kept]
            write_conditions(condition_path(shard, name), torch.cat(rows[name]), *digests)

    def _refuse(self, index: int) -> UserError:
        image = self.examples.folder.root / self.examples.folder.files[index]
        return UserError(f"{self.config.out} was encoded from other images: {image} has changed. Choose another --out.")

    def _check_by_encoding(self, shard: Shard, sources: Sequence[int]) -> None:
        """Encodes a few rows again and raises if they differ. For a shard with no digests or lost settings."""
        for row in range(0, len(shard), len(shard) // _ROWS_ENCODED_AGAIN + 1):
            stored, loaded = shard.read(row, False), self._load([sources[row]])
            fresh = self._moments(loaded)[0, 0].numpy() if loaded else np.empty(0)
            if fresh.shape != stored.shape or np.linalg.norm(fresh - stored) > _SAME_LATENT * np.linalg.norm(stored):
                raise self._refuse(sources[row])

    def is_done(self, number: int, span: range, version: int, trusts_settings: bool) -> bool:
        """Whether a shard is whole and holds all of its images that can be read now."""
        try:
            shard = Shard.open(shard_path(self.config.out, number), checked=version > 1)
            shard.check_rows()
            conditions = [ConditionRows.open_beside(shard, *each) for each in self.examples.conditions.items()]
            for rows in conditions:
                rows.check_rows()
        except DamagedFile:
            return False
        if version == 1 and len(shard) != len(span):
            return False  # It does not say which images it skipped.
        sources = list(span) if version == 1 else shard.columns["sources"].tolist()
        labels = self.examples.folder.labels
        if not set(sources) <= set(span) or not np.array_equal(shard.columns["labels"], labels[sources]):
            return False
        if (
            version > 1
            and (changed := np.flatnonzero(shard.columns["source_digests"] != self.examples.digests[sources])).size
        ):
            raise self._refuse(sources[changed[0]])
        for rows, values in zip(conditions, self.examples.condition_values.values(), strict=True):
            if not np.array_equal(rows.columns["value_digests"], values.digests[sources]):
                return False
        if version == 1 or not trusts_settings:
            self._check_by_encoding(shard, sources)
        return not self._load(sorted(set(span) - set(sources)))

    def lacks_crops(self, number: int) -> bool:
        """Whether the crops file of an intact shard is missing or damaged."""
        try:
            Crops.open_beside(Shard.open(shard_path(self.config.out, number)), self._crop_shape).check_rows()
        except DamagedFile:
            return True
        return False

    @property
    def _crop_shape(self) -> tuple[int, int, int]:
        return self.examples.autoencoder.image_channels, *sides_of(self.examples.image_size)

    def write(self, shards: dict[int, range], crops_only: Collection[int], show: bool) -> None:
        """Writes these shards and their crops. Those of `crops_only` have their latents already."""
        examples, size = self.examples, self.config.batch_size
        channels, *sides = examples.shape
        with Progress(total=sum(map(len, shards.values())), desc="encoding", unit=" images", disable=not show) as bar:
            for number, span in shards.items():
                batches = [span[start : start + size] for start in range(0, len(span), size)]
                rows = [torch.empty(0, 2, 2 * channels, *sides)]
                kept: list[int] = []
                crops = np.empty((len(span) * self.stores_crops, *self._crop_shape), np.uint8)
                for batch, loaded in zip(batches, prefetch(self._load, batches, self.config.num_workers), strict=True):
                    if loaded and number not in crops_only:
                        rows.append(self._moments(loaded))
                    for index, pixels in loaded:
                        if self.stores_crops:
                            crops[len(kept)] = pixels
                        kept.append(index)
                    bar.update(len(batch))
                moments, digests = torch.cat(rows), examples.digests[kept]
                if not moments.isfinite().all():
                    raise UserError("The VAE gave values that are not finite. Try --vae-precision fp32.")
                if self.stores_crops:
                    write_crops(crops_path(self.config.out, number), torch.from_numpy(crops[: len(kept)]), digests)
                if number not in crops_only:
                    columns = examples.folder.labels[kept], np.array(kept), digests
                    write_shard(shard_path(self.config.out, number), moments, *columns)
                    self._write_conditions(shard_path(self.config.out, number), kept)


def _stores_crops(config: EncodeConfig, examples: ImageDataset, first_format: bool) -> bool:
    if first_format and config.crops is True:
        raise UserError(f"{config.out} has format version 1, which cannot take --crops. Encode to a new --out.")
    if has_crops(config.out):  # They must follow the shards, or a mended shard would no longer match its crops.
        if config.crops is False:
            log.warning("%s has crops, which are kept. To free their space, delete its crops-* files.", config.out)
        return True
    return not (first_format or examples.folder.reads_at_random) if config.crops == "auto" else config.crops


def _finish(folder: Path, plan: Manifest, count: int) -> Manifest:
    shards = [Shard.open(shard_path(folder, number), checked=plan.format_version > 1) for number in range(count)]
    rows = [len(shard) for shard in shards]
    if not any(rows):
        raise UserError("No image could be read, so the cache is empty.")
    manifest = plan.replace(shard_rows=rows, shard_bytes=[shard.path.stat().st_size for shard in shards])
    if plan.format_version > 1:
        values = 2 * sum(rows) * plan.shape[1] * plan.shape[2]
        mean, mean_square = np.sum([shard.columns["channel_sums"] for shard in shards], axis=0) / values
        digests = np.concatenate([shard.columns["source_digests"] for shard in shards])
        of_conditions = [
            ConditionRows.open_beside(shard, *each).columns["value_digests"]
            for each in plan.conditions.items()
            for shard in shards
        ]
        manifest = manifest.replace(
            identity=plan.identity | {CONTENT: content_of(digests, of_conditions)},
            shard_crc32=[shard.checksum for shard in shards],
            channel_mean=mean.tolist(),
            channel_std=np.sqrt((mean_square - mean**2).clip(min=0)).tolist(),
        )
    manifest.write(folder / MANIFEST)
    (folder / PLAN).unlink(missing_ok=True)
    log.info("%s holds %d rows in %d class(es).", folder, sum(rows), len(plan.class_names))
    return manifest


def _plan_for(examples: ImageDataset, config: EncodeConfig) -> Manifest:
    described = {
        name: getattr(examples, name) for name in ("vae", "image_size", "shape", "class_names", "named_classes")
    }
    autoencoder = examples.autoencoder
    return Manifest(
        **described,
        format_version=FORMAT_VERSION if examples.conditions else PLAIN_VERSION,
        conditions=examples.conditions,
        # The shards record the content, so that a broken image can be replaced before its turn.
        identity={name: value for name, value in examples.identity.items() if name != CONTENT},
        source=os.fsencode(config.data_path.resolve()).decode(errors="replace"),
        latent_shift=autoencoder.shift,
        latent_scale=autoencoder.scale,
        scaled_by_channel=autoencoder.scaling is not None,
        shard_size=config.shard_size, shard_rows=[], shard_bytes=[],
    )  # fmt: skip


def _open_images(config: EncodeConfig, earlier: Manifest | None) -> ImageDataset:
    if earlier is None:
        return ImageDataset(config)

    def attempt(by_top_folders: bool) -> ImageDataset:
        # A cache of the first release is finished with the scaling that it began with.
        labels = config.labels or (TOP_FOLDERS if by_top_folders else None)
        return ImageDataset(config.replace(labels=labels), scaling=None if earlier.format_version == 1 else "config")

    recorded = earlier.identity.get("data_path"), earlier.class_names
    return as_first_recorded(attempt, lambda found: (found.identity["data_path"], found.class_names) == recorded)


def _encode_buckets(config: EncodeConfig) -> Manifest:
    processes, out, buckets = current_processes(), config.out, sorted_into_buckets(ImageDataset(config))
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(out)))
        processes.on_main(lambda: write_bucket_list(out, config.image_size, [each.image_size for each in buckets]))
        manifests = [_encode(each, config.replace(out=bucket_folder(out, each.image_size)), False) for each in buckets]
    return max(manifests, key=lambda each: sum(each.shard_rows))


@usual_torch_state()
def encode(config: EncodeConfig) -> Manifest:
    """Writes or finishes the cache, and returns its manifest. Under --buckets that is the largest bucket's."""
    config.load_plugins()
    check_output(config.out, "--out", [config.data_path, config.condition_images], folder=True)
    if config.buckets:
        return _encode_buckets(config)
    earlier = _whole_manifest(config.out)
    return _encode(_open_images(config, earlier), config, earlier is not None and earlier.format_version == 1)


def _encode(examples: ImageDataset, config: EncodeConfig, first_format: bool) -> Manifest:
    processes, out = current_processes(), config.out
    stores_crops = processes.on_main(lambda: _stores_crops(config, examples, first_format))
    encoder, size = _Encoder(examples, config, processes.device, stores_crops), config.shard_size
    spans = [range(len(examples))[start : start + size] for start in range(0, len(examples), size)]
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(out)))
        recorded, plan = processes.on_main(lambda: _recorded_plan(out)), _plan_for(examples, config)
        plan = _hold_to(recorded, plan, out) if recorded else plan

        def numbers_where(holds: Callable[[int], bool], among: Sequence[int], what: str) -> list[int]:
            mine = among[processes.rank :: processes.count]
            shown = Progress(mine, desc=f"checking {what}", delay=2, leave=False, disable=not processes.is_main)
            return sorted(number for share in processes.on_each(lambda: list(filter(holds, shown))) for number in share)

        def is_missing(number: int) -> bool:
            return not encoder.is_done(number, spans[number], plan.format_version, bool(recorded))

        # Nothing is written until every shard that is there has been found to come from these images.
        missing = numbers_where(is_missing, range(len(spans)), "shards")
        whole = sorted(set(range(len(spans))) - set(missing))
        crops_only = numbers_where(encoder.lacks_crops, whole, "crops") if stores_crops else []
        if len(missing) < len(spans):
            log.info("%d of %d shards are already there.", len(spans) - len(missing), len(spans))
        processes.on_main(lambda: remove_partial_files(out))
        processes.on_main(lambda: plan.write(out / PLAN))
        mine = {number: spans[number] for number in sorted(missing + crops_only)[processes.rank :: processes.count]}
        processes.on_each(lambda: encoder.write(mine, crops_only, processes.is_main))
        return processes.on_main(lambda: _finish(out, plan, len(spans)))
