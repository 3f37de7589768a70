"""Makes a request's images, a batch at a time. Only under dopri5 does an image depend on the rest of its batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vca_gen.diffusion.editing import Edit, invert
from vca_gen.diffusion.flow_solvers import TimedFunction
from vca_gen.diffusion.guidance import guided
from vca_gen.diffusion.sampling import integrate
from vca_gen.models.autoencoders.base import Autoencoder
from vca_gen.runtime.errors import Diverged
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import derive_seed
from vca_gen.sampling.conditions import model_inputs, repeated
from vca_gen.sampling.denoiser import Denoiser
from vca_gen.sampling.labels import mixed_field, most_parts
from vca_gen.sampling.request import Request
from vca_gen.weights.card import ModelCard


def _finite(latents: Tensor) -> Tensor:
    if not latents.isfinite().all():
        raise Diverged("Sampling gave values that are not finite. Try --precision fp32, more steps or less guidance.")
    return latents


@dataclass
class ImageGenerator:
    """Samples and decodes the numbered images of one request."""

    request: Request
    card: ModelCard
    autoencoder: Autoencoder
    denoiser: Denoiser
    guide: Denoiser | None = None
    """A weaker model to guide away from, in place of the output for no class."""
    guide_label: int | None = None
    """The label that the guide is given in place of each image's, where it has other classes."""
    on_call: Callable[[], object] | None = None
    """Is told of each call of the model, for a progress bar."""

    def _padded(self, numbers: Sequence[int]) -> list[int]:
        """Fills a short batch with copies of its first image, which is far cheaper than compiling for its size."""
        if self.denoiser.speedups.compile and self.request.sampling.sampler != "dopri5":
            return [*numbers, *[numbers[0]] * (self.request.batch_size - len(numbers))]
        return list(numbers)

    def _noise_source(self, rows: list[int], count: int) -> Callable[[], Tensor]:
        """A function that draws a batch of noise from one generator for each image. The seed's are on the CPU, so
        that all devices and batch sizes get the same. Only the first `count` rows are real."""
        request, model, device = self.request, self.card.model, self.denoiser.device
        # Counting up from one hash keeps 50,000 seeds distinct in the 32 bits that the generator reads.
        first = derive_seed(request.seed, "image")
        generators = [torch.Generator().manual_seed(first + number) for number in rows]
        if request.generators:
            generators[:count] = [request.generators[number] for number in rows[:count]]

        def draw() -> Tensor:
            noise = torch.empty(len(rows), model.in_channels, *model.input_size, pin_memory=device.type == "cuda")
            for row, generator in zip(noise, generators, strict=True):
                row.copy_(torch.randn(row.shape, generator=generator, device=generator.device))
            return noise.to(device, non_blocking=device.type == "cuda")

        return draw

    def _call_model(
        self, inputs: dict[str, Tensor], x: Tensor, t: Tensor, labels: Tensor, end: Tensor | None = None
    ) -> Tensor:
        if self.on_call:
            self.on_call()
        return self.denoiser(x, t, labels, end, self.request.sampling.internal_guidance, repeated(inputs, len(x)))

    def _call_guide(self, inputs: dict[str, Tensor], x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        assert self.guide is not None
        if self.guide_label is not None:
            labels = torch.full_like(labels, self.guide_label)
        return self.guide(x, t, labels, inputs=repeated(inputs, len(x)))

    def _field(self, rows: list[int]) -> TimedFunction:
        """The guided prediction for a batch of those images, as a function of x and t."""
        request, model, device = self.request, self.card.model, self.denoiser.device
        inputs = model_inputs(request.inputs, rows, self.autoencoder, device) if request.inputs else {}
        network = partial(self._call_model, inputs)
        weak = partial(self._call_guide, inputs) if self.guide else None
        bare = partial(self._call_model, {}) if inputs else None
        scale = 1 if self.card.fixed_guidance else request.cfg_scale

        def field_of(classes: Tensor) -> TimedFunction:
            return guided(network, model.family, classes, model.num_classes, scale, request.sampling, weak, bare)

        return mixed_field(field_of, [request.labels[number] for number in rows], model.num_classes, device)

    def _trajectory(self, rows: list[int], count: int) -> Edit:
        """With no originals and no callback, it leaves the sampler's steps as they are."""
        originals, on_step, device = self.request.originals, self.request.on_step, self.denoiser.device
        edit = Edit(self.card.model.family, self.card.sampling_flow)
        if on_step:
            edit.callback = lambda step, level, x: torch.cat([on_step(step, level, x[:count]), x[count:]])
        if originals:
            edit.known, edit.strength = originals.latents(rows, self.autoencoder, device), originals.strength
            edit.redrawn = originals.redrawn_latents(rows, self.autoencoder.stride, device)
        return edit

    def latents(self, numbers: Sequence[int]) -> Tensor:
        """One batch, as (batch, channels, height, width) on the model's device."""
        request, card, device = self.request, self.card, self.denoiser.device
        if request.originals and request.originals.strength == 0:
            return request.originals.latents(numbers, self.autoencoder, device)
        rows, count = self._padded(numbers), len(numbers)
        draw = self._noise_source(rows, count)
        if request.noise is None:
            start = draw()
        else:
            start = request.noise[rows].to(device, torch.float32)
            if not request.generators:
                draw()  # The seed's later draws stay as they would be without the given noise.
        trajectory = self._trajectory(rows, count)
        data = integrate(
            self._field(rows), start, draw, card.sampling_flow, request.sampling, card.model.family, trajectory
        )
        return _finite(data[:count])

    def images(self, numbers: Sequence[int]) -> Tensor:
        """One batch, as uint8 (batch, channels, height, width) on the model's device."""
        images, originals = self.autoencoder.decode(self.latents(numbers)), self.request.originals
        return originals.pasted_over(images, numbers) if originals else images

    def inverted(self, numbers: Sequence[int]) -> Tensor:
        """The noise that leads to those originals under their labels."""
        request, rows = self.request, self._padded(numbers)
        assert request.originals is not None
        data = request.originals.latents(rows, self.autoencoder, self.denoiser.device)
        steps = request.sampling.num_sampling_steps
        noise = invert(self._field(rows), data, self.card.model.family, self.card.sampling_flow, steps)
        return _finite(noise[: len(numbers)])

    def in_batches(self, draw: Callable[[Sequence[int]], Tensor], calls: int | None = None) -> Iterator[Tensor]:
        """Yields what `draw`, one of the three methods above, gives for each batch, under a progress bar.

        `calls` is the number of network calls in a batch without mixtures, where it is known.
        """
        labels, batches = self.request.labels, self.request.batches()
        total = None
        if calls:
            total = calls * sum(most_parts(labels[batch.start : batch.stop]) for batch in batches)
        with progress(total=total, desc="sampling", unit=" calls", delay=1) as bar:
            self.on_call = bar.update
            yield from map(draw, batches)
