"""Writes a latent cache. A shard is a fixed range of images, so any process count makes, or finishes, the same one."""

import logging
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from tqdm import tqdm

from vca_gen.data.examples import FolderExamples, ImageConfig
from vca_gen.data.latent_cache import MANIFEST, PLAN, Manifest, shard_index, shard_path
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import remove_partial_files, sole_writer, write_json
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.settings import UserPath, differences
from vca_gen.runtime.tensor_files import is_whole, write_tensors

log = logging.getLogger(__name__)


class EncodeConfig(ImageConfig):
    out: UserPath
    """The cache's folder. The same command again finishes an interrupted one."""
    batch_size: PositiveInt = 32
    """Images through the VAE at a time."""
    shard_size: PositiveInt = 2048
    """Images in one file, which is also the most that an interruption costs a process."""
    num_workers: NonNegativeInt = 4
    """Threads that decode images, for each process."""


def _start(folder: Path, plan: Manifest, shards: int) -> list[int]:
    """Records the plan, or holds the folder to the one it has, and lists the shards still to write."""
    recorded = next((path for path in (folder / PLAN, folder / MANIFEST) if path.exists()), None)
    if recorded:
        before, now = (m.identity | {"shard_size": m.shard_size} for m in (Manifest.read(recorded), plan))
        if changed := differences(before, now):
            raise UserError(f"{folder} was encoded with other settings: {'; '.join(changed)}. Choose another --out.")
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"{folder} holds other files. Choose an empty folder for --out.")
    else:
        write_json(folder / PLAN, plan.model_dump(mode="json"))
    remove_partial_files(folder)
    return [index for index in range(shards) if not is_whole(shard_path(folder, index))]


def _write_shards(
    examples: FolderExamples, shards: dict[int, range], config: EncodeConfig, device: torch.device, show: bool
) -> None:
    def load(indices: range) -> list[tuple[int, np.ndarray]]:
        return [(index, pixels) for index in indices if (pixels := examples.pixels(index)) is not None]

    channels, *sides = examples.shape
    with tqdm(total=sum(map(len, shards.values())), desc="encoding", unit=" images", disable=not show) as bar:
        for shard, span in shards.items():
            batches = [span[start : start + config.batch_size] for start in range(0, len(span), config.batch_size)]
            rows, kept = [torch.empty(0, 2, 2 * channels, *sides)], []
            for batch, loaded in zip(batches, prefetch(load, batches, config.num_workers), strict=True):
                if loaded:
                    images = torch.from_numpy(np.stack([pixels for _, pixels in loaded])).to(device)
                    both = [examples.autoencoder.moments(view) for view in (images, images.flip(-1))]
                    rows.append(torch.stack(both, dim=1).cpu())
                    kept += [index for index, _ in loaded]
                bar.update(len(batch))
            moments = torch.cat(rows)
            if not moments.isfinite().all():
                raise UserError("The VAE gave values that are not finite. Try --vae-precision fp32.")
            labels = torch.from_numpy(examples.folder.labels[kept]).int()
            write_tensors(shard_path(config.out, shard), {"moments": moments, "labels": labels})


def _finish(folder: Path, plan: Manifest, shards: int) -> Manifest:
    paths = [shard_path(folder, index) for index in range(shards)]
    rows = [len(shard_index(path)[1]) for path in paths]
    if not any(rows):
        raise UserError("No image could be read, so the cache is empty.")
    manifest = plan.replace(shard_rows=rows, shard_bytes=[path.stat().st_size for path in paths])
    write_json(folder / MANIFEST, manifest.model_dump(mode="json"))
    (folder / PLAN).unlink(missing_ok=True)
    log.info("%s holds %d rows in %d class(es).", folder, sum(rows), len(plan.class_names))
    return manifest


def encode(config: EncodeConfig) -> Manifest:
    processes = current_processes()
    examples = FolderExamples(config)
    spans = [
        range(len(examples))[start : start + config.shard_size] for start in range(0, len(examples), config.shard_size)
    ]
    described = {name: getattr(examples, name) for name in ("vae", "image_size", "shape", "class_names", "identity")}
    plan = Manifest(**described, shard_size=config.shard_size, shard_rows=[], shard_bytes=[])
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(config.out)))
        missing = processes.on_main(lambda: _start(config.out, plan, len(spans)))
        if len(missing) < len(spans):
            log.info("%d of %d shards are already there.", len(spans) - len(missing), len(spans))
        mine = {shard: spans[shard] for shard in missing[processes.rank :: processes.count]}
        processes.on_each(lambda: _write_shards(examples, mine, config, processes.device, processes.is_main))
        return processes.on_main(lambda: _finish(config.out, plan, len(spans)))
