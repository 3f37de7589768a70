"""Makes numbered images. Image i depends on the seed, its label and i, and not on its batch (dopri5 aside)."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from vca_gen.autoencoders.base import Autoencoder
from vca_gen.autoencoders.names import PIXELS
from vca_gen.conditions.base import meanings
from vca_gen.data.conditions import encoded
from vca_gen.diffusion.editing import Edit, StepCallback, invert
from vca_gen.diffusion.flow_solvers import TimedFunction
from vca_gen.diffusion.sampling import Network, SamplerConfig, guided, integrate
from vca_gen.diffusion.trajectory import PLAIN, Trajectory
from vca_gen.generation.conditions import ConditionRows
from vca_gen.generation.mixtures import Label, mixed_field
from vca_gen.generation.originals import Originals
from vca_gen.models.backbone import Backbone
from vca_gen.ops.backend import Backend, describe_backend, set_backend
from vca_gen.runtime.errors import Diverged, UserError
from vca_gen.runtime.graphs import Graphed
from vca_gen.runtime.precision import DTYPES, Precision, cast_linear_layers, computing_in, resolve_precision
from vca_gen.runtime.seeds import derive_seed
from vca_gen.selfcheck.paths import FastPath, Job
from vca_gen.weights.card import ModelCard

log = logging.getLogger(__name__)


def repays_compiling(model: Backbone, image_calls: int, batch_size: int = 32) -> bool:
    job = Job(model=model.config, training=False, precision="auto", batch=batch_size)
    return job.repays_checking(image_calls, model.device)


class Denoiser:
    """Calls a model for sampling, in the chosen precision and backend, optionally compiled or as a CUDA graph."""

    def __init__(
        self,
        model: Backbone,
        precision: Precision = "auto",
        backend: Backend = "auto",
        compiled: bool = False,
        graphed: bool = False,
        tiles: Mapping[str, str] | None = None,
    ) -> None:
        self.device = model.device
        self.precision = resolve_precision(precision, self.device)
        self.compiled, self.graphed, self.calls = compiled, graphed, 0
        self._graphs: dict[tuple[Any, ...], Callable[..., Tensor]] = {}
        dtype = DTYPES[self.precision]
        if compiled or tiles:
            model = copy.deepcopy(model)
            cast_linear_layers(model, self.precision)
        if compiled:
            model.compile_blocks()
        self.model = model
        set_backend(model, backend, tiles)
        self.backend = describe_backend(model, self.device, dtype)

    @classmethod
    def on_path(cls, model: Backbone, precision: Precision, path: FastPath) -> Self:
        return cls(model, precision, path.backend, path.compile, path.cuda_graph, path.tiles)

    def _forward(
        self, internal_guidance: float, names: Sequence[str], x: Tensor, t: Tensor, labels: Tensor, *rest: Tensor
    ) -> Tensor:
        """`rest` holds the conditions of those names, and then a flow map's second time."""
        offered: dict[str, Any] = {"conditions": dict(zip(names, rest, strict=False))} if names else {}
        offered |= {"end": rest[-1]} if len(rest) > len(names) else {}
        with torch.no_grad(), computing_in(self.precision, self.device):
            if internal_guidance == 1:
                return self.model(x, t, labels, **offered).float()
            final, _, early = self.model(x, t, labels, early=True, **offered)
        # A DiT's further channels are its variance, which is not guided.
        final, channels = final.float(), x.shape[1]
        pushed = early[:, :channels].float().lerp(final[:, :channels], internal_guidance)
        return torch.cat([pushed, final[:, channels:]], dim=1)

    def __call__(
        self, x: Tensor, t: Tensor, labels: Tensor, *end: Tensor, internal_guidance: float = 1,
        conditions: Mapping[str, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        """The model's fp32 output for x, as (batch, channels, height, width). `end` is a flow map's second time."""
        self.calls += 1
        names, inputs = tuple(conditions or ()), (x, t, labels, *(conditions or {}).values(), *end)
        if not self.graphed:
            return self._forward(internal_guidance, names, *inputs)
        if (key := (x.shape, len(end), internal_guidance, names)) not in self._graphs:
            self._graphs[key] = Graphed(functools.partial(self._forward, internal_guidance, names))
        # Heun and dopri5 keep earlier outputs, which the next replay would overwrite.
        return self._graphs[key](*inputs).clone()


class NoiseStreams:
    """Draws batches of noise from one CPU generator per image, so that all devices and batch sizes get the same."""

    def __init__(self, seed: int, indices: Sequence[int], shape: tuple[int, ...], device: torch.device) -> None:
        # Counting up from one hash keeps 50,000 seeds distinct in the 32 bits that the generator reads.
        first = derive_seed(seed, "image")
        self.generators = [torch.Generator().manual_seed(first + index) for index in indices]
        self._shape, self._device = shape, device

    def __call__(self) -> Tensor:
        noise = torch.empty(len(self.generators), *self._shape, pin_memory=self._device.type == "cuda")
        for row, generator in zip(noise, self.generators, strict=True):
            if generator.device.type == "cpu":
                row.normal_(generator=generator)
            else:
                row.copy_(torch.randn(self._shape, generator=generator, device=generator.device))
        return noise.to(self._device, non_blocking=True)


def check_guide(card: ModelCard, guide: ModelCard) -> None:
    def facts(each: ModelCard) -> dict[str, object]:
        shape = each.model.model_dump(include={"family", "input_size", "in_channels", "num_classes"})
        shape["conditions"] = meanings(each.model.conditions)
        return shape | each.flow.model_dump(include={"path_type", "prediction", "noise_scale"})

    ours, theirs = facts(card), facts(guide)
    differing = [name for name in ours if ours[name] != theirs[name]]
    differing += ["class names"] * (
        card.named_classes and guide.named_classes and card.class_names != guide.class_names
    )
    differing += ["VAE"] * (len({card.vae_encoder, guide.vae_encoder} - {None}) > 1)
    if differing:
        raise UserError(f"--guide must be a weaker model of the same task, and differs in its {', '.join(differing)}.")


def check_guidance(card: ModelCard, scale: float, has_guide: bool = False) -> None:
    if card.model.flow_map:
        if scale != (own := card.sampling.get("cfg_scale", 1)) or has_guide:
            raise UserError(
                f"This flow map was trained with its guidance of {own:g} folded in, and takes no other. Leave out "
                "--cfg-scale and --guide, or train one with --objective-options cfg_scale=SCALE."
            )
    elif scale != 1 and not has_guide and not (card.model.null_class and card.trained_unconditional):
        raise UserError("This model was trained without label dropout, so it cannot be guided. Pass --cfg-scale 1.")
    if scale < 1:
        log.warning("Guidance %g pushes away from the class. It is 1, not 0, that turns guidance off.", scale)


def _finite(latents: Tensor) -> Tensor:
    if not latents.isfinite().all():
        raise Diverged("Sampling gave values that are not finite. Try --precision fp32, more steps or less guidance.")
    return latents


@dataclass
class ImageGenerator:
    """Samples and decodes numbered images from a denoiser, under fixed sampler settings, guidance and seed."""

    denoiser: Denoiser
    card: ModelCard
    autoencoder: Autoencoder
    sampling: SamplerConfig
    cfg_scale: float
    seed: int
    batch_size: int
    on_call: Callable[[], object] = lambda: None
    guide: Denoiser | None = None
    """A weaker model to guide away from, in place of the output for no class."""
    start: Tensor | None = None
    """Each image's first noise, in place of the seed's."""
    generators: Sequence[torch.Generator] = ()
    """Each image's source of noise, in place of the seed's."""
    originals: Originals | None = None
    """The pictures to edit."""
    on_step: StepCallback | None = None
    conditions: ConditionRows | None = None

    def __post_init__(self) -> None:
        self.sampling = self.sampling.resolved(self.card.model.family, self.card.vae == PIXELS)

    def planned_calls(self) -> int | None:
        return self.sampling.planned_calls()

    def _filler(self, count: int) -> int:
        """The rows that pad a short batch, which is far cheaper than compiling for its size."""
        return self.batch_size - count if self.denoiser.compiled and self.sampling.sampler != "dopri5" else 0

    def _conditions(self, indices: Sequence[int]) -> dict[str, Tensor]:
        padded, device = [*indices, *[0] * self._filler(len(indices))], self.denoiser.device
        with torch.no_grad():
            read = self.conditions(padded) if self.conditions else {}
            found = {name: encoded(rows.to(device), self.autoencoder) for name, rows in read.items()}
        return {name: rows.expand(len(padded), *rows.shape[1:]) for name, rows in found.items()}

    def _field(self, indices: Sequence[int], labels: Sequence[Label]) -> TimedFunction:
        """The guided prediction for a batch of those images and its filler."""
        model, conditions = self.card.model, self._conditions(indices)
        scale = 1 if model.flow_map else self.cfg_scale  # A flow map has its guidance inside.

        def called(denoiser: Denoiser, given: dict[str, Tensor]) -> Network:
            own = denoiser is self.denoiser

            def network(x: Tensor, t: Tensor, y: Tensor, *end: Tensor) -> Tensor:
                if own:
                    self.on_call()
                # Guidance doubles the batch, and both halves keep their conditions.
                repeated = {name: torch.cat([rows] * (len(x) // len(rows))) for name, rows in given.items()}
                factor = self.sampling.internal_guidance if own else 1
                return denoiser(x, t, y, *end, internal_guidance=factor, conditions=repeated)

            return network

        network, weak = called(self.denoiser, conditions), self.guide and called(self.guide, conditions)
        bare = called(self.denoiser, {}) if conditions else None

        def field_of(classes: Tensor) -> TimedFunction:
            return guided(network, model.family, classes, model.num_classes, scale, self.sampling, weak, bare)

        padded = [*labels, *[0] * self._filler(len(labels))]
        return mixed_field(field_of, padded, model.num_classes, self.denoiser.device)

    def _known_latents(self, indices: Sequence[int]) -> Tensor:
        assert self.originals is not None
        padded = [*indices, *[0] * self._filler(len(indices))]
        return self.originals.latents(padded, self.autoencoder, self.denoiser.device)

    def _edit(self, indices: Sequence[int]) -> Edit:
        edit, count, on_step = Edit(self.card.model.family, self.card.flow), len(indices), self.on_step
        if on_step:
            edit.callback = lambda step, level, x: torch.cat([on_step(step, level, x[:count]), x[count:]])
        if self.originals:
            padded = [*indices, *[0] * self._filler(count)]
            edit.known, edit.strength = self._known_latents(indices), self.originals.strength
            edit.redrawn = self.originals.redrawn_latents(padded, self.autoencoder.stride, self.denoiser.device)
        return edit

    def latents(self, indices: Sequence[int], labels: Sequence[Label]) -> Tensor:
        model, device, count = self.card.model, self.denoiser.device, len(indices)
        if self.originals and self.originals.strength == 0:
            return self._known_latents(indices)[:count]
        filler = self._filler(count)
        draw = NoiseStreams(self.seed, [*indices, *[0] * filler], (model.in_channels, *model.input_size), device)
        if self.generators:
            draw.generators[:count] = [self.generators[index] for index in indices]
        # With seeded streams, draw even if `start` replaces the result, so that the later draws stay the same.
        start = (
            draw()
            if self.start is None or not self.generators
            else torch.zeros(count + filler, *self.start.shape[1:], device=device)
        )
        if self.start is not None:
            start[:count] = self.start[list(indices)]
        trajectory: Trajectory = self._edit(indices) if self.originals or self.on_step else PLAIN
        field = self._field(indices, labels)
        return _finite(integrate(field, start, draw, self.card.flow, self.sampling, model.family, trajectory)[:count])

    def inverted(self, indices: Sequence[int], labels: Sequence[Label]) -> Tensor:
        """The noise that leads to those originals under those labels."""
        family, steps = self.card.model.family, self.sampling.num_sampling_steps
        noise = invert(self._field(indices, labels), self._known_latents(indices), family, self.card.flow, steps)
        return _finite(noise[: len(indices)])

    def images(self, indices: Sequence[int], labels: Sequence[Label]) -> Tensor:
        """One batch, as uint8 (batch, channels, height, width) on the model's device."""
        images = self.autoencoder.decode(self.latents(indices, labels))
        return self.originals.pasted_over(images, indices) if self.originals else images

    def batches(self, labels: Sequence[int]) -> Iterator[Tensor]:
        """Yields images 0 to len(labels) - 1, in uint8 batches."""
        for start in range(0, len(labels), self.batch_size):
            chosen = labels[start : start + self.batch_size]
            yield self.images(range(start, start + len(chosen)), chosen)
