"""A step's examples and randomness. Both are drawn for the whole global batch, and each process takes its slice."""

from collections.abc import Generator
from contextlib import closing

import torch
from torch import Tensor

from vca_gen.data.dataset import Dataset
from vca_gen.data.order import batch_indices
from vca_gen.diffusion.objective import Objective
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.training.recipe import Recipe
from vca_gen.training.step import Batch


def training_batches(
    examples: Dataset, objective: Objective, recipe: Recipe, processes: Processes, steps: range, workers: int
) -> Generator[Batch, None, None]:
    size, seed, device = recipe.global_batch_size, recipe.global_seed, processes.device
    mine = processes.share_of(size)

    def load(step: int) -> dict[str, Tensor]:
        indices = batch_indices(len(examples), size, seed, step)[mine]
        flip_draw, drop_draw, time_draw = torch.rand(3, size, generator=generator_for(seed, "choices", step))[:, mine]
        flips = ((flip_draw < 0.5) & recipe.flip).tolist()
        rows, labels = examples.read_batch(indices.tolist(), flips)
        labels[drop_draw < recipe.label_dropout] = len(examples.class_names)
        loaded = {"rows": rows, "t": objective.times(time_draw), "labels": labels}
        if objective.wants_images(step):
            loaded["images"] = examples.images_of(indices.tolist(), flips, rows)
        for name, drawn in objective.draw(size, generator_for(seed, "objective", step), step).items():
            if name in loaded or drawn.shape[:1] != (size,):
                raise UserError(f"The objective's draw of '{name}' needs another name, or {size} rows.")
            loaded[name] = drawn[mine]
        if device.type != "cuda":
            return loaded
        with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
            return {name: tensor.pin_memory() for name, tensor in loaded.items()}

    with closing(prefetch(load, steps, workers)) as ahead:
        for step, loaded in zip(steps, ahead, strict=True):
            extras = {name: tensor.to(device, non_blocking=True) for name, tensor in loaded.items()}
            rows, t, labels = (extras.pop(name) for name in ("rows", "t", "labels"))
            if objective.wants_images(step):
                extras |= objective.look_at(extras.pop("images"))
            generator = generator_for(seed, "noise", step, device=device)
            posterior, noise = torch.randn(2, size, *examples.shape, generator=generator, device=device)[:, mine]
            yield Batch(examples.latents(rows, posterior), noise, t, labels, extras)
