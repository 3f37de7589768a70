"""The plain loss on held-out examples, at fixed noise and times."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vca_gen.data.dataset import CONTENT, Dataset, encoded_inputs
from vca_gen.diffusion.families import objective_for
from vca_gen.diffusion.objective import Batch
from vca_gen.models.network import with_inputs
from vca_gen.runtime.devices import computing_in, moved_to
from vca_gen.runtime.progress import on_a_terminal, progress
from vca_gen.runtime.seeds import generator_for
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.training.callbacks.base import Run
from vca_gen.training.callbacks.progress import Measurement
from vca_gen.training.tracking import AS_TRAINED

_GROUP = 64


def _examples_of(run: Run) -> Dataset:
    """A run that holds nothing out takes this loss on its training set."""
    return run.plan.examples if run.plan.held_out is None else run.plan.held_out


def _batches(run: Run, examples: Dataset, indices: list[int], t: Tensor, number: int) -> Iterator[Batch]:
    """The `number`-th group of held-out examples, with its fixed noise, in pieces that fit the device."""
    flips, device = [False] * len(indices), run.processes.device
    rows, labels = examples.read_batch(indices, flips)
    posterior, noise = torch.randn(2, len(indices), *examples.shape, generator=generator_for("held out", number))
    labels, noise = run.drawer.held_out_labels[labels], run.plan.card.flow.noise_scale * noise
    stored = Batch(rows, noise, t, labels, {"posterior": posterior}, examples.read_inputs(indices, flips))
    size = run.config.images_at_a_time(run.processes.count)
    if examples.autoencoder:
        size = examples.autoencoder.batch_size(examples.image_size, device, size)
    for piece in stored.with_tensors(moved_to(each, device) for each in stored.tensors()).split(size):
        data = examples.latents(piece.data, piece.extras["posterior"])
        yield replace(piece, data=data, inputs=encoded_inputs(piece.inputs, examples.autoencoder))


@torch.no_grad()
def held_out_loss(run: Run, denoiser: Denoiser, as_trained: bool = False) -> float:
    """At even times, so that any two runs compare, or else at the times of training. The ranks share the work, and
    each gets the figure."""
    held_out, processes, card = _examples_of(run), run.processes, run.plan.card
    objective = objective_for(card.model.family, card.flow, processes.device)
    chosen = torch.randperm(len(held_out), generator=generator_for("held out"))[: run.config.val_samples]
    # Evenly spread times give a steadier figure than random ones.
    times = (run.plan.loss if as_trained else objective).times((torch.arange(len(chosen)) + 0.5) / len(chosen))
    groups, first = [], 0
    for examples in held_out.by_shape:
        inside = (chosen >= first) & (chosen < first + len(examples))
        pieces = (each[inside].split(_GROUP) for each in (chosen - first, times))
        groups += [(examples, indices.tolist(), t) for indices, t in zip(*pieces, strict=True) if len(indices)]
        first += len(examples)

    def my_sum() -> float:
        total, mine = 0.0, range(processes.rank, len(groups), processes.count)
        batches = (batch for number in mine for batch in _batches(run, *groups[number], number))
        for batch in progress(batches, desc="held-out loss", unit=" batches", disable=not processes.is_main):
            with computing_in(denoiser.precision, processes.device):
                losses = objective(with_inputs(denoiser.model, batch.inputs), batch)["loss"]
            total += losses.cpu().double().sum().item()
        return total

    return sum(processes.on_each(my_sum)) / len(chosen)


def held_out_seconds(run: Run) -> float:
    examples, costs = _examples_of(run), run.plan.costs
    is_cached = examples.autoencoder is None or (run.config.encode and not run.config.val_path)
    each = costs.forward if is_cached else costs.forward + costs.read + costs.encode
    return min(len(examples), run.config.val_samples) * each / run.processes.count


class HeldOutLoss(Measurement):
    """Logs the held-out loss every --val-every steps."""

    title = "val_loss"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.every = self.config.val_every
        run.fingerprint["--val-path"] = [_examples_of(run).fingerprint.get(CONTENT), self.config.val_samples]

    def expected_seconds(self) -> float:
        return held_out_seconds(self.run) * (2 if self._has_uneven_times else 1)

    @property
    def _has_uneven_times(self) -> bool:
        card = self.run.plan.card
        is_uneven = self.config.time_sampling != "uniform" or card.flow.time_shift != 1
        return is_uneven and card.has_plain_objective

    def __call__(self) -> None:
        denoiser = self.run.denoiser()
        figures = {self.title: (loss := held_out_loss(self.run, denoiser))}
        if self._has_uneven_times:
            figures[AS_TRAINED] = held_out_loss(self.run, denoiser, as_trained=True)
        self.add_to_the_log(figures, None if on_a_terminal() else f"{self.title} {loss:.5g}")
