"""VCA's phases that work on the token grid: the pool and the depthwise term. Pointers and layouts: see vca_kernels.py.

A token's place is its index less the prefix, so a prefix token has a negative one and lies on no cell and under no tap.
"""

import triton
import triton.language as tl

from vca_gen.attention.kernels.head_kernels import TAIL, load_head, rows_below, store_head


@triton.jit
def pool(
    q, embedding, contrast, cells,
    C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr,
):  # fmt: skip
    """t+ and t- of `cells`: the adaptive average pool of q, plus each embedding."""
    real = cells < PH * PW
    top, bottom = cells // PW * GH // PH, tl.cdiv((cells // PW + 1) * GH, PH)
    left, right = cells % PW * GW // PW, tl.cdiv((cells % PW + 1) * GW, PW)
    total, total_tail = tl.zeros((cells.shape[0], MAIN), tl.float32), tl.zeros((cells.shape[0], TAIL), tl.float32)
    for dy in range(SPAN_Y):
        for dx in tl.range(SPAN_X, loop_unroll_factor=2):
            inside = real & (top + dy < bottom) & (left + dx < right)
            main, tail = load_head(q, PREFIX + (top + dy) * GW + left + dx, inside, 3 * C, D, MAIN)
            total, total_tail = total + main.to(tl.float32), total_tail + tail.to(tl.float32)
    share = (1.0 / ((bottom - top) * (right - left)))[:, None]
    for sign in tl.static_range(2):
        rows = sign * PH * PW + cells
        main, tail = load_head(embedding, rows, real, C, D, MAIN)
        store_head(contrast, rows, real, total * share + main, total_tail * share + tail, C, D, MAIN)


@triton.jit
def pool_backward(
    dcontrast, dq, first,
    C: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds to dq the gradient of every pooling window that holds the token."""
    for start in range(0, CHUNK, BLOCK):
        tokens = first + start + tl.arange(0, BLOCK)
        valid = (tokens >= PREFIX) & (tokens < PREFIX + GH * GW)
        place = tl.maximum(tokens - PREFIX, 0)
        y, x = place // GW, place % GW
        total, total_tail = load_head(dq, tokens, valid, 3 * C, D, MAIN)
        total, total_tail = total.to(tl.float32), total_tail.to(tl.float32)
        for dy in range(SPAN_Y):
            for dx in range(SPAN_X):
                row, column = y * PH // GH + dy, x * PW // GW + dx
                inside = valid & (row * GH < (y + 1) * PH) & (column * GW < (x + 1) * PW)
                height = tl.cdiv((row + 1) * GH, PH) - row * GH // PH
                share = (1.0 / (height * (tl.cdiv((column + 1) * GW, PW) - column * GW // PW)))[:, None]
                for sign in tl.static_range(2):
                    main, tail = load_head(dcontrast, sign * PH * PW + row * PW + column, inside, C, D, MAIN)
                    total, total_tail = total + main * share, total_tail + tail * share
        store_head(dq, tokens, valid, total, total_tail, 3 * C, D, MAIN)


@triton.jit
def _neighbour(tokens, TAP: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr):
    """The token under one of the nine taps, and whether both lie on the grid."""
    place = tl.maximum(tokens - PREFIX, 0)
    y, x = place // GW + (TAP // 3 - 1), place % GW + (TAP % 3 - 1)
    on_grid = (tokens >= PREFIX) & (y >= 0) & (y < GH) & (x >= 0) & (x < GW)
    return tokens + ((TAP // 3 - 1) * GW + TAP % 3 - 1), on_grid


@triton.jit
def depthwise(
    v, taps, tokens, columns,
    C: tl.constexpr, D: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
):  # fmt: skip
    """The term for a column of tokens and a row of channels."""
    inside = columns < D
    # Loading the taps at the tile's full shape gives them the tile's layout, which spares nine conversions.
    spread = tl.zeros_like(tokens) + columns
    total = tl.load(taps + 9 * C + spread, inside & (tokens >= PREFIX), 0.0)
    for tap in tl.static_range(9):
        source, on_grid = _neighbour(tokens, tap, PREFIX, GH, GW)
        values = tl.load(v + source * (3 * C) + columns, on_grid & inside, 0.0)
        total += values.to(tl.float32) * tl.load(taps + tap * C + spread, inside, 0.0)
    return total


@triton.jit
def depthwise_backward(
    v, taps, dout, dv, dtaps, first, channels,
    C: tl.constexpr, D: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the taps' share to dv, and writes this chunk's share of their own gradient, from the same nine loads."""
    columns = channels[None, :]
    inside = columns < D
    spread = tl.zeros((BLOCK, 1), tl.int32) + columns
    weights, sums = (), (tl.zeros(spread.shape, tl.float32),)
    for tap in tl.static_range(9):
        weights += (tl.load(taps + tap * C + spread, inside, 0.0),)
        sums += (tl.zeros(spread.shape, tl.float32),)
    for start in range(0, CHUNK, BLOCK):
        tokens = first + start + tl.arange(0, BLOCK)[:, None]
        valid = rows_below(tokens, PREFIX + GH * GW, CHUNK) & inside
        values = tl.load(v + tokens * (3 * C) + columns, valid, 0.0).to(tl.float32)
        total = tl.load(dv + tokens * (3 * C) + columns, valid, 0.0).to(tl.float32)
        updated = ()
        for tap in tl.static_range(9):
            # The output that read this token through a tap lies under the opposite tap.
            reader, on_grid = _neighbour(tokens, 8 - tap, PREFIX, GH, GW)
            dy = tl.load(dout + reader * C + columns, valid & on_grid, 0.0).to(tl.float32)
            total += dy * weights[tap]
            updated += (sums[tap] + dy * values,)
            if tap == 4:
                dbias = sums[9] + dy
        sums = updated + (dbias,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
        tl.store(dv + tokens * (3 * C) + columns, total.to(dv.dtype.element_ty), valid)
    for tap in tl.static_range(10):
        tl.store(dtaps + tap * C + channels, tl.sum(sums[tap], 0), channels < D)
