"""VCA's two stages in plain PyTorch. Heads are (batch, heads, tokens, head size)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.ops.norms import at_least_fp32, rms_norm


def _norm_heads(heads: Tensor, gain: Tensor) -> Tensor:
    """An RMS norm of each head, in attention's token-major layout. In the other, compiled loops are far slower."""
    return rms_norm(heads.transpose(-3, -2), gain).transpose(-3, -2)


def _subtracts_maps(heads: Tensor) -> bool:
    """Whether to form both attention maps and subtract them before a single product with the values.

    That takes two thirds of the arithmetic of fused attention, which is what counts on a CPU once the passes over the
    maps are fused. On a GPU the maps' trip through memory would cost more.
    """
    return torch.compiler.is_compiling() and heads.device.type == "cpu" and heads.dtype == torch.float32


def summarise(
    contrast: Tensor, k: Tensor, v: Tensor, lam: Tensor, gain: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    """Stage I: the contrast tokens attend to k and v, giving a summary of shape (batch, heads, n, head size).

    `contrast` holds the n positive tokens and then the n negative ones.
    """
    if mask is None and _subtracts_maps(v):
        positive, negative = (contrast * scale @ k.mT).softmax(-1).chunk(2, dim=-2)
        return rms_norm((positive - lam * negative) @ v, gain)
    read = F.scaled_dot_product_attention(contrast, k, v, mask, scale=scale)
    positive, negative = at_least_fp32(read).chunk(2, dim=-2)
    return _norm_heads(positive - lam * negative, gain).to(v.dtype)


def read_out(
    q: Tensor, contrast: Tensor, summary: Tensor, lam: Tensor, gain: Tensor, scale: float, joint: bool
) -> Tensor:
    """Stage II: the queries attend to the contrast tokens and read the summary, giving an output in q's shape."""
    if _subtracts_maps(q):
        logits = q @ (contrast * scale).mT
        maps = logits.softmax(-1).chunk(2, dim=-1) if joint else [half.softmax(-1) for half in logits.chunk(2, dim=-1)]
        return rms_norm((maps[0] - lam * maps[1]) @ summary, gain)
    if joint:
        values = torch.cat([summary, (-lam * at_least_fp32(summary)).to(summary.dtype)], dim=-2)
        mixed = F.scaled_dot_product_attention(q, contrast, values, scale=scale)
    else:
        positive, negative = (
            at_least_fp32(F.scaled_dot_product_attention(q, keys, summary, scale=scale))
            for keys in contrast.chunk(2, dim=-2)
        )
        mixed = positive - lam * negative
    return _norm_heads(mixed, gain).to(q.dtype)
