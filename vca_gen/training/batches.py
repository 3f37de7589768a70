"""A step's examples and randomness. Both are drawn for the whole global batch, and each process takes its slice."""

from collections.abc import Generator
from contextlib import closing

import torch
from torch import Tensor

from vca_gen.data.examples import Examples
from vca_gen.data.order import batch_indices
from vca_gen.diffusion.objective import Objective
from vca_gen.runtime.prefetch import prefetch
from vca_gen.runtime.processes import Processes
from vca_gen.runtime.seeds import generator_for
from vca_gen.training.recipe import Recipe
from vca_gen.training.step import Batch


def training_batches(
    examples: Examples, objective: Objective, recipe: Recipe, processes: Processes, steps: range, workers: int
) -> Generator[Batch, None, None]:
    size, seed, device = recipe.global_batch_size, recipe.global_seed, processes.device
    mine = processes.share_of(size)

    def load(step: int) -> list[Tensor]:
        indices = batch_indices(len(examples), size, seed, step)[mine]
        flip_draw, drop_draw, time_draw = torch.rand(3, size, generator=generator_for(seed, "choices", step))[:, mine]
        rows, labels = examples.read_batch(indices.tolist(), ((flip_draw < 0.5) & recipe.flip).tolist())
        labels[drop_draw < recipe.label_dropout] = len(examples.class_names)
        loaded = [rows, objective.times(time_draw), labels]
        if device.type != "cuda":
            return loaded
        with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
            return [tensor.pin_memory() for tensor in loaded]

    with closing(prefetch(load, steps, workers)) as ahead:
        for step, loaded in zip(steps, ahead, strict=True):
            rows, t, labels = (tensor.to(device, non_blocking=True) for tensor in loaded)
            generator = generator_for(seed, "noise", step, device=device)
            posterior, noise = torch.randn(2, size, *examples.shape, generator=generator, device=device)[:, mine]
            yield Batch(examples.latents(rows, posterior), noise, t, labels)
