"""Device functions shared by VCA's kernels.

Triton's tiles have power-of-two sides, and padding XL's head of 72 to 128 would nearly double the work. So a head is a
pair of tiles: MAIN channels and a tail of up to 16. Where D == MAIN nothing uses the tail and the compiler drops it.
"""

import triton
import triton.language as tl

from vca_gen.attention.mixer import NORM_EPS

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
def add_to_head(pointer, rows, valid, main, tail, STRIDE: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr):
    old, old_tail = load_head(pointer, rows, valid, STRIDE, D, MAIN)
    store_head(pointer, rows, valid, main + old, tail + old_tail, STRIDE, D, MAIN)


@triton.jit
def norm_backward(dy, dy_tail, z, z_tail, gain, D: tl.constexpr, MAIN: tl.constexpr):
    """For y = gain z / rms(z): dz, the gain's gradient, and each row's dz . z in closed form."""
    g, g_tail = load_gain(gain, D, MAIN)
    shrink = inverse_rms(z, z_tail, D, MAIN)
    z, z_tail = z * shrink, z_tail * shrink
    dy, dy_tail = dy.to(tl.float32), dy_tail.to(tl.float32)
    dgain, dgain_tail = dy * z, dy_tail * z_tail
    along = head_sum(dgain * g, dgain_tail * g_tail, D, MAIN)
    dz = (dy * g - z * (along * (1.0 / D))) * shrink
    dz_tail = (dy_tail * g_tail - z_tail * (along * (1.0 / D))) * shrink
    return dz, dz_tail, tl.sum(dgain, 0), tl.sum(dgain_tail, 0), along * (EPS * shrink * shrink)
