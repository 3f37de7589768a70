"""adaLN's gate, residual sum, norm and modulation in one pass over the stream, forward and backward.

The stream is (B, N, C). Gate, shift and scale are (B, C), STRIDE apart from one image to the next. A row is cut into
PIECES tiles of CHANNELS, since widths such as 384 and 1152 are far from a power of two. The norm is a layer norm
where CENTRED, and else an RMS norm.
"""

import triton
import triton.language as tl


@triton.jit
def adaln_forward(
    stream, update, gate, shift, scale, new_stream, modulated,
    N: tl.constexpr, STRIDE: tl.constexpr, GATED: tl.constexpr, NORMED: tl.constexpr, EPS: tl.constexpr,
    CENTRED: tl.constexpr, PIECES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    C: tl.constexpr = PIECES * CHANNELS
    image = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid = tokens < N
    columns = tl.arange(0, CHANNELS)[None, :]
    rows = (image * N + tokens) * C + columns
    per_image = image * STRIDE + tl.zeros_like(tokens) + columns
    pieces = ()
    total = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for piece in tl.static_range(PIECES):
        x = tl.load(stream + rows + piece * CHANNELS, valid, 0.0).to(tl.float32)
        if GATED:
            branch = tl.load(update + rows + piece * CHANNELS, valid, 0.0).to(tl.float32)
            x += tl.load(gate + per_image + piece * CHANNELS).to(tl.float32) * branch
        pieces += (x,)
        total += x
    if GATED:
        for piece in tl.static_range(PIECES):
            tl.store(new_stream + rows + piece * CHANNELS, pieces[piece], valid)
    if NORMED:
        mean, shrink = _moments(pieces, total, PIECES, C, EPS, CENTRED)
        for piece in tl.static_range(PIECES):
            factor = 1.0 + tl.load(scale + per_image + piece * CHANNELS).to(tl.float32)
            y = (pieces[piece] - mean) * shrink * factor + tl.load(shift + per_image + piece * CHANNELS).to(tl.float32)
            tl.store(modulated + rows + piece * CHANNELS, y, valid)


@triton.jit
def _moments(pieces, total, PIECES: tl.constexpr, C: tl.constexpr, EPS: tl.constexpr, CENTRED: tl.constexpr):
    mean = tl.sum(total, 1)[:, None] * (1.0 / C) if CENTRED else 0.0
    squares = tl.zeros_like(total)
    for piece in tl.static_range(PIECES):
        squares += (pieces[piece] - mean) * (pieces[piece] - mean)
    return mean, tl.rsqrt(tl.sum(squares, 1)[:, None] * (1.0 / C) + EPS)


@triton.jit
def adaln_backward(
    new_stream, update, gate, scale, dnew_stream, dmodulated, dstream, dupdate, shares,
    N: tl.constexpr, STRIDE: tl.constexpr, GATED: tl.constexpr, NORMED: tl.constexpr, EPS: tl.constexpr,
    CENTRED: tl.constexpr, PIECES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """`shares` is (B, chunks, 3, C): each chunk's share of the gradients of gate, shift and scale."""
    C: tl.constexpr = PIECES * CHANNELS
    image = tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, CHANNELS)[None, :]
    per_image = image * STRIDE + tl.zeros((BLOCK, 1), tl.int32) + columns
    dgates = ()
    for _ in tl.static_range(PIECES):
        dgates += (tl.zeros((BLOCK, CHANNELS), tl.float32),)
    dshifts, dscales = dgates, dgates
    for start in range(0, CHUNK, BLOCK):
        tokens = tl.program_id(0) * CHUNK + start + tl.arange(0, BLOCK)[:, None]
        valid = tokens < N
        rows = (image * N + tokens) * C + columns
        dxs, xs, dys, branches = (), (), (), ()
        total = tl.zeros((BLOCK, CHANNELS), tl.float32)
        for piece in tl.static_range(PIECES):
            dxs += (tl.load(dnew_stream + rows + piece * CHANNELS, valid, 0.0).to(tl.float32),)
            if GATED:
                branches += (tl.load(update + rows + piece * CHANNELS, valid, 0.0),)
            if NORMED:
                xs += (tl.load(new_stream + rows + piece * CHANNELS, valid, 0.0).to(tl.float32),)
                dys += (tl.load(dmodulated + rows + piece * CHANNELS, valid, 0.0).to(tl.float32),)
                total += xs[piece]
        if NORMED:
            mean, shrink = _moments(xs, total, PIECES, C, EPS, CENTRED)
            along, plain = tl.zeros_like(total), tl.zeros_like(total)
            units, dunits, next_dshifts, next_dscales, through_norm = (), (), (), (), ()
            for piece in tl.static_range(PIECES):
                units += ((xs[piece] - mean) * shrink,)
                dunits += (dys[piece] * (1.0 + tl.load(scale + per_image + piece * CHANNELS).to(tl.float32)),)
                next_dshifts += (dshifts[piece] + dys[piece],)
                next_dscales += (dscales[piece] + dys[piece] * units[piece],)
                along += dunits[piece] * units[piece]
                plain += dunits[piece]
            dshifts, dscales = next_dshifts, next_dscales
            mean_along = tl.sum(along, 1)[:, None] * (1.0 / C)
            mean_plain = tl.sum(plain, 1)[:, None] * (1.0 / C) if CENTRED else 0.0
            for piece in tl.static_range(PIECES):
                through_norm += (dxs[piece] + (dunits[piece] - mean_plain - units[piece] * mean_along) * shrink,)
                tl.store(dstream + rows + piece * CHANNELS, through_norm[piece], valid)
            dxs = through_norm
        if GATED:
            next_dgates = ()
            for piece in tl.static_range(PIECES):
                opening = tl.load(gate + per_image + piece * CHANNELS).to(tl.float32)
                tl.store(dupdate + rows + piece * CHANNELS, dxs[piece] * opening, valid)
                next_dgates += (dgates[piece] + dxs[piece] * branches[piece].to(tl.float32),)
            dgates = next_dgates
    shares += (image * tl.cdiv(N, CHUNK) + tl.program_id(0)) * (3 * C) + tl.arange(0, CHANNELS)
    for piece in tl.static_range(PIECES):
        tl.store(shares + piece * CHANNELS, tl.sum(dgates[piece], 0))
        tl.store(shares + C + piece * CHANNELS, tl.sum(dshifts[piece], 0))
        tl.store(shares + 2 * C + piece * CHANNELS, tl.sum(dscales[piece], 0))
