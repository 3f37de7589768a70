"""VCA's two kernels, forward and backward. Each is a row of phases, and a launch runs those from FIRST to LAST.

A program takes CHUNK tokens of one head of one image. Where that is all the tokens, one launch runs every phase, and a
phase finds in the cache what the one before it wrote. Otherwise a phase that needs every chunk's result starts a new
launch. What sums over tokens is written once a program and added up afterwards, so there are no atomics and the result
is deterministic.

Layouts: qkv (B, N, 3C), with PREFIX tokens ahead of the GH x GW grid; contrast tokens (B, 2, CELLS, C), positive first;
summaries (B, CELLS, C); taps (10, C), the nine weights and then the bias. A share has a chunk axis after the image's.
The phases get pointers to their own image and head. A name ending in `_tail` is explained in head_kernels.py.
"""

import triton
import triton.language as tl

from vca_gen.attention.kernels import grid_kernels, stage1_kernels, stage2_kernels
from vca_gen.attention.kernels.head_kernels import TAIL, rows_below

POOL, ATTEND, JOIN, READ_OUT = map(tl.constexpr, range(4))
BY_TOKEN, BY_CELL, SUMMARY, TAPS, UNPOOL = map(tl.constexpr, range(5))


@triton.jit
def vca_forward(
    qkv, embedding, lams, gains, taps, out, contrast, summary, parts, log_sums, pieces, piece_sums,
    FIRST: tl.constexpr, LAST: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, HEADS: tl.constexpr,
    D: tl.constexpr, MAIN: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, PADDED: tl.constexpr, SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr,
    SCALE: tl.constexpr, JOINT: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, MY_CELLS: tl.constexpr,
):  # fmt: skip
    """In the phases that work by cell, a head's programs take MY_CELLS each."""
    N: tl.constexpr = PREFIX + GH * GW
    C: tl.constexpr = HEADS * D
    CELLS: tl.constexpr = PH * PW
    head, chunk = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    image = tl.program_id(1).to(tl.int64)
    first, my_cells = chunk * CHUNK, chunk * MY_CELLS + tl.arange(0, MY_CELLS)
    q = qkv + image * (N * 3 * C) + head * D
    contrast += image * (2 * CELLS * C) + head * D
    parts += image * (2 * CELLS * C) + head * D
    summary += image * (CELLS * C) + head * D
    log_sums += (image * HEADS + head) * (2 * CELLS)
    pieces += image * (CHUNKS * 2 * CELLS * C) + head * D
    piece_sums += (image * HEADS + head) * (CHUNKS * 2 * CELLS)
    if taps is not None:
        taps += head * D

    if FIRST == POOL:
        grid_kernels.pool(
            q, embedding + head * D, contrast, my_cells, C, D, MAIN, PREFIX, GH, GW, PH, PW, SPAN_Y, SPAN_X
        )
        tl.debug_barrier()
    if FIRST <= ATTEND and ATTEND <= LAST:
        positive, negative = stage1_kernels.attend_to_chunk(
            q + C, q + 2 * C, contrast, first, N, C, D, MAIN, CELLS, PADDED, CHUNK, BLOCK, STAGES
        )
        cells = tl.arange(0, PADDED)
        real = rows_below(cells, CELLS, PADDED)
        if CHUNKS == 1:
            stage1_kernels.summarise(
                positive, negative, lams, gains, summary, parts, log_sums, cells, real, C, D, MAIN, CELLS
            )
        else:
            piece, sums = pieces + chunk * (2 * CELLS * C), piece_sums + chunk * (2 * CELLS)
            stage1_kernels.store_piece(positive, piece, sums, cells, real, C, D, MAIN)
            stage1_kernels.store_piece(negative, piece + CELLS * C, sums + CELLS, cells, real, C, D, MAIN)
        tl.debug_barrier()
    if FIRST == JOIN:
        real = my_cells < CELLS
        positive = stage1_kernels.join_pieces(pieces, piece_sums, my_cells, real, C, D, MAIN, CELLS, CHUNKS)
        negative = stage1_kernels.join_pieces(
            pieces + CELLS * C, piece_sums + CELLS, my_cells, real, C, D, MAIN, CELLS, CHUNKS
        )
        stage1_kernels.summarise(
            positive, negative, lams, gains, summary, parts, log_sums, my_cells, real, C, D, MAIN, CELLS
        )
    if LAST == READ_OUT:
        stage2_kernels.read_out(
            q, q + 2 * C, contrast, summary, lams + 1, gains + D, taps, out + image * (N * C) + head * D, first,
            C, D, MAIN, CELLS, PADDED, PREFIX, GH, GW, SCALE, JOINT, CHUNK, BLOCK,
        )  # fmt: skip


@triton.jit
def vca_backward(
    qkv, lams, gains, taps, contrast, summary, parts, log_sums, dout,
    dqkv, dcontrast, dsummary, dstage1, dstage2, dtaps, row_terms,
    FIRST: tl.constexpr, LAST: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, HEADS: tl.constexpr,
    D: tl.constexpr, MAIN: tl.constexpr, PREFIX: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, PADDED: tl.constexpr, SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr,
    SCALE: tl.constexpr, JOINT: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    CELL_BLOCK: tl.constexpr, TAP_BLOCK: tl.constexpr,
):  # fmt: skip
    """`dsummary` is in shares up to BY_CELL and summed after it, and `dcontrast` likewise up to SUMMARY."""
    N: tl.constexpr = PREFIX + GH * GW
    C: tl.constexpr = HEADS * D
    CELLS: tl.constexpr = PH * PW
    head, chunk = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    image = tl.program_id(1).to(tl.int64)
    first, share = chunk * CHUNK, image * CHUNKS + chunk
    q, dq = qkv + image * (N * 3 * C) + head * D, dqkv + image * (N * 3 * C) + head * D
    dout += image * (N * C) + head * D
    pair = image * (2 * CELLS * C) + head * D
    summary += image * (CELLS * C) + head * D
    row_terms += (image * HEADS + head) * (4 * N)
    my_dcontrast = dcontrast + share * (2 * CELLS * C) + head * D

    # dk's place is free until SUMMARY, so it carries the gradient before Stage II's norm from one sweep to the next.
    if FIRST == BY_TOKEN:
        stage2_kernels.read_out_backward_by_token(
            q, contrast + pair, summary, lams + 1, gains + D, dout, dq, dq + C, row_terms,
            dstage2 + (share * HEADS + head) * (D + 1), first,
            N, C, D, MAIN, CELLS, PADDED, SCALE, JOINT, CHUNK, BLOCK, STAGES,
        )  # fmt: skip
        tl.debug_barrier()
    if FIRST <= BY_CELL and BY_CELL <= LAST:
        stage2_kernels.read_out_backward_by_cell(
            q, contrast + pair, summary, lams + 1, dq + C, row_terms, my_dcontrast,
            dsummary + share * (CELLS * C) + head * D, first,
            N, C, D, MAIN, CELLS, PADDED, SCALE, JOINT, CHUNK, CELL_BLOCK, STAGES,
        )  # fmt: skip
        tl.debug_barrier()
    if FIRST <= SUMMARY and SUMMARY <= LAST:
        stage1_kernels.summary_backward(
            q + C, q + 2 * C, contrast + pair, parts + pair, log_sums + (image * HEADS + head) * (2 * CELLS),
            lams, gains, dsummary + image * (CELLS * C) + head * D, dq + C, dq + 2 * C, my_dcontrast,
            dstage1 + (image * HEADS + head) * (D + 1), first,
            N, C, D, MAIN, CELLS, PADDED, CHUNK, CELL_BLOCK, STAGES,
        )  # fmt: skip
        tl.debug_barrier()
    if taps is not None:  # noqa: SIM102 (Triton settles a test for None only when it stands alone)
        if FIRST <= TAPS and TAPS <= LAST:
            taps += head * D
            dtaps += share * (10 * C) + head * D
            grid_kernels.depthwise_backward(
                q + 2 * C, taps, dout, dq + 2 * C, dtaps, first, tl.arange(0, MAIN),
                C, D, PREFIX, GH, GW, CHUNK, TAP_BLOCK,
            )  # fmt: skip
            if D > MAIN:
                grid_kernels.depthwise_backward(
                    q + 2 * C, taps, dout, dq + 2 * C, dtaps, first, MAIN + tl.arange(0, TAIL),
                    C, D, PREFIX, GH, GW, CHUNK, 4 * TAP_BLOCK,
                )  # fmt: skip
    if LAST == UNPOOL:
        grid_kernels.pool_backward(
            dcontrast + pair, dq, first, C, D, MAIN, PREFIX, GH, GW, PH, PW, SPAN_Y, SPAN_X, CHUNK, BLOCK
        )
