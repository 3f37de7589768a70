"""Device functions shared by VCA's kernels.

Triton's tiles have power-of-two sides, and padding XL's head of 72 to 128 would nearly double the work. So a head is a
pair of tiles: MAIN channels and a tail of up to 16. Where D == MAIN nothing uses the tail and the compiler drops it.
"""

import triton
import triton.language as tl

from vca_gen.ops.vca_reference import NORM_EPS

TAIL = tl.constexpr(16)
EPS = tl.constexpr(NORM_EPS)
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def rows_below(rows, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    """A mask that the compiler can see through when whole blocks fill the limit."""
    return tl.full(rows.shape, 1, tl.int1) if LIMIT % BLOCK == 0 else rows < LIMIT


@triton.jit
def load_head(pointer, rows, valid, STRIDE: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr):
    starts = pointer + rows[:, None] * STRIDE
    tail = MAIN + tl.arange(0, TAIL)[None, :]
    return (
        tl.load(starts + tl.arange(0, MAIN)[None, :], valid[:, None], 0.0),
        tl.load(starts + tail, valid[:, None] & (tail < D), 0.0),
    )


@triton.jit
def store_head(pointer, rows, valid, main, tail, STRIDE: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr):
    starts = pointer + rows[:, None] * STRIDE
    tl.store(starts + tl.arange(0, MAIN)[None, :], main.to(pointer.dtype.element_ty), valid[:, None])
    if D > MAIN:
        columns = MAIN + tl.arange(0, TAIL)[None, :]
        tl.store(starts + columns, tail.to(pointer.dtype.element_ty), valid[:, None] & (columns < D))


@triton.jit
def load_gain(pointer, D: tl.constexpr, MAIN: tl.constexpr):
    tail = MAIN + tl.arange(0, TAIL)
    return tl.load(pointer + tl.arange(0, MAIN))[None, :], tl.load(pointer + tail, tail < D, 0.0)[None, :]


@triton.jit
def store_stage_gradients(pointer, dgain, dgain_tail, dlam, D: tl.constexpr, MAIN: tl.constexpr):
    """One program's share of a stage's parameter gradients: D gains, then lambda."""
    tl.store(pointer + tl.arange(0, MAIN), dgain)
    if D > MAIN:
        columns = MAIN + tl.arange(0, TAIL)
        tl.store(pointer + columns, dgain_tail, columns < D)
    tl.store(pointer + D, dlam)


@triton.jit
def head_dot(a, a_tail, b, b_tail, D: tl.constexpr, MAIN: tl.constexpr):
    """a b', summed over the head's channels."""
    product = tl.dot(a, tl.trans(b))
    if D > MAIN:
        product = tl.dot(a_tail, tl.trans(b_tail), product)
    return product


@triton.jit
def head_sum(main, tail, D: tl.constexpr, MAIN: tl.constexpr):
    total = tl.sum(main, 1)
    if D > MAIN:
        total += tl.sum(tail, 1)
    return total[:, None]


@triton.jit
def inverse_rms(main, tail, D: tl.constexpr, MAIN: tl.constexpr):
    return tl.rsqrt(head_sum(main * main, tail * tail, D, MAIN) * (1.0 / D) + EPS)


@triton.jit
def stage2_weights(positive, negative, SCALE: tl.constexpr, CELLS: tl.constexpr, JOINT: tl.constexpr):
    """Stage II's two maps from their logits, each as exponentials and the factor that normalises a row."""
    if positive.shape[1] > CELLS:
        real = tl.arange(0, positive.shape[1])[None, :] < CELLS
        positive = tl.where(real, positive, float("-inf"))
        negative = tl.where(real, negative, float("-inf"))
    if JOINT:
        top_positive = tl.max(tl.maximum(positive, negative), 1) * (SCALE * LOG2E)
        top_negative = top_positive
    else:
        top_positive = tl.max(positive, 1) * (SCALE * LOG2E)
        top_negative = tl.max(negative, 1) * (SCALE * LOG2E)
    positive = tl.exp2(positive * (SCALE * LOG2E) - top_positive[:, None])
    negative = tl.exp2(negative * (SCALE * LOG2E) - top_negative[:, None])
    if JOINT:
        share_positive = 1.0 / tl.sum(positive + negative, 1)
        share_negative = share_positive
    else:
        share_positive = 1.0 / tl.sum(positive, 1)
        share_negative = 1.0 / tl.sum(negative, 1)
    return positive * share_positive[:, None], negative * share_negative[:, None]


@triton.jit
def neighbour(tokens, TAP: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr):
    """The token under one of the nine taps, and whether it lies on the grid."""
    y = tokens // GW + (TAP // 3 - 1)
    x = tokens % GW + (TAP % 3 - 1)
    return tokens + ((TAP // 3 - 1) * GW + TAP % 3 - 1), (y >= 0) & (y < GH) & (x >= 0) & (x < GW)
