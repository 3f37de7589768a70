"""Visual-Contrast Attention (Pu et al., arXiv 2511.00833) and its ablations.

N tokens lie on a grid. In one head of size d, in block l, q, k and v are (N, d), and a prime is a transpose:

    p        = q, average-pooled over the grid to n cells             (n, d)
    t+, t-   = p + e+, p + e-    with learned embeddings e+ and e-    (n, d) each

    Stage I, in which the contrast tokens read the image:
    u        = norm(softmax(t+ k' / sqrt d) v - lambda softmax(t- k' / sqrt d) v)      (n, d)

    Stage II, in which the image reads that summary:
    [A+, A-] = softmax(q [t+; t-]' / sqrt d)                          (N, n) each
    o        = norm((A+ - lambda A-) u)                               (N, d)

Each stage has its own learned vectors a1, b1, a2 and b2, and its own gain:

    lambda   = exp(a1 . b1) - exp(a2 . b2) + lambda0,    lambda0 = 0.8 - 0.6 exp(-0.3 l)
    norm(z)  = (1 - lambda0) gain z / sqrt(mean(z^2) + 1e-5)

The output is proj(o + local(v)) over all heads, where local is a 3 x 3 depthwise convolution. No token attends to
every other, so the cost is linear in N.

In the code, heads are (batch, heads, tokens, head size). This is the plain form, which the kernels are tested against.
"""

import math
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import field_validator, model_validator
from torch import Tensor, nn

from vca_gen.attention.backend import HasKernels
from vca_gen.attention.kernels.tiles import VCA_TILES
from vca_gen.attention.kernels.vca_fused import HEAD_SIZES, MOST_CELLS, fused_vca
from vca_gen.attention.mixer import (
    Grid,
    PositionalMixer,
    average_pool,
    convolve_tokens,
    depthwise_conv,
    from_grid,
    join_heads,
    pool_tokens,
    rms_norm,
    split_heads,
    to_grid,
)
from vca_gen.attention.points import cell_means, cells_of, real_points
from vca_gen.attention.registry import Site, create_attention, register_attention
from vca_gen.attention.rotary import rotated
from vca_gen.runtime.devices import at_least_fp32, device_for_statistics
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings, Sides
from vca_gen.runtime.settings.limits import MOST_POOL_CELLS


class Contrast(nn.Module):
    """The learned lambda that weights a subtracted attention map, and the gain of the RMS norm that follows."""

    initial_lambda: Tensor

    def __init__(self, lambda_size: int, gain_size: int, depth: int) -> None:
        super().__init__()
        self.lambda_vectors = nn.Parameter(0.1 * torch.randn(4, lambda_size))
        self.gain = nn.Parameter(torch.ones(gain_size))
        # As a Python float it would make every block compile anew.
        self.register_buffer("initial_lambda", torch.tensor(0.8 - 0.6 * math.exp(-0.3 * depth)), persistent=False)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Lambda, a scalar, and the norm's multiplier, gain * (1 - initial lambda), of shape (gain_size,)."""
        a1, b1, a2, b2 = at_least_fp32(self.lambda_vectors)
        lam = (a1 * b1).sum().exp() - (a2 * b2).sum().exp() + self.initial_lambda
        return lam, at_least_fp32(self.gain) * (1 - self.initial_lambda)


def _norm_heads(heads: Tensor, gain: Tensor) -> Tensor:
    """An RMS norm of each head, in attention's token-major layout. In the other, compiled loops are far slower."""
    return rms_norm(heads.transpose(-3, -2), gain).transpose(-3, -2)


def _subtracts_maps(heads: Tensor) -> bool:
    """Whether to form both attention maps and subtract them before a single product with the values.

    That takes two thirds of the arithmetic of fused attention, which is what counts on a CPU once the passes over the
    maps are fused. On a GPU the maps' trip through memory would cost more.
    """
    return torch.compiler.is_compiling() and heads.device.type == "cpu" and heads.dtype == torch.float32


def summarise(
    contrast: Tensor, k: Tensor, v: Tensor, lam: Tensor, gain: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    """Stage I: the contrast tokens attend to k and v, giving a summary of shape (batch, heads, n, head size).

    `contrast` holds the n positive tokens and then the n negative ones.
    """
    if mask is None and _subtracts_maps(v):
        positive, negative = (contrast * scale @ k.mT).softmax(-1).chunk(2, dim=-2)
        return rms_norm((positive - lam * negative) @ v, gain)
    read = F.scaled_dot_product_attention(contrast, k, v, mask, scale=scale)
    positive, negative = at_least_fp32(read).chunk(2, dim=-2)
    return _norm_heads(positive - lam * negative, gain).to(v.dtype)


def read_out(
    q: Tensor, contrast: Tensor, summary: Tensor, lam: Tensor, gain: Tensor, scale: float, joint: bool
) -> Tensor:
    """Stage II: the queries attend to the contrast tokens and read the summary, giving an output in q's shape."""
    if _subtracts_maps(q):
        logits = q @ (contrast * scale).mT
        maps = logits.softmax(-1).chunk(2, dim=-1) if joint else [half.softmax(-1) for half in logits.chunk(2, dim=-1)]
        return rms_norm((maps[0] - lam * maps[1]) @ summary, gain)
    if joint:
        values = torch.cat([summary, (-lam * at_least_fp32(summary)).to(summary.dtype)], dim=-2)
        mixed = F.scaled_dot_product_attention(q, contrast, values, scale=scale)
    else:
        positive, negative = (
            at_least_fp32(F.scaled_dot_product_attention(q, keys, summary, scale=scale))
            for keys in contrast.chunk(2, dim=-2)
        )
        mixed = positive - lam * negative
    return _norm_heads(mixed, gain).to(q.dtype)


Stream = Literal["pool+embedding", "pool", "embedding"]


class VCAOptions(Settings):
    """The options of Visual-Contrast Attention, including its ablations."""

    pool: Sides | None = None
    """The grid of contrast tokens. By default half the token grid's side, rounded up, and at most 8."""
    joint: bool = True
    """One Stage II softmax over both streams, rather than one over each."""
    half_scale: bool = False
    """Scale Stage II by 1/sqrt(d/2) rather than 1/sqrt(d)."""
    local: bool = True
    """Add a depthwise convolution of V."""
    generator: Literal["avg", "max", "conv"] = "avg"
    """How q becomes the pooled content."""
    stages: Literal["both", "first", "second"] = "both"
    """Which stages subtract a negative map."""
    positive: Stream = "pool+embedding"
    """What the positive tokens are made of."""
    negative: Stream = "pool+embedding"
    """What the negative tokens are made of."""
    differential: bool = False
    """No embeddings: the two streams are the two halves of each head, each with its own softmax."""

    @field_validator("pool")
    @classmethod
    def _two_or_three_sides(cls, pool: Grid | None) -> Grid | None:
        if pool is None:
            return None
        if not 1 <= len(pool) <= 3:
            raise ValueError("give one side for a square, two for an image or three for a volume")
        if len(pool) == 1:
            pool = pool * 2
        if math.prod(pool) > MOST_POOL_CELLS:
            raise ValueError(f"the limit is {MOST_POOL_CELLS:,} cells")
        return pool

    @model_validator(mode="after")
    def _differential_stands_alone(self) -> Self:
        if self.differential and {"stages", "positive", "negative"} & set(self.off_default(VCAOptions)):
            raise ValueError("differential has its own streams in both stages: leave stages, positive and negative out")
        return self


def default_pool(grid: Grid) -> Grid:
    return tuple(min(8, (side + 1) // 2) for side in grid)


class VisualContrastAttention(PositionalMixer, HasKernels):
    """Visual-Contrast Attention, from (batch, tokens, width) to the same shape.

    Call it as `layer(tokens, grid)`. Tokens beyond the grid's count are a prefix, such as a class token.

    A point set goes in as `layer(tokens, coordinates=, mask=)`, where the mask is false at padding.

    Args:
        dim: The width of a token.
        num_heads: The number of heads.
        pool: The grid of contrast tokens. One of three sides takes volumes.
        depth: The block's index from 0, which sets lambda's first value.
        **options: The other fields of `VCAOptions`, such as `local` and `joint`.
    """

    kernel_name, tile_choices = "VCA", tuple(VCA_TILES)

    def __init__(self, dim: int, num_heads: int, pool: Grid | int = (8, 8), depth: int = 0, **options: Any) -> None:
        super().__init__(dim, num_heads)
        chosen = VCAOptions.parse({"pool": pool, **options})
        self.pool: Grid = chosen.pool or (8, 8)
        self.generator, self.differential = chosen.generator, chosen.differential
        self.streams = ("pool", "pool") if chosen.differential else (chosen.positive, chosen.negative)
        self.joint = chosen.joint and not chosen.differential
        self.stage1_scale = (self.head_dim / (2 if chosen.differential else 1)) ** -0.5
        self.stage2_scale = (self.head_dim / (2 if chosen.differential or chosen.half_scale else 1)) ** -0.5

        embedded = sum("embedding" in stream for stream in self.streams)
        self.embedding = nn.Parameter(torch.randn(embedded, math.prod(self.pool), dim)) if embedded else None
        self.stage1 = Contrast(self.head_dim, self.head_dim, depth) if chosen.stages != "second" else None
        self.stage2 = Contrast(self.head_dim, self.head_dim, depth) if chosen.stages != "first" else None
        self.local = depthwise_conv(dim, axes=len(self.pool)) if chosen.local else None
        dense_conv = nn.Conv2d if len(self.pool) == 2 else nn.Conv3d
        self.reduce = dense_conv(dim, dim, 3, stride=2, padding=1) if chosen.generator == "conv" else nn.Identity()

    def why_not_covered(self) -> str | None:
        if self.generator != "avg" or self.streams != ("pool+embedding",) * 2 or None in (self.stage1, self.stage2):
            return "the kernels do not cover the ablations"
        if len(self.pool) != 2 or self.pool[0] * self.pool[1] > MOST_CELLS:
            return f"the kernels cover 2-D pools of up to {MOST_CELLS} cells"
        return None if self.head_dim in HEAD_SIZES else "the kernels cover head sizes 32, 64 and 72"

    def forward(
        self, tokens: Tensor, grid: Grid | None = None, positions: Tensor | None = None, *,
        coordinates: Tensor | None = None, mask: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if grid is not None and coordinates is None and mask is None:
            return super().forward(tokens, grid, positions)
        if coordinates is None or grid is not None or positions is not None:
            raise UserError("VCA takes either a grid, or coordinates with an optional mask.")
        if self.local is not None or self.generator != "avg":
            raise UserError("Points have no grid to convolve. Build this layer with local=False and average pooling.")
        real, count = real_points(tokens, coordinates, mask), math.prod(self.pool)
        qkv = self.normed(self.qkv(tokens.where(real[..., None], 0)))
        pooled = cell_means(qkv[..., : self.dim], cells_of(coordinates, real, count), count)
        mixed = self._both_stages(self.heads(qkv), pooled, mask=None if mask is None else mask[:, None, None])
        return self.proj(mixed).where(real[..., None], 0)

    def mix(self, qkv: Tensor, grid: Grid, positions: Tensor | None = None) -> Tensor:
        prefix = qkv.shape[1] - math.prod(grid)
        if len(grid) != len(self.pool) or prefix < 0:
            raise UserError(f"The grid {grid} does not fit {qkv.shape[1]} tokens and the pool {self.pool}.")
        if self.why_plain(qkv.device, qkv.dtype):
            return self._mix_plainly(qkv, grid, positions)
        assert self.stage1 is not None and self.stage2 is not None and self.embedding is not None
        lams, gains = (torch.stack(pair) for pair in zip(self.stage1(), self.stage2(), strict=True))
        local: Any = None if self.local is None else (self.local.weight, self.local.bias)
        options = self.num_heads, grid, self.pool, self.stage2_scale, self.joint, self.tiles
        if positions is None:
            return fused_vca(qkv, self.embedding, lams, gains, local, *options)
        contrast = self._contrast_tokens(self._pooled(qkv[..., : self.dim], grid), grid, positions)
        return fused_vca(
            self.turned(qkv, positions), join_heads(contrast).unflatten(1, (2, -1)), lams, gains, local, *options
        )

    def _pooled(self, queries: Tensor, grid: Grid) -> Tensor:
        image = self.reduce(to_grid(queries, grid))
        if self.generator == "max":
            largest = F.adaptive_max_pool2d if len(grid) == 2 else F.adaptive_max_pool3d
            return from_grid(largest(image.to(device_for_statistics(image.device)), self.pool).to(image.device))
        return from_grid(average_pool(image, self.pool))

    def _contrast_tokens(self, pooled: Tensor, grid: Grid = (), positions: Tensor | None = None) -> Tensor:
        """The contrast tokens, t+ and then t-, as (batch, heads, 2 x cells, head size).

        Rotary positions are applied after pooling, since pooling rotated queries would mix their phases.
        """
        streams, row = [], 0
        for stream in self.streams:
            tokens = pooled if "pool" in stream else torch.zeros_like(pooled)
            if self.embedding is not None and "embedding" in stream:
                tokens = (tokens + self.embedding[row]).to(pooled.dtype)
                row += 1
            streams.append(split_heads(self._at_centres(tokens, grid, positions), self.num_heads))
        if self.differential:
            first_half = torch.arange(self.head_dim, device=pooled.device) < self.head_dim // 2
            streams = [streams[0] * first_half, streams[1] * ~first_half]
        return torch.cat(streams, dim=-2)

    def _at_centres(self, cells: Tensor, grid: Grid, positions: Tensor | None) -> Tensor:
        return cells if positions is None else rotated(cells, pool_tokens(positions, grid, self.pool), self.num_heads)

    def _mix_plainly(self, qkv: Tensor, grid: Grid, positions: Tensor | None = None) -> Tensor:
        # One split serves every use, so that the backward pass joins three gradients once and pads none with zeros.
        queries, _, values = parts = qkv.chunk(3, dim=-1)
        q, k, v = (split_heads(part, self.num_heads) for part in parts)
        if positions is not None:
            q, k = (split_heads(rotated(part, positions, self.num_heads), self.num_heads) for part in parts[:2])
        mixed = self._both_stages([q, k, v], self._pooled(queries, grid), grid, positions)
        return mixed if self.local is None else mixed + convolve_tokens(self.local, values, grid)

    def _both_stages(
        self, qkv: list[Tensor], pooled: Tensor, grid: Grid = (), positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        q, k, v = qkv
        contrast = self._contrast_tokens(pooled, grid, positions)
        if self.stage1 is None:
            pooled = self._at_centres(pooled, grid, positions)
            summary = F.scaled_dot_product_attention(split_heads(pooled, self.num_heads), k, v, mask)
        else:
            lam, gain = self.stage1()
            summary = summarise(contrast, k, v, lam, gain, self.stage1_scale, mask)
        if self.stage2 is None:
            heads = F.scaled_dot_product_attention(q, contrast.chunk(2, dim=-2)[0], summary, scale=self.stage2_scale)
        else:
            lam, gain = self.stage2()
            heads = read_out(q, contrast, summary, lam, gain, self.stage2_scale, self.joint)
        return join_heads(heads)

    def stage1_maps(self, tokens: Tensor, grid: Grid, positions: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """A+, A- and A+ - lambda A- of Stage I, each (batch, heads, cells, tokens)."""
        if self.stage1 is None:
            raise UserError("This VCA layer has no contrast in Stage I, so it has no maps to draw.")
        qkv = self.normed(self.qkv(tokens))
        contrast = self._contrast_tokens(self._pooled(qkv[..., : self.dim], grid), grid, positions)
        logits = contrast @ self.heads(self.turned(qkv, positions))[1].mT * self.stage1_scale
        positive, negative = logits.softmax(-1).chunk(2, dim=-2)
        return positive, negative, positive - self.stage1()[0] * negative

    def multiply_adds(self, grid: Grid) -> int:
        """The multiply-adds for one image, by VCA's definition.

        That subtracts Stage II's maps before their one product with the summary.
        """
        tokens = math.prod(grid)
        # Counted in products of tokens x cells x width. A stage without contrast has one for logits and one for values.
        logits = 1 if self.differential else 2
        first = 2 if self.stage1 is None else logits + 2
        second = 2 if self.stage2 is None else logits + 1
        total = tokens * self.dim * (4 * self.dim + (first + second) * math.prod(self.pool))
        taps = 3 ** len(grid)
        if self.local is not None:
            total += tokens * self.dim * taps
        if self.generator == "conv":
            total += taps * self.dim**2 * math.prod((side + 1) // 2 for side in grid)
        return total


@register_attention("vca", VCAOptions)
def _build(site: Site, options: VCAOptions) -> VisualContrastAttention:
    pool = options.pool or default_pool(site.stretched_from or site.grid)
    if len(pool) != len(site.grid):
        raise UserError(f"The pool {pool} needs as many sides as the token grid {site.grid}.")
    return VisualContrastAttention(
        site.dim, site.num_heads, pool, site.block_index, **options.model_dump(exclude={"pool"})
    )


@torch.no_grad()
def with_projections(site: Site, inputs: list[Any], output: Any, options: dict[str, Any]) -> VisualContrastAttention:
    """A new layer with copies of trained linear layers: those that make q, k and v, in order, and the output's."""
    vca: Any = create_attention("vca", site, options)
    vca.to(output.weight.device, output.weight.dtype)
    for ours, theirs in ((vca.qkv, inputs), (vca.proj, [output])):
        ours.weight.copy_(torch.cat([layer.weight for layer in theirs]))
        biases = [torch.zeros_like(layer.weight[:, 0]) if layer.bias is None else layer.bias for layer in theirs]
        ours.bias.copy_(torch.cat(biases))
    return vca
