"""VCA from packed qkv to the input of `proj`, as custom ops that autograd and torch.compile understand."""

from typing import Any

import torch
from torch import Tensor

from vca_gen.attention.kernels.tiles import VCA_TILES

HEAD_SIZES = (32, 64, 72)
MOST_CELLS = 64
_DEFAULT_TILES = next(iter(VCA_TILES))


# No argument has a default: the dispatcher drops one that equals it, and torch 2.11 then wants one gradient fewer.
@torch.library.custom_op("vca_gen::vca_forward", mutates_args=())
def vca_forward(
    qkv: Tensor, embedding: Tensor, lams: Tensor, gains: Tensor, taps: Tensor | None,
    heads: int, grid: list[int], pool: list[int], scale: float, joint: bool, tiles: str,
) -> list[Tensor]:  # fmt: skip
    from vca_gen.attention.kernels import vca_launch

    with torch.cuda.device_of(qkv):
        problem = vca_launch.Problem(qkv.contiguous(), heads, grid, pool, scale, joint, VCA_TILES[tiles])
        return vca_launch.forward(problem, embedding, lams, gains, taps)


@vca_forward.register_fake
def _forward_shapes(qkv: Tensor, embedding: Tensor, _lams: Any, _gains: Any, _taps: Any, heads: int, *_: Any) -> Any:
    batch, tokens, (cells, width) = qkv.shape[0], qkv.shape[1], embedding.shape[-2:]
    shapes = [(tokens, width), (2, cells, width), (cells, width), (2, cells, width)]
    log_sums = qkv.new_empty(batch, heads, 2, cells, dtype=torch.float32)
    return [*(qkv.new_empty(batch, *shape) for shape in shapes), log_sums]


@torch.library.custom_op("vca_gen::vca_backward", mutates_args=())
def vca_backward(
    qkv: Tensor, saved: list[Tensor], dout: Tensor, lams: Tensor, gains: Tensor, taps: Tensor | None,
    heads: int, grid: list[int], pool: list[int], scale: float, joint: bool, tiles: str, pooled: bool,
) -> list[Tensor]:  # fmt: skip
    from vca_gen.attention.kernels import vca_launch

    with torch.cuda.device_of(qkv):
        problem = vca_launch.Problem(qkv.contiguous(), heads, grid, pool, scale, joint, VCA_TILES[tiles])
        return vca_launch.backward(problem, saved, dout.contiguous(), lams, gains, taps, pooled)


@vca_backward.register_fake
def _backward_shapes(
    qkv: Tensor, saved: list[Tensor], _dout: Any, _lams: Any, gains: Tensor, taps: Tensor | None, heads: int, *_: Any
) -> Any:
    shapes = [(heads, gains.shape[1] + 1)] * 2 + ([] if taps is None else [tuple(taps.shape)])
    shares = [qkv.new_empty(qkv.shape[0], *shape, dtype=torch.float32) for shape in shapes]
    return [qkv.new_empty(qkv.shape), torch.empty_like(saved[0]), *shares]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    qkv, embedding, lams, gains, taps, *options = inputs
    ctx.options = *options, embedding.ndim == 3
    ctx.save_for_backward(qkv, lams, gains, taps, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    qkv, lams, gains, taps, *saved = ctx.saved_tensors
    dqkv, dcontrast, dstage1, dstage2, *dtaps = vca_backward(qkv, saved, gradients[0], lams, gains, taps, *ctx.options)
    dstages = torch.stack([dstage1, dstage2]).sum((1, 2))
    dembedding = dcontrast.sum(0, dtype=torch.float32) if ctx.options[-1] else dcontrast.float()
    return dqkv, dembedding, dstages[:, -1], dstages[:, :-1], dtaps[0].sum(0) if dtaps else None, *[None] * 6


vca_forward.register_autograd(_differentiate, setup_context=_save)


def fused_vca(
    qkv: Tensor, embedding: Tensor, lams: Tensor, gains: Tensor, local: tuple[Tensor, Tensor] | None,
    heads: int, grid: tuple[int, ...], pool: tuple[int, ...], scale: float, joint: bool, tiles: str | None = None,
) -> Tensor:  # fmt: skip
    """VCA by the Triton kernels, from packed qkv (batch, tokens, 3 x width) to (batch, tokens, width).

    `lams` (2,) and `gains` (2, head size) hold the two stages' values, and `local` is the convolution's weight and
    bias. `embedding` is (2, cells, width). With a batch axis it is the contrast tokens themselves, and the kernels pool
    nothing.
    """
    taps = None if local is None else torch.cat([local[0].flatten(1).T, local[1][None]]).float().contiguous()
    parameters = (tensor.float().contiguous() for tensor in (embedding, lams, gains))
    return vca_forward(qkv, *parameters, taps, heads, list(grid), list(pool), scale, joint, tiles or _DEFAULT_TILES)[0]
