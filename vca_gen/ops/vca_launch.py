"""Sizes and launches VCA's kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vca_gen.ops import vca_backward_kernels as backward_kernels
from vca_gen.ops import vca_forward_kernels as forward_kernels

# Chosen by the compiler's register and spill counts for sm_90, and not yet timed on a GPU. They are fixed because
# autotuning costs minutes and makes runs differ.
TILES: dict[str, dict[str, int]] = {
    "pool_forward": {"BLOCK": 8, "CHANNELS": 128, "num_warps": 4},
    "stage1_forward": {"BLOCK": 64, "num_warps": 4, "num_stages": 3},
    "stage2_forward": {"BLOCK": 64, "num_warps": 4},
    "stage2_backward": {"BLOCK": 64, "STAGES": 2, "num_warps": 4},
    "stage1_backward": {"BLOCK": 64, "num_warps": 4, "num_stages": 2},
    "pool_backward": {"BLOCK": 16, "CHANNELS": 128, "num_warps": 4},
    "depthwise_backward": {"BLOCK": 8, "CHANNELS": 64, "num_warps": 4},
}
_ENOUGH_PROGRAMS = 700
_SHORTEST_CHUNK = 256


def _widest_window(source: int, target: int) -> int:
    """The most cells of `source` that one cell of `target` overlaps."""
    return max(cdiv((cell + 1) * source, target) - cell * source // target for cell in range(target))


@dataclass(frozen=True)
class Problem:
    qkv: Tensor
    heads: int
    grid: list[int]
    pool: list[int]

    @property
    def batch(self) -> int:
        return self.qkv.shape[0]

    @property
    def tokens(self) -> int:
        return self.qkv.shape[1]

    @property
    def width(self) -> int:
        return self.qkv.shape[2] // 3

    @property
    def cells(self) -> int:
        return self.pool[0] * self.pool[1]

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.qkv.new_empty(self.batch, *shape, dtype=dtype)

    def head_sizes(self) -> dict[str, int]:
        size = self.width // self.heads
        padded = max(16, next_power_of_2(self.cells))
        return {
            "HEADS": self.heads,
            "D": size,
            "MAIN": 1 << size.bit_length() - 1,
            "CELLS": self.cells,
            "PADDED": padded,
        }

    def chunk(self, programs_per_chunk: int, block: int) -> int:
        """Tokens for one program: all of them, unless that would leave the GPU short of programs."""
        chunks = min(cdiv(_ENOUGH_PROGRAMS, programs_per_chunk), cdiv(self.tokens, _SHORTEST_CHUNK))
        return cdiv(self.tokens, next_power_of_2(chunks) * block) * block

    def pool_launch(self, kernel: Any, tiles: dict[str, int], source: list[int], target: list[int], *args: Any) -> None:
        programs = cdiv(target[0] * target[1], tiles["BLOCK"]) * cdiv(self.width, tiles["CHANNELS"])
        spans = map(_widest_window, source, target)
        kernel[programs, self.batch](*args, self.width, *self.grid, *self.pool, *spans, **tiles)


def forward(
    problem: Problem, embedding: Tensor, lams: Tensor, gains: Tensor, taps: Tensor | None, scale: float, joint: bool
) -> list[Tensor]:
    """The output, and then what the backward pass needs."""
    qkv, batch, heads, sizes = problem.qkv, problem.batch, problem.heads, problem.head_sizes()
    out = problem.new(problem.tokens, problem.width)
    contrast, parts = (problem.new(2, problem.cells, problem.width) for _ in range(2))
    summary = problem.new(problem.cells, problem.width)
    log_sums = problem.new(heads, 2, problem.cells, dtype=torch.float32)

    problem.pool_launch(
        forward_kernels.pool_forward, TILES["pool_forward"], problem.grid, problem.pool, qkv, embedding, contrast
    )
    forward_kernels.stage1_forward[(batch * heads,)](
        qkv, contrast, lams, gains, summary, parts, log_sums, problem.tokens, **sizes, **TILES["stage1_forward"]
    )
    tiles = TILES["stage2_forward"]
    forward_kernels.stage2_forward[heads * cdiv(problem.tokens, tiles["BLOCK"]), batch](
        qkv, contrast, summary, lams[1:], gains[1], taps, out, *problem.grid,
        SCALE=scale, JOINT=joint, LOCAL=taps is not None, **sizes, **tiles,
    )  # fmt: skip
    return [out, contrast, summary, parts, log_sums]


def _sum_chunks(shares: Tensor) -> Tensor:
    return shares[:, 0] if shares.shape[1] == 1 else shares.sum(1)


def backward(
    problem: Problem, saved: list[Tensor], dout: Tensor, lams: Tensor, gains: Tensor, taps: Tensor | None,
    scale: float, joint: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradient of qkv, and then each image's share of the embedding's, each stage's and the taps'."""
    contrast, summary, parts, log_sums = saved
    qkv, batch, heads, width, sizes = problem.qkv, problem.batch, problem.heads, problem.width, problem.head_sizes()
    chunk = problem.chunk(batch * heads, max(TILES["stage1_backward"]["BLOCK"], TILES["stage2_backward"]["BLOCK"]))
    chunks = cdiv(problem.tokens, chunk)
    dqkv = torch.empty_like(qkv)
    dcontrast, dsummary = problem.new(chunks, 2, problem.cells, width), problem.new(chunks, problem.cells, width)
    dstage1 = problem.new(heads, sizes["D"] + 1, dtype=torch.float32)
    dstage2 = problem.new(chunks, heads, sizes["D"] + 1, dtype=torch.float32)

    backward_kernels.stage2_backward[heads * chunks, batch](
        qkv, contrast, summary, lams[1:], gains[1], dout, dqkv, dcontrast, dsummary, dstage2, problem.tokens,
        SCALE=scale, JOINT=joint, CHUNK=chunk, **sizes, **TILES["stage2_backward"],
    )  # fmt: skip
    backward_kernels.stage1_backward[heads * chunks, batch](
        qkv, contrast, parts, log_sums, lams, gains, _sum_chunks(dsummary), dqkv, dcontrast, dstage1, problem.tokens,
        CHUNK=chunk, **sizes, **TILES["stage1_backward"],
    )  # fmt: skip
    dcontrast = _sum_chunks(dcontrast)
    problem.pool_launch(
        backward_kernels.pool_backward, TILES["pool_backward"], problem.pool, problem.grid, dcontrast, dqkv
    )
    gradients = [dqkv, dcontrast, dstage1, _sum_chunks(dstage2)]
    if taps is not None:
        tiles = TILES["depthwise_backward"]
        strips = cdiv(width, tiles["CHANNELS"])
        chunk = problem.chunk(batch * strips, tiles["BLOCK"])
        dtaps = problem.new(cdiv(problem.tokens, chunk), 10, width, dtype=torch.float32)
        backward_kernels.depthwise_backward[strips * dtaps.shape[1], batch](
            qkv, taps, dout, dqkv, dtaps, width, *problem.grid, chunk, **tiles
        )
        gradients.append(_sum_chunks(dtaps))
    return gradients
