"""A step's examples and randomness. Both are drawn for the whole global batch, and each process takes its slice."""

import math
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from torch import Tensor

from vca_gen.conditions.base import ConditionInput
from vca_gen.data.caches.latent_cache import LatentCache
from vca_gen.data.conditions import encoded
from vca_gen.data.dataset import Dataset
from vca_gen.data.order import bucket_turn, step_examples
from vca_gen.diffusion.base import CONDITION, Batch, Objective
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.forked import ForkedReaders, Reader
from vca_gen.runtime.image_size import sides_of
from vca_gen.runtime.launchers import cores_of_this_rank
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.training.data_wait import DataWait
from vca_gen.training.optimization import OptimizationConfig

# Fewer images are decoded in less time than it takes to start the processes.
_IMAGES_THAT_REPAY_FORKING = 2000
# Each decoder holds two batches of pixels in memory, and this many already decode faster than one GPU trains.
_MOST_DEFAULT_DECODERS = 32
_DROPPED = "dropped."


def default_decode_workers(images: int) -> int:
    """The number of decoding processes for a rank that will read that many images."""
    cores = min(cores_of_this_rank(), _MOST_DEFAULT_DECODERS)
    return cores if cores > 1 and images >= _IMAGES_THAT_REPAY_FORKING else 0


def advice_on_waiting(examples: Dataset, with_images: bool) -> str:
    """Advice for the user on what to change if loading these examples keeps the device waiting."""
    if examples.decodes_files(with_images=False):
        return "Train from a latent cache, which vca-gen encode makes, or give each process more cores."
    if examples.decodes_files(with_images):
        return "It decodes images for alignment. Add them to the cache with vca-gen encode --crops."
    return "Copy the cache to a local disk, or raise --num-workers."


def dropped_conditions(
    conditions: dict[str, ConditionInput], name: str, label_draw: Tensor, recipe: OptimizationConfig, step: int
) -> Tensor:
    """True where a condition is dropped, for the whole global batch, in a shape that broadcasts over its values.

    As in InstructPix2Pix, all conditions go together in half of the examples whose label is dropped, and in as many
    others. Where there are several, or several named quantities, each also goes alone, so that any may be left out.
    """
    share, form = recipe.condition_dropout, conditions[name]
    start = min(recipe.label_dropout - min(recipe.label_dropout, share) / 2, 1 - share)
    dropped = ((label_draw >= start) & (label_draw < start + share))[:, None]
    if len(conditions) > 1 or len(form.names) > 1:
        generator = generator_for(recipe.global_seed, "condition", name, step)
        dropped = dropped | (torch.rand(len(label_draw), len(form.names) or 1, generator=generator) < share)
    return dropped[..., None, None] if form.is_picture else dropped


def training_batches(
    examples: Dataset, objective: Objective, recipe: OptimizationConfig, processes: Processes, steps: range,
    workers: int, decode_workers: int = 0, wait: DataWait | None = None,
) -> Generator[Batch, None, None]:  # fmt: skip
    """This rank's batch for each step, on its device.

    Args:
        workers: Threads that load batches ahead.
        decode_workers: Processes that decode image files for those threads, where there are any to decode.
        wait: Is told how long each batch but the first is waited for.
    """
    size, seed, device = recipe.global_batch_size, recipe.global_seed, processes.device
    mine = processes.share_of(size)
    buckets, counts = examples.buckets, [len(each) for each in examples.buckets]
    read_rows: Reader = lambda number, *given: buckets[number].read_batch(*given)  # noqa: E731
    read_images: Reader = lambda number, *given: (buckets[number].images_of(*given), None)  # noqa: E731

    def bucket_of(step: int) -> Dataset:
        return buckets[bucket_turn(counts, seed, step)[0]]

    def with_buffer(step: int) -> tuple[Any, ...]:
        if not isinstance(bucket := bucket_of(step), LatentCache):
            return (step,)
        return step, bucket.empty_batch(mine.stop - mine.start, pinned=device.type == "cuda")

    def load(task: tuple[Any, ...]) -> dict[str, Tensor]:
        step, *buffer = task
        number, chosen = step_examples(counts, size, seed, step)
        choices, indices = torch.rand(3, size, generator=generator_for(seed, "choices", step)), chosen[mine].tolist()
        flip_draw, drop_draw, time_draw = choices[:, mine]
        flips = ((flip_draw < 0.5) & recipe.flip).tolist()
        rows, labels = read_rows(number, indices, flips, *buffer)
        labels = torch.as_tensor(labels).masked_fill(drop_draw < recipe.label_dropout, len(examples.class_names))
        loaded = {"rows": rows, "t": objective.times(time_draw), "labels": labels}
        if objective.wants_images(step):
            loaded["images"] = read_images(number, indices, flips, rows)[0]
        for name, values in buckets[number].read_conditions(indices, flips).items():
            loaded[CONDITION + name] = values
            loaded[_DROPPED + name] = dropped_conditions(examples.conditions, name, choices[1], recipe, step)[mine]
        for name, drawn in objective.draw(size, generator_for(seed, "objective", step), step).items():
            if name in loaded or drawn.shape[:1] != (size,):
                raise UserError(f"The objective's draw of '{name}' needs another name, or {size} rows.")
            loaded[name] = drawn[mine]
        if device.type != "cuda":
            return loaded
        with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
            return {name: tensor.pin_memory() for name, tensor in loaded.items()}

    with ExitStack() as stack:
        if decode_workers and steps and examples.decodes_files(objective.wants_images(steps[0])):
            most_bytes = (mine.stop - mine.start) * 3 * max(math.prod(sides_of(each.image_size)) for each in buckets)
            workers = max(workers, decode_workers)
            if examples.decodes_files(with_images=False):
                read_rows = stack.enter_context(
                    ForkedReaders(_with_plain_labels(read_rows), most_bytes, decode_workers)
                )
            else:
                forked = stack.enter_context(ForkedReaders(read_images, most_bytes, decode_workers))
                read_images = lambda *given: forked(*given[:-1], None)  # noqa: E731
        ahead = stack.enter_context(closing(prefetch(load, map(with_buffer, steps), workers)))
        for step in steps:
            with wait.waiting() if wait and step != steps[0] else nullcontext():
                loaded = next(ahead)
            yield _on_device(loaded, bucket_of(step), objective, recipe, processes, step)


def _with_plain_labels(reader: Reader) -> Reader:
    """A reader that returns its labels as a list. torch would pass a tensor of labels between processes through a
    shared-memory file of its own."""

    def read(*given: Any) -> tuple[Tensor, list[int]]:
        rows, labels = reader(*given)
        return rows, labels.tolist()

    return read


def _on_device(
    loaded: dict[str, Tensor],
    examples: Dataset,
    objective: Objective,
    recipe: OptimizationConfig,
    processes: Processes,
    step: int,
) -> Batch:
    """Builds a step's `Batch` on the device: moves the loaded tensors there, draws the noise, runs the VAE where
    needed, and samples the latents from its posterior."""
    size, device = recipe.global_batch_size, processes.device
    extras = {name: tensor.to(device, non_blocking=True) for name, tensor in loaded.items()}
    rows, t, labels = (extras.pop(name) for name in ("rows", "t", "labels"))
    if objective.wants_images(step):
        extras |= objective.extras_from_images(extras.pop("images"), step)
    for name in examples.conditions:
        values, dropped = encoded(extras[CONDITION + name], examples.autoencoder), extras.pop(_DROPPED + name)
        extras[CONDITION + name] = values.masked_fill(dropped, torch.nan)
    generator = generator_for(recipe.global_seed, "noise", step, device=device)
    draws = torch.randn(2, size, *examples.shape, generator=generator, device=device)
    posterior, noise = draws[:, processes.share_of(size)]
    noise = noise if (deviation := objective.batch_noise_deviation()) == 1 else deviation * noise
    return Batch(examples.latents(rows, posterior), noise, t, labels, extras)
