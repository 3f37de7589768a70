"""Stage I's phases: the contrast tokens summarise k and v. Pointers and layouts: see vca_kernels.py."""

import triton
import triton.language as tl

from vca_gen.attention.kernels.head_kernels import (
    LOG2E,
    TAIL,
    add_to_head,
    head_dot,
    head_sum,
    inverse_rms,
    load_gain,
    load_head,
    norm_backward,
    rows_below,
    store_head,
    store_stage_gradients,
)


@triton.jit
def _no_tokens_yet(ROWS: tl.constexpr, MAIN: tl.constexpr):
    """An online softmax, in base 2: each row's largest logit, its sum of weights, and the weighted sum of values."""
    top, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    return top, total, tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, TAIL), tl.float32)


@triton.jit
def _attend(state, logits, v, v_tail, valid, SCALE: tl.constexpr):
    top, total, out, out_tail = state
    logits = tl.where(valid[None, :], logits, float("-inf"))
    new_top = tl.maximum(top, tl.max(logits, 1) * (SCALE * LOG2E))
    weights = tl.exp2(logits * (SCALE * LOG2E) - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    total = total * shrink + tl.sum(weights, 1)
    weights = weights.to(v.dtype)
    out = tl.dot(weights, v, out * shrink[:, None])
    return new_top, total, out, tl.dot(weights, v_tail, out_tail * shrink[:, None])


@triton.jit
def _normalised(state):
    """The log of each row's sum, and the attention's output."""
    top, total, out, out_tail = state
    share = (1.0 / total)[:, None]
    return top + tl.log2(total), out * share, out_tail * share


@triton.jit
def attend_to_chunk(
    k, v, contrast, first,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, PADDED: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The positive and the negative stream, each as `_normalised` gives it."""
    SCALE: tl.constexpr = D**-0.5
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    plus, plus_tail = load_head(contrast, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + CELLS * C, cells, real, C, D, MAIN)
    positive, negative = _no_tokens_yet(PADDED, MAIN), _no_tokens_yet(PADDED, MAIN)
    for start in tl.range(0, CHUNK, BLOCK, num_stages=STAGES):
        tokens = first + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, CHUNK)
        keys, keys_tail = load_head(k, tokens, valid, 3 * C, D, MAIN)
        values, values_tail = load_head(v, tokens, valid, 3 * C, D, MAIN)
        logits_p = head_dot(plus, plus_tail, keys, keys_tail, D, MAIN)
        logits_m = head_dot(minus, minus_tail, keys, keys_tail, D, MAIN)
        positive = _attend(positive, logits_p, values, values_tail, valid, SCALE)
        negative = _attend(negative, logits_m, values, values_tail, valid, SCALE)
    return _normalised(positive), _normalised(negative)


@triton.jit
def store_piece(stream, pieces, piece_sums, cells, real, C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr):
    """One stream of one chunk."""
    tl.store(piece_sums + cells, stream[0], real)
    store_head(pieces, cells, real, stream[1], stream[2], C, D, MAIN)


@triton.jit
def join_pieces(
    pieces, piece_sums, cells, real,
    C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """One stream over all the tokens, from each chunk's."""
    top, total, out, out_tail = _no_tokens_yet(cells.shape[0], MAIN)
    for chunk in range(CHUNKS):
        log_sum = tl.load(piece_sums + chunk * (2 * CELLS) + cells, real, 0.0)
        main, tail = load_head(pieces + chunk * (2 * CELLS * C), cells, real, C, D, MAIN)
        new_top = tl.maximum(top, log_sum)
        shrink, weight = tl.exp2(top - new_top), tl.exp2(log_sum - new_top)
        top, total = new_top, total * shrink + weight
        out = out * shrink[:, None] + main * weight[:, None]
        out_tail = out_tail * shrink[:, None] + tail * weight[:, None]
    return _normalised((top, total, out, out_tail))


@triton.jit
def summarise(
    positive, negative, lam, gain, summary, parts, log_sums, cells, real,
    C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr,
):  # fmt: skip
    """The summary u. `parts` keeps the difference before its norm, and the negative term, for the backward pass."""
    weight = tl.load(lam)
    z, z_tail = positive[1] - weight * negative[1], positive[2] - weight * negative[2]
    store_piece((positive[0], z, z_tail), parts, log_sums, cells, real, C, D, MAIN)
    store_piece(negative, parts + CELLS * C, log_sums + CELLS, cells, real, C, D, MAIN)
    shrink = inverse_rms(z, z_tail, D, MAIN)
    g, g_tail = load_gain(gain, D, MAIN)
    store_head(summary, cells, real, z * shrink * g, z_tail * shrink * g_tail, C, D, MAIN)


@triton.jit
def summary_backward(
    k, v, contrast, parts, log_sums, lam, gain, dsummary, dk, dv, dcontrast, dstage, first,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, PADDED: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """dk, dv without the taps' share, and this chunk's share of the contrast tokens' gradient, added to Stage II's."""
    SCALE: tl.constexpr = D**-0.5
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    weight = tl.load(lam)
    du, du_tail = load_head(dsummary, cells, real, C, D, MAIN)
    z, z_tail = load_head(parts, cells, real, C, D, MAIN)
    out_m, out_m_tail = load_head(parts + CELLS * C, cells, real, C, D, MAIN)
    dz, dz_tail, dgain, dgain_tail, along_z = norm_backward(
        du, du_tail, z.to(tl.float32), z_tail.to(tl.float32), gain, D, MAIN
    )
    delta_m = head_sum(dz * out_m, dz_tail * out_m_tail, D, MAIN)
    delta_p = along_z + weight * delta_m
    if first == 0:
        store_stage_gradients(dstage, dgain, dgain_tail, -tl.sum(delta_m), D, MAIN)
    dz, dz_tail = dz.to(z.dtype), dz_tail.to(z.dtype)

    plus, plus_tail = load_head(contrast, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + CELLS * C, cells, real, C, D, MAIN)
    log_sum_p = tl.load(log_sums + cells, real, 0.0)[:, None]
    log_sum_m = tl.load(log_sums + CELLS + cells, real, 0.0)[:, None]
    dplus, dplus_tail = tl.zeros((PADDED, MAIN), tl.float32), tl.zeros((PADDED, TAIL), tl.float32)
    dminus, dminus_tail = tl.zeros((PADDED, MAIN), tl.float32), tl.zeros((PADDED, TAIL), tl.float32)
    for start in tl.range(0, CHUNK, BLOCK, num_stages=STAGES, disable_licm=True):
        tokens = first + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, CHUNK)
        keys, keys_tail = load_head(k, tokens, valid, 3 * C, D, MAIN)
        values, values_tail = load_head(v, tokens, valid, 3 * C, D, MAIN)
        map_p = tl.exp2(head_dot(plus, plus_tail, keys, keys_tail, D, MAIN) * (SCALE * LOG2E) - log_sum_p)
        map_m = tl.exp2(head_dot(minus, minus_tail, keys, keys_tail, D, MAIN) * (SCALE * LOG2E) - log_sum_m)
        map_p, map_m = tl.where(valid[None, :], map_p, 0.0), tl.where(valid[None, :], map_m * -weight, 0.0)
        dweights = head_dot(dz, dz_tail, values, values_tail, D, MAIN)
        weights = (map_p + map_m).to(z.dtype)
        dlogits_p = (map_p * (dweights - delta_p)).to(z.dtype)
        dlogits_m = (map_m * (dweights - delta_m)).to(z.dtype)
        store_head(dv, tokens, valid, tl.dot(dz.T, weights).T, tl.dot(weights.T, dz_tail), 3 * C, D, MAIN)
        dkeys = tl.dot(minus.T, dlogits_m, tl.dot(plus.T, dlogits_p)).T
        dkeys_tail = tl.dot(dlogits_m.T, minus_tail, tl.dot(dlogits_p.T, plus_tail))
        store_head(dk, tokens, valid, dkeys * SCALE, dkeys_tail * SCALE, 3 * C, D, MAIN)
        dplus, dplus_tail = tl.dot(dlogits_p, keys, dplus), tl.dot(dlogits_p, keys_tail, dplus_tail)
        dminus, dminus_tail = tl.dot(dlogits_m, keys, dminus), tl.dot(dlogits_m, keys_tail, dminus_tail)
    add_to_head(dcontrast, cells, real, dplus * SCALE, dplus_tail * SCALE, C, D, MAIN)
    add_to_head(dcontrast + CELLS * C, cells, real, dminus * SCALE, dminus_tail * SCALE, C, D, MAIN)
