"""Stage II's phases: every token reads the summary. Pointers and layouts: see vca_kernels.py.

The backward pass takes two sweeps, one with tokens as rows and one with cells as rows. In a single sweep the three
running sums and a tile's maps do not fit in a thread's registers.
"""

import triton
import triton.language as tl

from vca_gen.attention.kernels.grid_kernels import depthwise
from vca_gen.attention.kernels.head_kernels import (
    LOG2E,
    TAIL,
    head_dot,
    inverse_rms,
    load_gain,
    load_head,
    norm_backward,
    rows_below,
    store_head,
    store_stage_gradients,
)


@triton.jit
def _maps(positive, negative, SCALE: tl.constexpr, CELLS: tl.constexpr, JOINT: tl.constexpr):
    """Both maps from their logits, and the base-2 log of what each row of each was divided by."""
    if positive.shape[1] > CELLS:
        real = tl.arange(0, positive.shape[1])[None, :] < CELLS
        positive = tl.where(real, positive, float("-inf"))
        negative = tl.where(real, negative, float("-inf"))
    if JOINT:
        top_p = tl.max(tl.maximum(positive, negative), 1) * (SCALE * LOG2E)
        top_m = top_p
    else:
        top_p = tl.max(positive, 1) * (SCALE * LOG2E)
        top_m = tl.max(negative, 1) * (SCALE * LOG2E)
    positive = tl.exp2(positive * (SCALE * LOG2E) - top_p[:, None])
    negative = tl.exp2(negative * (SCALE * LOG2E) - top_m[:, None])
    if JOINT:
        total_p = tl.sum(positive + negative, 1)
        total_m = total_p
    else:
        total_p, total_m = tl.sum(positive, 1), tl.sum(negative, 1)
    positive, negative = positive * (1.0 / total_p)[:, None], negative * (1.0 / total_m)[:, None]
    return positive, negative, top_p + tl.log2(total_p), top_m + tl.log2(total_m)


@triton.jit
def _load_cells(
    contrast, summary, C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, PADDED: tl.constexpr
):  # fmt: skip
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    plus, plus_tail = load_head(contrast, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + CELLS * C, cells, real, C, D, MAIN)
    u, u_tail = load_head(summary, cells, real, C, D, MAIN)
    return plus, plus_tail, minus, minus_tail, u, u_tail


@triton.jit
def read_out(
    q, v, contrast, summary, lam, gain, taps, out, first,
    C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, PADDED: tl.constexpr,
    PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr, SCALE: tl.constexpr, JOINT: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The output: both maps, their one product with u, the norm and the nine taps of v."""
    plus, plus_tail, minus, minus_tail, u, u_tail = _load_cells(contrast, summary, C, D, MAIN, CELLS, PADDED)
    for start in tl.range(0, CHUNK, BLOCK, num_stages=1, disable_licm=True):
        tokens = first + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, PREFIX + GH * GW, CHUNK)
        query, query_tail = load_head(q, tokens, valid, 3 * C, D, MAIN)
        map_p, map_m, _, _ = _maps(
            head_dot(query, query_tail, plus, plus_tail, D, MAIN),
            head_dot(query, query_tail, minus, minus_tail, D, MAIN), SCALE, CELLS, JOINT,
        )  # fmt: skip
        weights = (map_p - tl.load(lam) * map_m).to(u.dtype)
        o, o_tail = tl.dot(weights, u), tl.dot(weights, u_tail)
        shrink = inverse_rms(o, o_tail, D, MAIN)
        g, g_tail = load_gain(gain, D, MAIN)
        o, o_tail = o * shrink * g, o_tail * shrink * g_tail
        if taps is not None:
            main, tail = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, TAIL)[None, :]
            o = depthwise(v, taps, tokens[:, None], main, C, D, PREFIX, GH, GW) + o
            o_tail = depthwise(v, taps, tokens[:, None], tail, C, D, PREFIX, GH, GW) + o_tail
        store_head(out, tokens, valid, o, o_tail, C, D, MAIN)


@triton.jit
def read_out_backward_by_token(
    q, contrast, summary, lam, gain, dout, dq, dmixed, row_terms, dstage, first,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, PADDED: tl.constexpr,
    SCALE: tl.constexpr, JOINT: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """dq without the pool's share. For the sweep by cell it leaves `dmixed`, the gradient before the norm, and
    `row_terms`: for each map, a row of log sums and a row of the softmax gradient's offsets."""
    plus, plus_tail, minus, minus_tail, u, u_tail = _load_cells(contrast, summary, C, D, MAIN, CELLS, PADDED)
    weight = tl.load(lam)
    dgain, dgain_tail = tl.zeros((MAIN,), tl.float32), tl.zeros((TAIL,), tl.float32)
    dlam = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, CHUNK, BLOCK, num_stages=STAGES, disable_licm=True):
        tokens = first + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, CHUNK)
        query, query_tail = load_head(q, tokens, valid, 3 * C, D, MAIN)
        map_p, map_m, log_sum_p, log_sum_m = _maps(
            head_dot(query, query_tail, plus, plus_tail, D, MAIN),
            head_dot(query, query_tail, minus, minus_tail, D, MAIN), SCALE, CELLS, JOINT,
        )  # fmt: skip
        weights = (map_p - weight * map_m).to(u.dtype)
        map_p, map_m = map_p.to(u.dtype), map_m.to(u.dtype)
        dy, dy_tail = load_head(dout, tokens, valid, C, D, MAIN)
        do, do_tail, dg, dg_tail, delta_p = norm_backward(
            dy, dy_tail, tl.dot(weights, u), tl.dot(weights, u_tail), gain, D, MAIN
        )
        dgain, dgain_tail = dgain + dg, dgain_tail + dg_tail
        do, do_tail = do.to(u.dtype), do_tail.to(u.dtype)
        store_head(dmixed, tokens, valid, do, do_tail, 3 * C, D, MAIN)

        dweights = head_dot(do, do_tail, u, u_tail, D, MAIN)
        through_minus = tl.sum(map_m * dweights, 1)
        dlam -= through_minus
        if JOINT:
            delta_m = delta_p
        else:
            delta_m = -weight * through_minus[:, None]
            delta_p -= delta_m
            tl.store(row_terms + 2 * N + tokens, log_sum_m, valid)
            tl.store(row_terms + 3 * N + tokens[:, None], delta_m, valid[:, None])
        tl.store(row_terms + tokens, log_sum_p, valid)
        tl.store(row_terms + N + tokens[:, None], delta_p, valid[:, None])
        dlogits_p = (map_p * (dweights - delta_p)).to(u.dtype)
        dlogits_m = (map_m * (-weight * dweights - delta_m)).to(u.dtype)
        dquery = tl.dot(dlogits_m, minus, tl.dot(dlogits_p, plus))
        dquery_tail = tl.dot(dlogits_m, minus_tail, tl.dot(dlogits_p, plus_tail))
        store_head(dq, tokens, valid, dquery * SCALE, dquery_tail * SCALE, 3 * C, D, MAIN)
    store_stage_gradients(dstage, dgain, dgain_tail, tl.sum(dlam), D, MAIN)


@triton.jit
def _row_terms(row_terms, tokens, valid, N: tl.constexpr):
    return tl.load(row_terms + tokens, valid, 0.0)[None, :], tl.load(row_terms + N + tokens, valid, 0.0)[None, :]


@triton.jit
def read_out_backward_by_cell(
    q, contrast, summary, lam, dmixed, row_terms, dcontrast, dsummary, first,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr, PADDED: tl.constexpr,
    SCALE: tl.constexpr, JOINT: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """This chunk's share of the summary's gradient and of the contrast tokens'."""
    plus, plus_tail, minus, minus_tail, u, u_tail = _load_cells(contrast, summary, C, D, MAIN, CELLS, PADDED)
    weight = tl.load(lam)
    du, du_tail = tl.zeros((PADDED, MAIN), tl.float32), tl.zeros((PADDED, TAIL), tl.float32)
    dplus, dplus_tail, dminus, dminus_tail = du, du_tail, du, du_tail
    for start in tl.range(0, CHUNK, BLOCK, num_stages=STAGES, disable_licm=True):
        tokens = first + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, CHUNK)
        query, query_tail = load_head(q, tokens, valid, 3 * C, D, MAIN)
        do, do_tail = load_head(dmixed, tokens, valid, 3 * C, D, MAIN)
        log_sum_p, delta_p = _row_terms(row_terms, tokens, valid, N)
        if JOINT:
            log_sum_m, delta_m = log_sum_p, delta_p
        else:
            log_sum_m, delta_m = _row_terms(row_terms + 2 * N, tokens, valid, N)
        map_p = tl.exp2(head_dot(plus, plus_tail, query, query_tail, D, MAIN) * (SCALE * LOG2E) - log_sum_p)
        map_m = tl.exp2(head_dot(minus, minus_tail, query, query_tail, D, MAIN) * (SCALE * LOG2E) - log_sum_m)
        weights = (map_p - weight * map_m).to(u.dtype)
        du, du_tail = tl.dot(weights, do, du), tl.dot(weights, do_tail, du_tail)
        dweights = head_dot(u, u_tail, do, do_tail, D, MAIN)
        dlogits_p = (map_p * (dweights - delta_p)).to(u.dtype)
        dlogits_m = (map_m * (-weight * dweights - delta_m)).to(u.dtype)
        dplus, dplus_tail = tl.dot(dlogits_p, query, dplus), tl.dot(dlogits_p, query_tail, dplus_tail)
        dminus, dminus_tail = tl.dot(dlogits_m, query, dminus), tl.dot(dlogits_m, query_tail, dminus_tail)
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    store_head(dsummary, cells, real, du, du_tail, C, D, MAIN)
    store_head(dcontrast, cells, real, dplus * SCALE, dplus_tail * SCALE, C, D, MAIN)
    store_head(dcontrast + CELLS * C, cells, real, dminus * SCALE, dminus_tail * SCALE, C, D, MAIN)
