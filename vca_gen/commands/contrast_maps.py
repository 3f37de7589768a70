"""Draws VCA's Stage I maps over an image, for chosen blocks and noise levels."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.attention.backend import set_backend
from vca_gen.attention.vca import VisualContrastAttention
from vca_gen.diffusion.families import objective_for
from vca_gen.models.transformer import Backbone
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.plots import figure
from vca_gen.runtime.seeds import generator_for
from vca_gen.sampling.pipeline import Pipeline


def contrast_layers(model: Backbone, blocks: Sequence[int] | None) -> dict[int, VisualContrastAttention]:
    """The VCA layers with Stage I maps, by block index. By default those of the first, middle and last such block."""
    layers = {
        index: layer
        for index, block in enumerate(getattr(model, "blocks", ()))
        for layer in block.modules()
        # One within a stripe has no projections of its own, and never sees the whole image.
        if isinstance(layer, VisualContrastAttention) and layer.stage1 is not None and hasattr(layer, "qkv")
    }
    if not layers:
        raise UserError(f"This model's attention, {model.config.attention}, has no Stage I contrast to draw.")
    known = list(layers)
    for index in blocks or ():
        if index not in layers:
            raise UserError(f"Block {index} has no contrast maps. These do: {', '.join(map(str, known))}.")
    return {index: layers[index] for index in blocks or (known[0], known[len(known) // 2], known[-1])}


@torch.no_grad()
def contrast_maps(
    model: Backbone, layers: dict[int, VisualContrastAttention], x: Tensor, t: Tensor, label: Tensor
) -> dict[int, tuple[int, Tensor]]:
    """For each block, the index of the head with the strongest contrast, and that head's maps as (3, *grid).

    The maps are A+, A- and A+ - lambda A-, each averaged over the contrast tokens.
    """
    set_backend(model, "reference")  # The maps are taken in fp32, which the kernels do not cover.
    inputs: dict[Any, tuple[Any, ...]] = {}
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(inputs.__setitem__))
        model(x, t, label)
    found = {}
    for index, layer in layers.items():
        maps = torch.cat(layer.stage1_maps(*inputs[layer]))[..., -math.prod(model.config.grid) :]  # No class tokens.
        head = int(maps[2].flatten(1).norm(dim=1).argmax())
        found[index] = head, maps[:, head].mean(1).view(3, *model.config.grid).cpu()
    return found


def _draw_over(backdrop: Tensor, maps: Tensor, panels: Sequence[Any]) -> None:
    """Draws the three maps, each over the image. A+ and A- share a scale, and the contrast is red where positive."""
    maps = F.interpolate(maps[None], backdrop.shape, mode="bilinear")[0]
    top = float(maps[2].abs().max())
    shared = {"cmap": "inferno", "vmin": 0, "vmax": float(maps[:2].max())}
    colours = {"A+": shared, "A-": shared, "contrast": {"cmap": "RdBu_r", "vmin": -top, "vmax": top}}
    for axes, title, heat in zip(panels, colours, maps, strict=True):
        axes.imshow(backdrop.numpy(), cmap="gray", vmin=0, vmax=255)
        axes.imshow(heat.numpy(), alpha=0.7, **colours[title])
        axes.set_title(title, fontsize=8)


def draw_contrast_maps(
    pipeline: Pipeline,
    image: Tensor,
    label: int,
    layers: dict[int, VisualContrastAttention],
    levels: Sequence[float],
    seed: int,
    path: Path,
) -> None:
    """Saves a figure of the maps over `image`, which is uint8 (channels, height, width).

    Each block takes a row, and each noise level four columns.
    """
    card, device = pipeline.card, pipeline.device
    objective = objective_for(card.model.family, card.flow, device)
    data = pipeline.autoencoder.means(image[None].to(device))
    noise = card.flow.noise_scale * torch.randn(data.shape, generator=generator_for(seed, "maps")).to(device)
    backdrop, columns = image.float().mean(0).cpu(), 4 * len(levels)
    backdrop = F.interpolate(backdrop[None, None], scale_factor=max(1, 128 // len(backdrop)))[0, 0]
    with figure(path, len(layers), columns, panel=(1.35, 1.6), kind="maps", origin=pipeline.origin) as panels:
        for number, level in enumerate(levels):
            t = torch.tensor([objective.time_at(level)], device=device)
            noised = objective.noised(data, noise, t)
            seen = pipeline.autoencoder.decode(noised)[0].expand(3, -1, -1).permute(1, 2, 0).cpu()
            found = contrast_maps(pipeline.model, layers, noised, t, torch.tensor([label], device=device))
            for row, (block, (head, maps)) in enumerate(found.items()):
                first, *others = panels[row * columns + 4 * number :][:4]
                first.imshow(seen.numpy())
                first.set_title(f"block {block}, head {head}\nnoise {level:g}", fontsize=8)
                _draw_over(backdrop, maps, others)
        for axes in panels:
            axes.set_axis_off()
