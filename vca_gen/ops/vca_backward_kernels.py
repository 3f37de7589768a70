"""VCA's backward kernels. They recompute the maps and fill one packed gradient for qkv.

A program takes CHUNK tokens of one head. What sums over tokens is written once a program and added up afterwards, so
there are no atomics and the result is deterministic. Layouts are those of vca_forward_kernels.py.
"""

import triton
import triton.language as tl

from vca_gen.ops.head_kernels import (
    EPS,
    LOG2E,
    TAIL,
    head_dot,
    head_sum,
    inverse_rms,
    load_gain,
    load_head,
    neighbour,
    rows_below,
    stage2_weights,
    store_head,
    store_stage_gradients,
)


@triton.jit
def _norm_backward(dy, dy_tail, z, z_tail, g, g_tail, D: tl.constexpr, MAIN: tl.constexpr):
    """For y = gain z / rms(z): dz, the gain's gradient, and each row's dz . z in closed form."""
    shrink = inverse_rms(z, z_tail, D, MAIN)
    z, z_tail = z * shrink, z_tail * shrink
    dy, dy_tail = dy.to(tl.float32), dy_tail.to(tl.float32)
    dgain, dgain_tail = dy * z, dy_tail * z_tail
    along = head_sum(dgain * g, dgain_tail * g_tail, D, MAIN)
    dz = (dy * g - z * (along * (1.0 / D))) * shrink
    dz_tail = (dy_tail * g_tail - z_tail * (along * (1.0 / D))) * shrink
    return dz, dz_tail, tl.sum(dgain, 0), tl.sum(dgain_tail, 0), along * (EPS * shrink * shrink)


@triton.jit
def stage2_backward(
    qkv, contrast, summary, lam, gain, dout, dqkv, dcontrast, dsummary, dstage,
    N: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr,
    PADDED: tl.constexpr, SCALE: tl.constexpr, JOINT: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """dq without the pool's share, and this chunk's share of du and of the contrast tokens' gradient."""
    C: tl.constexpr = HEADS * D
    head, chunk = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    image = tl.program_id(1).to(tl.int64)
    slot = image * tl.cdiv(N, CHUNK) + chunk
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    packed = image * (N * 3 * C) + head * D
    dout += image * (N * C) + head * D
    contrast += image * (2 * CELLS * C) + head * D
    plus, plus_tail = load_head(contrast, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + CELLS * C, cells, real, C, D, MAIN)
    u, u_tail = load_head(summary + image * (CELLS * C) + head * D, cells, real, C, D, MAIN)
    weight = tl.load(lam)

    # These sums are kept transposed: the tensor cores then read both factors straight from shared memory.
    du, du_tail = tl.zeros((MAIN, PADDED), tl.float32), tl.zeros((TAIL, PADDED), tl.float32)
    dplus, dplus_tail = tl.zeros((MAIN, PADDED), tl.float32), tl.zeros((TAIL, PADDED), tl.float32)
    dminus, dminus_tail = tl.zeros((MAIN, PADDED), tl.float32), tl.zeros((TAIL, PADDED), tl.float32)
    dgain, dgain_tail = tl.zeros((MAIN,), tl.float32), tl.zeros((TAIL,), tl.float32)
    dlam = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, CHUNK, BLOCK, num_stages=STAGES, disable_licm=True):
        tokens = chunk * CHUNK + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, CHUNK)
        q, q_tail = load_head(qkv + packed, tokens, valid, 3 * C, D, MAIN)
        map_p, map_m = stage2_weights(
            head_dot(q, q_tail, plus, plus_tail, D, MAIN), head_dot(q, q_tail, minus, minus_tail, D, MAIN),
            SCALE, CELLS, JOINT,
        )  # fmt: skip
        weights = (map_p - weight * map_m).to(u.dtype)
        # In fp32 the maps would not stay in registers beside the three accumulators.
        map_p, map_m = map_p.to(u.dtype), map_m.to(u.dtype)
        dy, dy_tail = load_head(dout, tokens, valid, C, D, MAIN)
        g, g_tail = load_gain(gain, D, MAIN)
        do, do_tail, dg, dg_tail, delta_p = _norm_backward(
            dy, dy_tail, tl.dot(weights, u), tl.dot(weights, u_tail), g, g_tail, D, MAIN
        )
        dgain, dgain_tail = dgain + dg, dgain_tail + dg_tail
        do, do_tail = do.to(u.dtype), do_tail.to(u.dtype)
        du, du_tail = tl.dot(do.T, weights, du), tl.dot(do_tail.T, weights, du_tail)

        dweights = head_dot(do, do_tail, u, u_tail, D, MAIN)
        through_minus = tl.sum(map_m * dweights, 1)
        dlam -= through_minus
        if JOINT:
            delta_m = delta_p
        else:
            delta_m = -weight * through_minus[:, None]
            delta_p -= delta_m
        dlogits_p = (map_p * (dweights - delta_p)).to(u.dtype)
        dlogits_m = (map_m * (-weight * dweights - delta_m)).to(u.dtype)
        dplus, dplus_tail = tl.dot(q.T, dlogits_p, dplus), tl.dot(q_tail.T, dlogits_p, dplus_tail)
        dminus, dminus_tail = tl.dot(q.T, dlogits_m, dminus), tl.dot(q_tail.T, dlogits_m, dminus_tail)
        dq = tl.dot(dlogits_m, minus, tl.dot(dlogits_p, plus))
        dq_tail = tl.dot(dlogits_m, minus_tail, tl.dot(dlogits_p, plus_tail))
        store_head(dqkv + packed, tokens, valid, dq * SCALE, dq_tail * SCALE, 3 * C, D, MAIN)

    store_head(dsummary + slot * (CELLS * C) + head * D, cells, real, du.T, du_tail.T, C, D, MAIN)
    dcontrast += slot * (2 * CELLS * C) + head * D
    store_head(dcontrast, cells, real, dplus.T * SCALE, dplus_tail.T * SCALE, C, D, MAIN)
    store_head(dcontrast + CELLS * C, cells, real, dminus.T * SCALE, dminus_tail.T * SCALE, C, D, MAIN)
    store_stage_gradients(dstage + (slot * HEADS + head) * (D + 1), dgain, dgain_tail, tl.sum(dlam), D, MAIN)


@triton.jit
def _add_to_head(pointer, rows, valid, main, tail, STRIDE: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr):
    old, old_tail = load_head(pointer, rows, valid, STRIDE, D, MAIN)
    store_head(pointer, rows, valid, main + old, tail + old_tail, STRIDE, D, MAIN)


@triton.jit
def stage1_backward(
    qkv, contrast, parts, log_sums, lam, gain, dsummary, dqkv, dcontrast, dstage,
    N: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, CELLS: tl.constexpr,
    PADDED: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """dk, dv without the taps' share, and this chunk's share of the contrast tokens' gradient, added to Stage II's."""
    C: tl.constexpr = HEADS * D
    SCALE: tl.constexpr = D**-0.5
    head, chunk = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    image = tl.program_id(1).to(tl.int64)
    cells = tl.arange(0, PADDED)
    real = rows_below(cells, CELLS, PADDED)
    packed = image * (N * 3 * C) + head * D
    pair = image * (2 * CELLS * C) + head * D
    weight = tl.load(lam)

    plus, plus_tail = load_head(contrast + pair, cells, real, C, D, MAIN)
    minus, minus_tail = load_head(contrast + pair + CELLS * C, cells, real, C, D, MAIN)
    du, du_tail = load_head(dsummary + image * (CELLS * C) + head * D, cells, real, C, D, MAIN)
    z, z_tail = load_head(parts + pair, cells, real, C, D, MAIN)
    out_m, out_m_tail = load_head(parts + pair + CELLS * C, cells, real, C, D, MAIN)
    log_sums += (image * HEADS + head) * (2 * CELLS)
    log_sum_p = tl.load(log_sums + cells, real, 0.0)[:, None]
    log_sum_m = tl.load(log_sums + CELLS + cells, real, 0.0)[:, None]
    g, g_tail = load_gain(gain, D, MAIN)
    dz, dz_tail, dgain, dgain_tail, along_z = _norm_backward(
        du, du_tail, z.to(tl.float32), z_tail.to(tl.float32), g, g_tail, D, MAIN
    )
    delta_m = head_sum(dz * out_m, dz_tail * out_m_tail, D, MAIN)
    delta_p = along_z + weight * delta_m
    if chunk == 0:
        store_stage_gradients(dstage + (image * HEADS + head) * (D + 1), dgain, dgain_tail, -tl.sum(delta_m), D, MAIN)
    dz, dz_tail = dz.to(plus.dtype), dz_tail.to(plus.dtype)

    dplus, dplus_tail = tl.zeros((PADDED, MAIN), tl.float32), tl.zeros((PADDED, TAIL), tl.float32)
    dminus, dminus_tail = tl.zeros((PADDED, MAIN), tl.float32), tl.zeros((PADDED, TAIL), tl.float32)
    for start in range(0, CHUNK, BLOCK):
        tokens = chunk * CHUNK + start + tl.arange(0, BLOCK)
        valid = rows_below(tokens, N, CHUNK)
        k, k_tail = load_head(qkv + packed + C, tokens, valid, 3 * C, D, MAIN)
        v, v_tail = load_head(qkv + packed + 2 * C, tokens, valid, 3 * C, D, MAIN)
        map_p = tl.exp2(head_dot(plus, plus_tail, k, k_tail, D, MAIN) * (SCALE * LOG2E) - log_sum_p)
        map_m = tl.exp2(head_dot(minus, minus_tail, k, k_tail, D, MAIN) * (SCALE * LOG2E) - log_sum_m)
        map_p, map_m = tl.where(valid[None, :], map_p, 0.0), tl.where(valid[None, :], map_m * -weight, 0.0)
        dweights = head_dot(dz, dz_tail, v, v_tail, D, MAIN)
        weights = (map_p + map_m).to(k.dtype)
        dlogits_p = (map_p * (dweights - delta_p)).to(k.dtype)
        dlogits_m = (map_m * (dweights - delta_m)).to(k.dtype)
        dv, dv_tail = tl.dot(dz.T, weights).T, tl.dot(weights.T, dz_tail)
        store_head(dqkv + packed + 2 * C, tokens, valid, dv, dv_tail, 3 * C, D, MAIN)
        dk = tl.dot(minus.T, dlogits_m, tl.dot(plus.T, dlogits_p)).T
        dk_tail = tl.dot(tl.trans(dlogits_m), minus_tail, tl.dot(tl.trans(dlogits_p), plus_tail))
        store_head(dqkv + packed + C, tokens, valid, dk * SCALE, dk_tail * SCALE, 3 * C, D, MAIN)
        dplus, dplus_tail = tl.dot(dlogits_p, k, dplus), tl.dot(dlogits_p, k_tail, dplus_tail)
        dminus, dminus_tail = tl.dot(dlogits_m, k, dminus), tl.dot(dlogits_m, k_tail, dminus_tail)

    dcontrast += (image * tl.cdiv(N, CHUNK) + chunk) * (2 * CELLS * C) + head * D
    _add_to_head(dcontrast, cells, real, dplus * SCALE, dplus_tail * SCALE, C, D, MAIN)
    _add_to_head(dcontrast + CELLS * C, cells, real, dminus * SCALE, dminus_tail * SCALE, C, D, MAIN)


@triton.jit
def pool_backward(
    dcontrast, dqkv,
    C: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Adds to dq the gradient of every pooling window that holds the token."""
    columns = tl.program_id(0) % tl.cdiv(C, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tokens = tl.program_id(0) // tl.cdiv(C, CHANNELS) * BLOCK + tl.arange(0, BLOCK)[:, None]
    image = tl.program_id(1).to(tl.int64)
    valid = (tokens < GH * GW) & (columns < C)
    y, x = tokens // GW, tokens % GW
    dq = dqkv + image * (GH * GW * 3 * C) + tokens * (3 * C) + columns
    dcontrast += image * (2 * PH * PW * C) + columns
    total = tl.load(dq, valid, 0.0).to(tl.float32)
    for dy in tl.static_range(SPAN_Y):
        for dx in tl.static_range(SPAN_X):
            row, column = y * PH // GH + dy, x * PW // GW + dx
            inside = valid & (row * GH < (y + 1) * PH) & (column * GW < (x + 1) * PW)
            area = (tl.cdiv((row + 1) * GH, PH) - row * GH // PH) * (tl.cdiv((column + 1) * GW, PW) - column * GW // PW)
            cell = dcontrast + (row * PW + column) * C
            both = tl.load(cell, inside, 0.0).to(tl.float32) + tl.load(cell + PH * PW * C, inside, 0.0).to(tl.float32)
            total += both * (1.0 / area)
    tl.store(dq, total.to(dqkv.dtype.element_ty), valid)


@triton.jit
def depthwise_backward(
    qkv, taps, dout, dqkv, dtaps,
    C: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    """Adds the taps' share to dv, and writes this chunk's share of their own gradient, from the same nine loads."""
    N: tl.constexpr = GH * GW
    channels = tl.program_id(0) % tl.cdiv(C, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    chunk = tl.program_id(0) // tl.cdiv(C, CHANNELS)
    image = tl.program_id(1).to(tl.int64)
    columns = channels[None, :]
    inside = rows_below(columns, C, CHANNELS)
    packed = image * (N * 3 * C) + 2 * C
    dout += image * (N * C)
    spread = tl.zeros((BLOCK, 1), tl.int32) + columns
    weights, sums = (), (tl.zeros((BLOCK, CHANNELS), tl.float32),)
    for tap in tl.static_range(9):
        weights += (tl.load(taps + tap * C + spread, inside, 0.0),)
        sums += (tl.zeros((BLOCK, CHANNELS), tl.float32),)
    for start in range(0, CHUNK, BLOCK):
        tokens = chunk * CHUNK + start + tl.arange(0, BLOCK)[:, None]
        valid = rows_below(tokens, N, CHUNK) & inside
        v = tl.load(qkv + packed + tokens * (3 * C) + columns, valid, 0.0).to(tl.float32)
        dv = tl.load(dqkv + packed + tokens * (3 * C) + columns, valid, 0.0).to(tl.float32)
        updated = ()
        for tap in tl.static_range(9):
            # The output that read this token through a tap lies under the opposite tap.
            reader, on_grid = neighbour(tokens, 8 - tap, GH, GW)
            dy = tl.load(dout + reader * C + columns, valid & on_grid, 0.0).to(tl.float32)
            dv += dy * weights[tap]
            updated += (sums[tap] + dy * v,)
            if tap == 4:
                dbias = sums[9] + dy
        sums = updated + (dbias,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
        tl.store(dqkv + packed + tokens * (3 * C) + columns, dv.to(dqkv.dtype.element_ty), valid)
    dtaps += (image * tl.cdiv(N, CHUNK) + chunk) * (10 * C)
    for tap in tl.static_range(10):
        tl.store(dtaps + tap * C + channels, tl.sum(sums[tap], 0), channels < C)
