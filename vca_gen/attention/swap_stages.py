"""Puts VCA into timm's Swin and PVTv2, over each stage's whole grid. The design is our reading of the VCA paper."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vca_gen.attention.counting import traced_multiply_adds
from vca_gen.attention.mixer import Grid
from vca_gen.attention.registry import Site
from vca_gen.attention.vca import VisualContrastAttention, default_pool, with_projections
from vca_gen.runtime.errors import UserError

log = logging.getLogger(__name__)
_MOST_COST = 1.05
Converter = Callable[[Any, Grid, int, dict[str, Any]], nn.Module]


class GridAttention(nn.Module):
    """VCA and then dropout, called as (tokens, grid), in place of a Swin or PVTv2 block's attention."""

    def __init__(self, vca: VisualContrastAttention, dropout: nn.Module) -> None:
        super().__init__()
        self.vca, self.dropout = vca, dropout

    def forward(self, tokens: Tensor, grid: Sequence[int]) -> Tensor:
        return self.dropout(self.vca(tokens, grid))


class UnwindowedBlock(nn.Module):
    """A Swin block that attends over the whole grid instead of windows. Reused submodules keep their names."""

    def __init__(self, old: Any, attention: GridAttention) -> None:
        super().__init__()
        self.norm1, self.attn, self.drop_path1 = old.norm1, attention, old.drop_path1
        self.norm2, self.mlp, self.drop_path2 = old.norm2, old.mlp, old.drop_path2

    def forward(self, image: Tensor) -> Tensor:
        tokens = image.flatten(1, 2)
        tokens = tokens + self.drop_path1(self.attn(self.norm1(tokens), image.shape[1:3]))
        return (tokens + self.drop_path2(self.mlp(self.norm2(tokens)))).view_as(image)

    def set_input_size(self, *_sizes: Any, **_named: Any) -> None:
        """timm calls this to resize the windows. The grid here comes with each input."""


def _attention(old: Any, inputs: list[Any], grid: Grid, depth: int, options: dict[str, Any]) -> GridAttention:
    if old.proj.in_features != old.proj.out_features:
        raise UserError("Cannot swap the attention of this model: its heads do not add up to its width.")
    site = Site(old.proj.out_features, old.num_heads, grid, depth)
    return GridAttention(with_projections(site, inputs, old.proj, options), old.proj_drop)


def _swin_block(old: Any, grid: Grid, depth: int, options: dict[str, Any]) -> nn.Module:
    return UnwindowedBlock(old, _attention(old.attn, [old.attn.qkv], grid, depth, options))


def _pvt_block(old: Any, grid: Grid, depth: int, options: dict[str, Any]) -> nn.Module:
    # A copy that shares every part but the attention, so that the model is as it was until all its blocks are ready.
    block = copy.copy(old)
    block._modules = dict(old._modules, attn=_attention(old.attn, [old.attn.q, old.attn.kv], grid, depth, options))
    return block


def _cost(block: Any, grid: Grid, convert: Converter) -> int:
    traced = copy.deepcopy(block).to("meta", torch.float32).eval()
    image = torch.empty(1, *grid, block.mlp.fc1.in_features, device="meta")
    inputs = (image,) if convert is _swin_block else (image.flatten(1, 2), grid)
    return traced_multiply_adds(traced, *inputs)


def _affordable_pool(block: Any, grid: Grid, convert: Converter, options: dict[str, Any]) -> Grid:
    """The largest pool, up to the default one, at which VCA adds at most 5% to the block's multiply-adds."""
    original, largest = _cost(block, grid, convert), default_pool(grid)
    for side in range(max(largest), 0, -1):
        pool = tuple(min(side, most) for most in largest)
        cost = _cost(convert(block, grid, 0, options | {"pool": pool}), grid, convert) / original
        if cost <= _MOST_COST:
            return pool
    log.warning("On the grid %s, VCA adds %.0f%% to a block's multiply-adds at the least.", grid, 100 * (cost - 1))
    return pool


def _swap(stages: Sequence[Any], grids: Sequence[Grid], convert: Converter, options: dict[str, Any]) -> None:
    swapped: list[tuple[Any, int, nn.Module]] = []
    for stage, grid in zip(stages, grids, strict=True):
        pool = options.get("pool") or _affordable_pool(stage.blocks[0], grid, convert, options)
        for index, old in enumerate(stage.blocks):
            new = convert(old, grid, len(swapped), options | {"pool": pool})
            swapped.append((stage, index, new.train(old.training)))
    for stage, index, new in swapped:
        stage.blocks[index] = new


def stages_of(model: nn.Module) -> list[Any]:
    """A timm model's stages, which are in one container, or are its direct children under `features_only=True`."""
    near = [each for child in model.children() for each in (child, *child.children())]
    return [each for each in near if type(each).__name__.endswith("Stage")]


def swap_swin(model: Any, options: dict[str, Any]) -> None:
    stages = stages_of(model)
    _swap(stages, [tuple(stage.blocks[0].input_resolution) for stage in stages], _swin_block, options)


def swap_pvt(model: Any, image_size: int, options: dict[str, Any]) -> None:
    stages = stages_of(model)
    grids = [(math.ceil(image_size / model.feature_info[index]["reduction"]),) * 2 for index in range(len(stages))]
    _swap(stages, grids, _pvt_block, options)
