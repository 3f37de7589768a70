"""Sizes and launches VCA's kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vca_gen.attention.kernels import vca_kernels as kernels
from vca_gen.attention.kernels.tiles import VCATiles

_BLOCK = 64
_ENOUGH_PROGRAMS = 700
_SHORTEST_CHUNK = 256
# Left to itself, ptxas can settle for 32 registers in a large kernel and keep all the rest on the stack.
_OPTIONS = {"BLOCK": _BLOCK, "STAGES": 2, "num_warps": 4, "num_stages": 1, "maxnreg": 255}


def _widest_window(source: int, target: int) -> int:
    """The most cells of `source` that one cell of `target` overlaps."""
    return max(cdiv((cell + 1) * source, target) - cell * source // target for cell in range(target))


@dataclass(frozen=True)
class Problem:
    """One VCA call's input and sizes, from which the kernels' buffers and launch grids follow."""

    qkv: Tensor
    heads: int
    grid: list[int]
    pool: list[int]
    scale: float
    joint: bool
    tiles: VCATiles

    @property
    def tokens(self) -> int:
        return self.qkv.shape[1]

    @property
    def width(self) -> int:
        return self.qkv.shape[2] // 3

    @property
    def cells(self) -> int:
        return self.pool[0] * self.pool[1]

    @property
    def padded_cells(self) -> int:
        return max(16, next_power_of_2(self.cells))

    @property
    def chunk(self) -> int:
        """Tokens for one program: all of them, unless that would leave the GPU short of programs."""
        chunks = min(cdiv(_ENOUGH_PROGRAMS, len(self.qkv) * self.heads), max(1, self.tokens // _SHORTEST_CHUNK))
        return cdiv(self.tokens, next_power_of_2(chunks) * _BLOCK) * _BLOCK

    @property
    def chunks(self) -> int:
        return cdiv(self.tokens, self.chunk)

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.qkv.new_empty(len(self.qkv), *shape, dtype=dtype)

    def launch(self, kernel: Any, tensors: list[Any], first: Any, last: Any, chunk: int, **sizes: int) -> None:
        size, chunks = self.width // self.heads, cdiv(self.tokens, chunk)
        kernel[self.heads * chunks, len(self.qkv)](
            self.qkv, *tensors, first.value, last.value, chunk, chunks, self.heads, size, 1 << size.bit_length() - 1,
            self.tokens - self.grid[0] * self.grid[1], *self.grid, *self.pool, self.padded_cells,
            SCALE=self.scale, JOINT=self.joint, **sizes, **_OPTIONS,
        )  # fmt: skip


def forward(problem: Problem, embedding: Tensor, lams: Tensor, gains: Tensor, taps: Tensor | None) -> list[Tensor]:
    """The output, and then what the backward pass needs."""
    heads, cells, width, chunks = problem.heads, problem.cells, problem.width, problem.chunks
    outputs = [problem.new(*shape, width) for shape in ((problem.tokens,), (2, cells), (cells,), (2, cells))]
    outputs.append(problem.new(heads, 2, cells, dtype=torch.float32))
    # Stage I's result for each chunk stays in fp32, since its two streams are yet to be subtracted.
    pieces = problem.new(chunks if chunks > 1 else 0, 2, cells, width, dtype=torch.float32)
    piece_sums = problem.new(heads, chunks, 2, cells, dtype=torch.float32)
    tensors = [embedding, lams, gains, taps, *outputs, pieces, piece_sums]
    span_y, span_x = map(_widest_window, problem.grid, problem.pool)
    sizes = {"SPAN_Y": span_y, "SPAN_X": span_x, "MY_CELLS": next_power_of_2(cdiv(problem.padded_cells, chunks))}

    phases = [kernels.POOL, kernels.ATTEND]
    if chunks > 1:
        phases.append(kernels.JOIN)
    if embedding.ndim == 4:
        outputs[1].copy_(embedding)
        del phases[0]
    if problem.tiles.joined and chunks == 1:
        problem.launch(kernels.vca_forward, tensors, phases[0], kernels.READ_OUT, problem.chunk, **sizes)
        return outputs
    for phase in phases:
        problem.launch(kernels.vca_forward, tensors, phase, phase, problem.chunk, **sizes)
    problem.launch(kernels.vca_forward, tensors, kernels.READ_OUT, kernels.READ_OUT, _BLOCK, **sizes)
    return outputs


def _sum_chunks(shares: Tensor) -> Tensor:
    return shares[:, 0] if shares.shape[1] == 1 else shares.sum(1)


def backward(
    problem: Problem, saved: list[Tensor], dout: Tensor, lams: Tensor, gains: Tensor, taps: Tensor | None, pooled: bool
) -> list[Tensor]:
    """The gradient of qkv, then each image's share of the gradients of the embedding, the two stages and the taps."""
    heads, cells, width, chunks, tiles = problem.heads, problem.cells, problem.width, problem.chunks, problem.tiles
    dqkv = torch.empty_like(problem.qkv)
    dcontrast, dsummary = problem.new(chunks, 2, cells, width), problem.new(chunks, cells, width)
    dstage1, dstage2, dtaps, row_terms = (
        problem.new(*shape, dtype=torch.float32)
        for shape in (
            (heads, width // heads + 1),
            (chunks, heads, width // heads + 1),
            (chunks, 10, width),
            (heads, 4, problem.tokens),
        )
    )
    span_y, span_x = map(_widest_window, problem.pool, problem.grid)
    # A head size that is not a power of two leaves no registers for a wider block.
    cell_block = tiles.cell_block if (width // heads).bit_count() == 1 else min(32, tiles.cell_block)
    sizes = {"SPAN_Y": span_y, "SPAN_X": span_x, "CELL_BLOCK": cell_block, "TAP_BLOCK": tiles.tap_block}

    def launch(first: Any, last: Any, chunk: int = problem.chunk) -> None:
        tensors = [lams, gains, taps, *saved, dout, dqkv, dcontrast, dsummary, dstage1, dstage2, dtaps, row_terms]
        problem.launch(kernels.vca_backward, tensors, first, last, chunk, **sizes)

    def run(*phases: Any) -> None:
        for first, last in [(phases[0], phases[-1])] if tiles.joined else zip(phases, phases, strict=True):
            launch(first, last)

    if tiles.joined and chunks == 1:
        launch(kernels.BY_TOKEN, kernels.UNPOOL if pooled else kernels.TAPS)
        dcontrast = _sum_chunks(dcontrast)
    else:
        run(kernels.BY_TOKEN, kernels.BY_CELL)
        dsummary = _sum_chunks(dsummary)
        if taps is None:
            run(kernels.SUMMARY)
        else:
            run(kernels.SUMMARY, kernels.TAPS)
        dcontrast = _sum_chunks(dcontrast)
        if pooled:
            launch(kernels.UNPOOL, kernels.UNPOOL, _BLOCK)
    return [dqkv, dcontrast, dstage1, _sum_chunks(dstage2), *([] if taps is None else [_sum_chunks(dtaps)])]
