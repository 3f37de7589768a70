"""VCA's forward kernels.

Layouts: qkv (B, N, 3C); contrast tokens (B, 2, CELLS, C), positive first; summaries (B, CELLS, C); taps (10, C), the
nine weights and then the bias. A name ending in `_tail` is the second tile of a head: see head_kernels.py.
"""

import triton
import triton.language as tl

from vca_gen.ops.head_kernels import (
    LOG2E,
    TAIL,
    head_dot,
    inverse_rms,
    load_gain,
    load_head,
    neighbour,
    rows_below,
    stage2_weights,
    store_head,
)


@triton.jit
def pool_forward(
    qkv, embedding, contrast,
    C: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """t+ and t-: the adaptive average pool of q, plus each embedding."""
    columns = tl.program_id(0) % tl.cdiv(C, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    cells = tl.program_id(0) // tl.cdiv(C, CHANNELS) * BLOCK + tl.arange(0, BLOCK)[:, None]
    image = tl.program_id(1).to(tl.int64)
    valid = (cells < PH * PW) & (columns < C)
    top, bottom = cells // PW * GH // PH, tl.cdiv((cells // PW + 1) * GH, PH)
    left, right = cells % PW * GW // PW, tl.cdiv((cells % PW + 1) * GW, PW)
    qkv += image * (GH * GW * 3 * C)
    total = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for dy in range(SPAN_Y):
        for dx in tl.static_range(SPAN_X):
            inside = valid & (top + dy < bottom) & (left + dx < right)
            total += tl.load(qkv + ((top + dy) * GW + left + dx) * (3 * C) + columns, inside, 0.0).to(tl.float32)
    pooled = total * (1.0 / ((bottom - top) * (right - left)))
    contrast += image * (2 * PH * PW * C)
    for sign in tl.static_range(2):
        offsets = (sign * PH * PW + cells) * C + columns
        tl.store(contrast + offsets, (pooled + tl.load(embedding + offsets, valid)).to(qkv.dtype.element_ty), valid)


@triton.jit
def _attend(logits, v, v_tail, top, total, out, out_tail, valid, SCALE: tl.constexpr):
    """One step of an online softmax, in base 2."""
    logits = tl.where(valid[None, :], logits, float("-inf"))
    new_top = tl.maximum(top, tl.max(logits, 1) * (SCALE * LOG2E))
    weights = tl.exp2(logits * (SCALE * LOG2E) - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    total = total * shrink + tl.sum(weights, 1)
    weights = weights.to(v.dtype)
    out = tl.dot(weights, v, out * shrink[:, None])
    return new_top, total, out, tl.dot(weights, v_tail, out_tail * shrink[:, None])


@triton.jit
def stage1_forward(
    qkv, contrast, lam, gain, summary, parts, log_sums,
    N: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr,
    PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The summary u. `parts` keeps the difference before its norm, and the negative term, for the backward pass."""
    C: tl.constexpr = HEADS * D
    SCALE: tl.constexpr = D**-0.5
    program = tl.program_id(0).to(tl.int64)
    image, head = program // HEADS, program % HEADS
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    pair = image * (2 * CELLS * C) + head * D
    qkv += image * (N * 3 * C) + head * D
    plus, plus_tail = load_head(contrast + pair, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + pair + CELLS * C, cells, real, C, D, MAIN)

    top_p, top_m = tl.full((PADDED,), float("-inf"), tl.float32), tl.full((PADDED,), float("-inf"), tl.float32)
    total_p, total_m = tl.zeros((PADDED,), tl.float32), tl.zeros((PADDED,), tl.float32)
    out_p, out_m = tl.zeros((PADDED, MAIN), tl.float32), tl.zeros((PADDED, MAIN), tl.float32)
    out_p_tail, out_m_tail = tl.zeros((PADDED, TAIL), tl.float32), tl.zeros((PADDED, TAIL), tl.float32)
    for start in range(0, N, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, BLOCK)
        k, k_tail = load_head(qkv + C, tokens, valid, 3 * C, D, MAIN)
        v, v_tail = load_head(qkv + 2 * C, tokens, valid, 3 * C, D, MAIN)
        logits_p = head_dot(plus, plus_tail, k, k_tail, D, MAIN)
        logits_m = head_dot(minus, minus_tail, k, k_tail, D, MAIN)
        top_p, total_p, out_p, out_p_tail = _attend(
            logits_p, v, v_tail, top_p, total_p, out_p, out_p_tail, valid, SCALE
        )
        top_m, total_m, out_m, out_m_tail = _attend(
            logits_m, v, v_tail, top_m, total_m, out_m, out_m_tail, valid, SCALE
        )

    share_p, share_m = (1.0 / total_p)[:, None], (1.0 / total_m)[:, None]
    out_m, out_m_tail = out_m * share_m, out_m_tail * share_m
    weight = tl.load(lam)
    z, z_tail = out_p * share_p - weight * out_m, out_p_tail * share_p - weight * out_m_tail
    store_head(parts + pair, cells, real, z, z_tail, C, D, MAIN)
    store_head(parts + pair + CELLS * C, cells, real, out_m, out_m_tail, C, D, MAIN)
    tl.store(log_sums + program * (2 * CELLS) + cells, top_p + tl.log2(total_p), real)
    tl.store(log_sums + program * (2 * CELLS) + CELLS + cells, top_m + tl.log2(total_m), real)
    shrink = inverse_rms(z, z_tail, D, MAIN)
    g, g_tail = load_gain(gain, D, MAIN)
    summary += image * (CELLS * C) + head * D
    store_head(summary, cells, real, z * shrink * g, z_tail * shrink * g_tail, C, D, MAIN)


@triton.jit
def _depthwise(v, taps, tokens, columns, inside, C: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr):
    # Loading the taps at the tile's full shape gives them the tile's layout, which spares nine conversions.
    spread = tl.zeros_like(tokens) + columns
    total = tl.load(taps + 9 * C + spread, inside, 0.0)
    for tap in tl.static_range(9):
        source, on_grid = neighbour(tokens, tap, GH, GW)
        values = tl.load(v + source * (3 * C) + columns, on_grid & inside, 0.0)
        total += values.to(tl.float32) * tl.load(taps + tap * C + spread, inside, 0.0)
    return total


@triton.jit
def stage2_forward(
    qkv, contrast, summary, lam, gain, taps, out,
    GH: tl.constexpr, GW: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr,
    CELLS: tl.constexpr, PADDED: tl.constexpr, SCALE: tl.constexpr, JOINT: tl.constexpr, LOCAL: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of the output: both maps, their one product with u, the norm and the nine taps of v."""
    N: tl.constexpr = GH * GW
    C: tl.constexpr = HEADS * D
    head = tl.program_id(0) % HEADS
    tokens = tl.program_id(0) // HEADS * BLOCK + tl.arange(0, BLOCK)
    image = tl.program_id(1).to(tl.int64)
    valid = rows_below(tokens, N, BLOCK)
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    qkv += image * (N * 3 * C) + head * D
    contrast += image * (2 * CELLS * C) + head * D

    q, q_tail = load_head(qkv, tokens, valid, 3 * C, D, MAIN)
    plus, plus_tail = load_head(contrast, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + CELLS * C, cells, real, C, D, MAIN)
    u, u_tail = load_head(summary + image * (CELLS * C) + head * D, cells, real, C, D, MAIN)
    map_p, map_m = stage2_weights(
        head_dot(q, q_tail, plus, plus_tail, D, MAIN), head_dot(q, q_tail, minus, minus_tail, D, MAIN),
        SCALE, CELLS, JOINT,
    )  # fmt: skip
    weights = (map_p - tl.load(lam) * map_m).to(u.dtype)
    o, o_tail = tl.dot(weights, u), tl.dot(weights, u_tail)
    shrink = inverse_rms(o, o_tail, D, MAIN)
    g, g_tail = load_gain(gain, D, MAIN)
    o, o_tail = o * shrink * g, o_tail * shrink * g_tail
    if LOCAL:
        main, tail = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, TAIL)[None, :]
        o = _depthwise(qkv + 2 * C, taps + head * D, tokens[:, None], main, main < D, C, GH, GW) + o
        o_tail = _depthwise(qkv + 2 * C, taps + head * D, tokens[:, None], tail, tail < D, C, GH, GW) + o_tail
    store_head(out + image * (N * C) + head * D, tokens, valid, o, o_tail, C, D, MAIN)
