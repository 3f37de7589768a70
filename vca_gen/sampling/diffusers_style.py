"""The arguments of a pipeline's call that follow diffusers: its words, noise, step callback and kinds of output."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import caption
from vca_gen.diffusion.editing import StepCallback
from vca_gen.runtime.errors import UserError
from vca_gen.sampling.grid import draw_grid

OutputType = Literal["pil", "np", "pt", "latent"]
_MOST_SHOWN = 64


@dataclass(frozen=True)
class PipelineOutput:
    """What calling a `Pipeline` returns: the images, their class indices and the number of network calls."""

    images: Any
    """A list of PIL images, or as `output_type` asked."""
    labels: list[Any]
    """Each image's class index. It is None for no class, and a dict of weights for a mixture."""
    network_calls: int
    _class_names: Sequence[str] = field(default=(), repr=False)

    def _repr_png_(self) -> bytes | None:
        """A notebook shows PIL images as a grid with their classes."""
        if not isinstance(self.images, list):
            return None
        labels, file = self.labels[:_MOST_SHOWN], io.BytesIO()
        captions = [caption(self._class_names[label]) if isinstance(label, int) else " " for label in labels]
        draw_grid(self.images[:_MOST_SHOWN], captions, columns=8).save(file, "PNG")
        return file.getvalue()


def one_of(**words: Any) -> Any:
    """The value of whichever of several words for one argument was given, or None."""
    given = {word: value for word, value in words.items() if value is not None}
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)} are the same argument. Give one.")
    return next(iter(given.values()), None)


def starting_noise(
    shape: tuple[int, ...], latents: Tensor | None, generator: torch.Generator | Sequence[torch.Generator] | None
) -> tuple[Tensor | None, list[torch.Generator]]:
    """The starting noise and each image's generator, from the user's arguments. None and [] leave them to the seed."""
    if latents is not None and tuple(latents.shape) != shape:
        raise UserError(f"latents must have the shape {shape}, not {tuple(latents.shape)}.")
    if not isinstance(generator, torch.Generator):
        if generator is not None and len(generator) != shape[0]:
            raise UserError(f"Give one generator, or one for each of the {shape[0]} images, not {len(generator)}.")
        return latents, list(generator or [])
    if latents is None:
        latents = torch.randn(shape, generator=generator, device=generator.device)
    # A stream for each image keeps it independent of the batch size.
    seeds = torch.randint(2**32, shape[:1], generator=generator, device=generator.device).tolist()
    return latents, [torch.Generator().manual_seed(seed) for seed in seeds]


def step_callback(pipeline: object, callback: Callable[..., Any]) -> StepCallback:
    """Calls a user's `callback_on_step_end`, and takes over the latents that it returns, if any."""

    def on_step(step: int, noise_level: float, latents: Tensor) -> Tensor:
        returned = callback(pipeline, step, noise_level, {"latents": latents})
        if returned is None:
            return latents
        changed = returned.get("latents", latents) if isinstance(returned, dict) else None
        if not isinstance(changed, Tensor) or changed.shape != latents.shape:
            raise UserError(f"The callback must return None, or a dict with 'latents' of shape {tuple(latents.shape)}.")
        return changed.to(latents)

    return on_step


def as_output(batches: Iterable[Tensor], output_type: OutputType) -> Any:
    """Joins batches of uint8 images, or of latents, as (batch, channels, height, width), into that kind of output."""
    if output_type == "pil":
        return [to_pil(image) for batch in batches for image in batch.cpu()]
    joined = torch.cat(list(batches))
    if output_type == "latent":
        return joined
    if output_type == "pt":
        return joined / 255
    return (joined / 255).permute(0, 2, 3, 1).cpu().numpy()
