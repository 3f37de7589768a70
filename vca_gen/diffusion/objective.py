"""The base class of training objectives, and the batch that they take."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Batch:
    """A training batch with its noise and times. Every tensor has one row per example.

    It unpacks as (data, noise, t, labels).
    """

    data: Tensor
    noise: Tensor
    t: Tensor
    labels: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """What the objective's `draw` and `extras_from_images` gave."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """Whatever else the model takes for each example. The trainer passes these to each call of the model. A call on
    only some of the examples must say which, as `model(x, t, y, rows=indices)`."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.noise, self.t, self.labels))

    def tensors(self) -> list[Tensor]:
        return [*self, *self.extras.values(), *self.inputs.values()]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        """A batch of the same form, from tensors in the order that `tensors` gives them."""
        data, noise, t, labels, *rest = tensors
        extras = dict(zip(self.extras, rest, strict=False))
        return Batch(data, noise, t, labels, extras, dict(zip(self.inputs, rest[len(extras) :], strict=True)))

    def split(self, size: int) -> list["Batch"]:
        pieces = zip(*(tensor.split(size) for tensor in self.tensors()), strict=True)
        return [self.with_tensors(piece) for piece in pieces]


class Objective(nn.Module):
    """Owns the forward pass of training. Its own parameters are trained and saved with a run, and never exported.

    Subclass `FlowObjective` or `DiffusionObjective`, which say how the model is sampled, and override `forward`.
    To be replayed as a CUDA graph, `forward` must draw nothing and read no tensor on the host: randomness, and any
    value that changes with the step, comes from `draw`.
    """

    family: ClassVar[str]
    samplers: ClassVar[tuple[str, ...]]
    """The names of the family's samplers. The first is the default."""
    model_fields: ClassVar[dict[str, Any]] = {}
    """The fields of `ModelConfig` that it needs set."""

    def forward(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        """Losses by name, each with one value an example. `loss` is what is trained, and the rest are only logged.

        Args:
            model: Called as `model(x, t, y)`, as often as the objective likes.
            batch: The examples, and the randomness that was drawn for them.
        """
        output = model(self.noised(batch.data, batch.noise, batch.t), batch.t, batch.labels)
        return {"loss": self.loss(output.float(), batch.data, batch.noise, batch.t)}

    def draw(self, size: int, generator: torch.Generator | None, step: int) -> dict[str, Tensor]:
        """More inputs for `forward`, which finds them in `batch.extras`. They are made on the CPU for the whole global
        batch, so that the number of processes changes nothing.

        Args:
            size: The number of rows that each tensor must have.
            generator: The only source of randomness. It is seeded from the run's seed and the step.
            step: Counted from 0.
        """
        return {}

    def sampling(self) -> dict[str, Any]:
        """How a model trained under this objective is sampled by default, which its card records: `cfg_scale`, and any
        fields of `SamplerConfig`, such as `sampler` and `num_sampling_steps`."""
        return {}

    def wants_images(self, step: int) -> bool:
        """Whether `extras_from_images` is to be called in this step."""
        return False

    def extras_from_images(self, images: Tensor, step: int) -> dict[str, Tensor]:
        """What to add to `batch.extras`, given the examples' own pixels with the same crop and flip.

        It runs on the device, outside any CUDA graph. Return the pixels themselves to work on them in `forward`.

        Args:
            images: uint8 (batch, channels, height, width).
            step: Counted from 0.
        """
        return {}

    def batch(self, data: Tensor, labels: Tensor, generator: torch.Generator | None = None, step: int = 0) -> Batch:
        """Draws one step's randomness, for a training loop of your own.

        Args:
            data: Latents, or pixels in [-1, 1], as (batch, channels, height, width).
            labels: One class index an example. The model's `num_classes` means no class.
            generator: A CPU generator. By default torch's global one.
            step: Passed on to `draw`.
        """
        noise = self.batch_noise_deviation() * torch.randn(data.shape, generator=generator)
        t = self.times(self.shift_draws(torch.rand(len(data), generator=generator)))
        extras = {name: each.to(data.device) for name, each in self.draw(len(data), generator, step).items()}
        return Batch(data, noise.to(data), t.to(data.device), labels, extras)

    def batch_noise_deviation(self) -> float:
        """The standard deviation of `batch.noise`."""
        return 1.0

    def shift_draws(self, uniform: Tensor) -> Tensor:
        """Warps the draws of training before `times` gets them. A flow applies its time shift here."""
        return uniform

    def times(self, uniform: Tensor) -> Tensor:
        """Training times, from uniform draws in [0, 1)."""
        raise NotImplementedError

    def noised(self, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """The model's input: `data` noised to the times `t`, in the shape of `data`."""
        raise NotImplementedError

    def loss(self, output: Tensor, data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """The family's plain loss for the model's output, with one value an example."""
        raise NotImplementedError

    @staticmethod
    def noise_level(t: float) -> float:
        """The noise level at time t, from 0 (clean) to 1 (pure noise)."""
        raise NotImplementedError

    @staticmethod
    def time_at(noise_level: float) -> float:
        """The inverse of `noise_level`."""
        raise NotImplementedError
