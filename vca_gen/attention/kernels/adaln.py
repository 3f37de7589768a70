"""adaLN's step between two branches: add the gated branch to the stream, then norm and modulate it for the next.

Either half may be absent. The plain form of this is in `Block.forward`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vca_gen.attention.kernels.tiles import ADALN_TILES
from vca_gen.attention.mixer import BLOCK_NORM_EPS

WIDTH_MULTIPLE = 32
_BACKWARD_CHUNK = 32
_DEFAULT_TILES = next(iter(ADALN_TILES))


def _sizes(stream: Tensor, gate: Tensor | None, scale: Tensor | None, tiles: str) -> dict[str, Any]:
    _, tokens, width = stream.shape
    (stride,) = {vector.stride(0) for vector in (gate, scale) if vector is not None}
    channels = math.gcd(width, 256)
    halves = {"GATED": gate is not None, "NORMED": scale is not None}
    launch = {"EPS": BLOCK_NORM_EPS, "BLOCK": ADALN_TILES[tiles].block, "num_warps": ADALN_TILES[tiles].warps}
    return {"N": tokens, "STRIDE": stride, "PIECES": width // channels, "CHANNELS": channels, **halves, **launch}


def _like(stream: Tensor, source: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """An output buffer in the stream's shape. It is empty if `source` is None, as a custom op cannot return None."""
    return stream.new_empty(0) if source is None else stream.new_empty(stream.shape, dtype=dtype or source.dtype)


def _forward_outputs(
    stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor | None, scale: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    return _like(stream, gate, stream.dtype), _like(stream, scale)


@torch.library.custom_op("vca_gen::adaln_forward", mutates_args=())
def adaln_forward(
    stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor | None, scale: Tensor | None,
    tiles: str = _DEFAULT_TILES, centred: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from vca_gen.attention.kernels import adaln_kernels

    outputs = _forward_outputs(stream, update, gate, shift, scale)
    with torch.cuda.device_of(stream):
        adaln_kernels.adaln_forward[math.ceil(stream.shape[1] / ADALN_TILES[tiles].block), len(stream)](
            stream, update, gate, shift, scale, *outputs, CENTRED=centred, **_sizes(stream, gate, scale, tiles)
        )
    return outputs


def _backward_outputs(
    dnew_stream: Tensor, dmodulated: Tensor | None, new_stream: Tensor | None, update: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, width = dnew_stream.shape
    chunks = (tokens - 1) // _BACKWARD_CHUNK + 1
    shares = dnew_stream.new_empty(batch, chunks, 3, width, dtype=torch.float32)
    return _like(dnew_stream, new_stream), _like(dnew_stream, update), shares


@torch.library.custom_op("vca_gen::adaln_backward", mutates_args=())
def adaln_backward(
    dnew_stream: Tensor, dmodulated: Tensor | None, new_stream: Tensor | None, update: Tensor | None,
    gate: Tensor | None, scale: Tensor | None, tiles: str = _DEFAULT_TILES, centred: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    from vca_gen.attention.kernels import adaln_kernels

    outputs = _backward_outputs(dnew_stream, dmodulated, new_stream, update)
    with torch.cuda.device_of(dnew_stream):
        adaln_kernels.adaln_backward[outputs[2].shape[1], len(dnew_stream)](
            new_stream, update, gate, scale, dnew_stream, dmodulated, *outputs,
            CHUNK=_BACKWARD_CHUNK, CENTRED=centred, **_sizes(dnew_stream, gate, scale, tiles),
        )  # fmt: skip
    return outputs


adaln_forward.register_fake(_forward_outputs)
adaln_backward.register_fake(_backward_outputs)


class _FusedAdaLN(torch.autograd.Function):
    """Autograd for the fused adaLN kernels.

    It is a Function because a custom op may not return its input, and the kernel sums the stream's two gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, update: Any, gate: Any, shift: Any, scale: Any, tiles: str, centred: bool
    ) -> tuple[Tensor, Tensor]:
        new_stream, modulated = adaln_forward(stream, update, gate, shift, scale, tiles, centred)
        ctx.options = tiles, centred
        normed = stream if gate is None else new_stream
        ctx.save_for_backward(None if scale is None else normed, update, gate, scale)
        return stream.view_as(stream) if gate is None else new_stream, modulated

    @staticmethod
    def backward(ctx: Any, dnew_stream: Tensor, dmodulated: Tensor) -> tuple[Tensor | None, ...]:
        normed, update, gate, scale = ctx.saved_tensors
        upstream = dnew_stream.contiguous(), None if scale is None else dmodulated.contiguous()
        dstream, dupdate, shares = adaln_backward(*upstream, normed, update, gate, scale, *ctx.options)
        dgate, dshift, dscale = shares.sum(1).to((gate if scale is None else scale).dtype).unbind(1)
        if gate is None:
            dupdate = dgate = None  # type: ignore[assignment]
        if scale is None:
            return dnew_stream, dupdate, dgate, None, None, None, None
        return dstream, dupdate, dgate, dshift, dscale, None, None


def fused_adaln(
    stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor | None, scale: Tensor | None,
    tiles: str | None = None, centred: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Adds gate * update to the (batch, tokens, width) stream, and returns it with its normed, modulated copy.

    Gate, shift and scale are (batch, width), and must be slices of one tensor, as a block's modulation layer gives
    them.
    """
    update = None if update is None else update.contiguous()
    return _FusedAdaLN.apply(stream.contiguous(), update, gate, shift, scale, tiles or _DEFAULT_TILES, centred)
