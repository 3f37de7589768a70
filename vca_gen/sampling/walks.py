"""--walk: a film that moves through the noise and from class to class, and ends where it began."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from vca_gen.data.images import to_pil
from vca_gen.data.labels.classes import ClassIndex, caption
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.pictures import exif_of
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.storage.files import atomic_write
from vca_gen.runtime.storage.outputs import tag_of
from vca_gen.sampling.grid import draw_grid
from vca_gen.sampling.labels import Label
from vca_gen.sampling.pipeline import Pipeline
from vca_gen.sampling.request import Request

FRAMES_A_STOP = 15
"""Where the classes are not chosen, a walk visits one for this many frames."""
_FORMATS, _MILLISECONDS_A_FRAME = {".gif": "GIF", ".webp": "WEBP"}, 80


def film_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"--walk writes a film, so --out must end in .gif or .webp, unlike {path}.")
    return _FORMATS[path.suffix.lower()]


def along_the_loop(stops: Tensor, frames: int) -> Tensor:
    """(frames, ...) from independent standard normal (stops, ...). Each frame is standard normal too, as the model
    needs, since the squares of its two weights add up to 1."""
    places = torch.arange(frames) * len(stops) / frames
    before, angles = places.long(), (places.frac() * math.pi / 2).view(-1, *[1] * (stops.ndim - 1))
    return angles.cos() * stops[before] + angles.sin() * stops[(before + 1) % len(stops)]


def _mixture_at(place: float, classes: Sequence[int]) -> Label:
    """A class at each whole place, and a mixture of two between them."""
    before, after = (ClassIndex(classes[(int(place) + step) % len(classes)]) for step in (0, 1))
    if before == after or not place % 1:
        return before
    return {before: 1 - place % 1, after: place % 1}


def walk_frames(
    pipeline: Pipeline,
    request_for: Callable[[Sequence[Label]], Request],
    classes: Sequence[int],
    frames: int,
    cells: int,
) -> list[list[tuple[Image.Image, str]]]:
    """For each frame, each cell's picture and its nearest class. Each cell has its own noise and first class."""
    model = pipeline.card.model
    stops = len(classes) * math.ceil(max(3, frames // FRAMES_A_STOP) / len(classes))
    places = [cell + frame * stops / frames for frame in range(frames) for cell in range(cells)]
    request = request_for([_mixture_at(place, classes) for place in places])
    shape = stops, cells, model.in_channels, *model.input_size
    noise = along_the_loop(torch.randn(shape, generator=generator_for(request.seed, "walk")), frames).flatten(0, 1)
    # A sampler that adds noise on its way adds the same in every frame, or the film would flicker.
    generators = [generator_for(request.seed, "walk", cell) for _ in range(frames) for cell in range(cells)]
    drawing = pipeline.generator(dataclasses.replace(request, noise=noise, generators=generators))
    images = [to_pil(image) for batch in pipeline.batches(drawing) for image in batch]
    names = [caption(pipeline.class_names[classes[round(place) % len(classes)]]) for place in places]
    shown = list(zip(images, names, strict=True))
    return [shown[start : start + cells] for start in range(0, len(shown), cells)]


def save_film(
    frames: Sequence[Sequence[tuple[Image.Image, str]]],
    path: Path,
    origin: str,
    captions: bool,
    columns: int | None,
    gap: int,
) -> None:
    grids = [
        draw_grid([image for image, _ in cells], [name if captions else "" for _, name in cells], columns, gap)
        for cells in frames
    ]
    sheets = [Image.new("RGB", max(grid.size for grid in grids), "white") for _ in grids]  # Captions differ in height.
    for sheet, grid in zip(sheets, grids, strict=True):
        sheet.paste(grid)
    with atomic_write(path) as scratch:
        sheets[0].save(
            scratch, film_format(path), save_all=True, append_images=sheets[1:], duration=_MILLISECONDS_A_FRAME, loop=0,
            quality=90, exif=exif_of("grid", origin), comment=f"{origin} {tag_of('grid')}",
        )  # fmt: skip
