"""Puts VCA into a timm ViT, DeiT, Swin or PVTv2, or into diffusers' DiT, keeping the trained projections."""

import math
import sys
from typing import Any, TypeVar

from torch import Tensor, nn

from vca_gen.attention.mixer import Grid
from vca_gen.attention.registry import Site
from vca_gen.attention.swap_stages import stages_of, swap_pvt, swap_swin
from vca_gen.attention.vca import VisualContrastAttention, with_projections
from vca_gen.runtime.errors import UserError

Model = TypeVar("Model", bound=nn.Module)


class DropIn(nn.Module):
    """VCA behind the call signature of the host model's attention. A hook sets `grid` before each forward pass."""

    def __init__(self, vca: VisualContrastAttention, grid: Grid, dropout: nn.Module) -> None:
        super().__init__()
        self.vca, self.grid, self.dropout = vca, grid, dropout

    def forward(self, tokens: Tensor, *positional: Any, **named: Any) -> Tensor:
        if any(value is not None and value is not False for value in (*positional, *named.values())):
            raise UserError("VCA takes no mask and no second sequence.")
        return self.dropout(self.vca(tokens, self.grid))


class _GridFollower:
    """A forward hook on the patch convolution that tells each `DropIn` the token grid, at any image size."""

    def __init__(self, layers: list[DropIn]) -> None:
        self.layers = layers

    def __call__(self, _convolution: nn.Module, _inputs: Any, patches: Tensor) -> None:
        for layer in self.layers:
            layer.grid = tuple(patches.shape[2:])


def _is(model: nn.Module, module: str, name: str) -> bool:
    """`isinstance` against `module.name`, without importing it: a model cannot come from an unimported library."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _has_stages(model: nn.Module, module: str, name: str) -> bool:
    """Whether the model has timm stages of that architecture, even if `features_only=True` has unpacked them."""
    return any(_is(each, module, f"{name}Stage") for each in stages_of(model))


def _is_active(layer: nn.Module | None) -> bool:
    return layer is not None and not isinstance(layer, nn.Identity)


def _why_not_swappable(model: Any, attention: Any) -> str | None:
    if type(attention).__name__ != "Attention" or getattr(attention, "qkv", None) is None:
        return f"its blocks use {type(attention).__name__}, not timm's plain Attention"
    if any(_is_active(getattr(attention, name, None)) for name in ("q_norm", "k_norm", "norm", "gate")):
        return "its attention has a norm or gate inside, which VCA has no place for"
    if _is_active(model.patch_drop):
        return "it drops patches, and VCA needs the whole grid"
    if not isinstance(getattr(model.patch_embed, "proj", None), nn.Conv2d):
        return "its patches do not come from a convolution, so their grid is unknown"
    return "its heads do not add up to its width" if attention.proj.in_features != attention.proj.out_features else None


def _drop_in(site: Site, inputs: list[Any], output: Any, dropout: nn.Module, options: dict[str, Any]) -> DropIn:
    return DropIn(with_projections(site, inputs, output, options), site.grid, dropout).train(output.training)


def swap_attention(model: Model, *, image_size: int = 224, **options: Any) -> Model:
    """Swaps every block in place and returns the model. The new parameters are untrained, so it needs fine-tuning.

    Args:
        model: A timm ViT, DeiT, Swin or PVTv2, also with `features_only=True`, or diffusers' DiT. On an error it is
            left as it was.
        image_size: The side for which a PVTv2's pools are chosen. The other models know their own.
        **options: The fields of `VCAOptions`, such as `pool`.
    """
    host: Any = model
    refusal = f"Cannot swap the attention of this {type(model).__name__}"
    if any(isinstance(module, VisualContrastAttention) for module in model.modules()):
        raise UserError(f"{refusal}: it already has VCA.")
    if _is(model, "timm.models._features", "FeatureGetterNet"):  # features_only=True keeps a ViT whole inside.
        swap_attention(host.model, image_size=image_size, **options)
        return model
    if _has_stages(model, "timm.models.swin_transformer", "SwinTransformer"):
        swap_swin(model, options)
        return model
    if _has_stages(model, "timm.models.pvt_v2", "PyramidVisionTransformer"):
        swap_pvt(model, image_size, options)
        return model
    layers = []
    if _is(model, "timm.models.vision_transformer", "VisionTransformer"):
        blocks, slot, patches = host.blocks, "attn", host.patch_embed
        for depth, block in enumerate(blocks):
            old: Any = getattr(block, slot, block)
            if reason := _why_not_swappable(host, old):
                raise UserError(f"{refusal}: {reason}.")
            site = Site(old.proj.out_features, old.num_heads, tuple(patches.grid_size), depth)
            layers.append(_drop_in(site, [old.qkv], old.proj, old.proj_drop, options))
    elif _is(model, "diffusers.models.transformers.dit_transformer_2d", "DiTTransformer2DModel"):
        blocks, slot, patches = host.transformer_blocks, "attn1", host.pos_embed
        for depth, block in enumerate(blocks):
            old = block.attn1
            site = Site(old.query_dim, old.heads, (math.isqrt(patches.pos_embed.shape[1]),) * 2, depth)
            layers.append(_drop_in(site, [old.to_q, old.to_k, old.to_v], old.to_out[0], old.to_out[1], options))
    else:
        raise UserError(
            f"{refusal}. Only timm's ViT, DeiT, Swin (version 1) and PVTv2, and diffusers' DiTTransformer2DModel, are "
            "known. Elsewhere, use VisualContrastAttention by hand."
        )
    for block, layer in zip(blocks, layers, strict=True):
        setattr(block, slot, layer)
    patches.proj.register_forward_hook(_GridFollower(layers))
    return model
