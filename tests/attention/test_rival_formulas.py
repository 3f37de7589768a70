"""Each rival against its formula, written out for one image and one head at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import randomised, relative_error
from test_vca import pool_by_hand, taps_by_hand

from vca_gen import Site
from vca_gen.attention.registry import create_attention
from vca_gen.models.cost import parameter_count

C, H, D, GRID, N, DEPTH = 24, 4, 6, (6, 5), 30, 3


def by_head(layer, x, formula, size=D):
    q, k, v = layer.qkv(x).chunk(3, dim=1)
    parts = [slice(start, start + size) for start in range(0, C, size)]
    return torch.cat([formula(head, q[:, at], k[:, at], v[:, at]) for head, at in enumerate(parts)], dim=1)


def unit(rows):
    return rows / rows.norm(dim=1, keepdim=True)


def attend(q, k, v, bias=0):
    return (q @ k.T / q.shape[1] ** 0.5 + bias).softmax(1) @ v


def depthwise(conv, tokens, grid=GRID):
    return taps_by_hand(tokens.reshape(*grid, -1), conv.weight, conv.bias)


def softmax(layer, x, local=False):
    mixed = by_head(layer, x, lambda _, q, k, v: attend(q, k, v))
    return layer.proj(mixed + (depthwise(layer.local, layer.qkv(x)[:, 2 * C :]) if local else 0))


def hydra(layer, x):
    return layer.proj(by_head(layer, x, lambda _, q, k, v: unit(q) * sum(unit(k) * v), size=C))


def efficient(layer, x):
    return layer.proj(by_head(layer, x, lambda _, q, k, v: (q.softmax(1) @ k.softmax(0).T) @ v))


def linear_angular(layer, x, sparse=False):
    def head(index, q, k, v):
        u = 0.5 * v + (unit(q) @ unit(k).T) @ v / math.pi
        full = (q @ k.T / D**0.5).softmax(1)
        u = u + sparse * torch.where(full > 0.02, full, 0) @ v
        taps = layer.local.weight[index].flatten()
        near = [sum(taps[t + 4] * v[i + t] for t in range(-4, 5) if 0 <= i + t < N) for i in range(N)]
        return unit(u) + torch.stack(near)

    return layer.proj(by_head(layer, x, head))


def focused_linear(layer, x):
    def focus(rows):
        r = (rows.relu() + 1e-6) / F.softplus(layer.temperature)
        return r.norm(dim=1, keepdim=True) * unit(r**3)

    q, k, v = layer.qkv(x).chunk(3, dim=1)
    heads = []
    for fq, fk, values in zip(
        *(each.split(D, 1) for each in (focus(q), focus(k + layer.key_positions), v)), strict=True
    ):
        weights = fq @ fk.T / N
        near = layer.local(values.T.reshape(D, *GRID)).flatten(1).T
        heads.append(weights @ values / (weights.sum(1, keepdim=True) + 1e-6) + near)
    return layer.proj(torch.cat(heads, dim=1))


def differential(layer, x, halve_heads=True):
    r, start = D if halve_heads else D // 2, 0.8 - 0.6 * math.exp(-0.3 * DEPTH)
    a1, b1, a2, b2 = layer.contrast.lambda_vectors

    def head(_, q, k, v):
        z = attend(q[:, :r], k[:, :r], v) - (torch.exp(a1 @ b1) - torch.exp(a2 @ b2) + start) * attend(
            q[:, r:], k[:, r:], v
        )
        return (1 - start) * F.rms_norm(z, [2 * r], layer.contrast.gain, 1e-5)

    return layer.proj(by_head(layer, x, head, size=2 * r))


def agent(layer, x, side):
    def bias(table, head):
        coarse = F.interpolate(table.coarse[head][None], GRID, mode="bilinear", align_corners=False)[0]
        cells = [(y, x) for y in range(GRID[0]) for x in range(GRID[1])]
        return torch.stack(
            [coarse[:, y, x] + table.rows[head, :, y, 0] + table.columns[head, :, 0, x] for y, x in cells], 1
        )

    def head(index, q, k, v):
        agents = pool_by_hand(q.view(*GRID, D), (side, side), largest=False)
        return attend(q, agents, attend(agents, k, v, bias(layer.gather_bias, index)), bias(layer.spread_bias, index).T)

    return layer.proj(by_head(layer, x, head) + depthwise(layer.local, layer.qkv(x)[:, 2 * C :]))


def ei(layer, x, concepts, inner="softmax"):
    level = total = x + depthwise(layer.pooling.first, x)
    grid = GRID
    for down, up in zip(layer.pooling.down, layer.pooling.up, strict=True):
        image, grid = level.reshape(*grid, C), (grid[0] // 2, grid[1] // 2)
        level = image[: 2 * grid[0], : 2 * grid[1]].reshape(grid[0], 2, grid[1], 2, C).amax((1, 3)).flatten(0, 1)
        level = level + depthwise(down, level, grid)
        nearest = [
            y * grid[0] // GRID[0] * grid[1] + x * grid[1] // GRID[1] for y in range(GRID[0]) for x in range(GRID[1])
        ]
        total = total + depthwise(up, level[nearest])
    assert grid == (1, 1)
    normed, cat = F.layer_norm(total, [C], eps=1e-6), layer.concepts
    placed = normed + depthwise(cat.position, normed)
    scores = placed @ cat.assign.weight.T
    flow = scores.softmax(1) @ cat.transform(scores.softmax(0).T @ placed)
    return FORMULAS[inner](layer.inner, normed + F.gelu(flow) @ cat.back_weight.T + cat.back_bias)


def cola(layer, x, window, global_tokens):
    condensed = (x @ layer.condense.weight.T).softmax(0).T @ x if global_tokens else x[:0]
    home = torch.tensor([(y // window) * 100 + x // window for y in range(GRID[0]) for x in range(GRID[1])])
    seen = F.pad(home[:, None] == home, (0, global_tokens), value=True)
    bias = torch.where(seen, 0, -torch.inf)
    return layer.proj(by_head(layer, torch.cat([x, condensed]), lambda _, q, k, v: attend(q[:N], k, v, bias)))


def gmm(layer, x, side, iterations=2):
    heads = []
    for head, (z, v) in enumerate(
        zip(*(part.split(D, 1) for part in layer.features_and_values(x).chunk(2, 1)), strict=True)
    ):
        a, b = layer.moment_weight[:, head].flatten()
        w = 2 * torch.sigmoid(layer.position_weight[head, :, 0] + a * z.mean(1) + b * z.var(1, correction=0))[:, None]
        mean = pool_by_hand(z.view(*GRID, D), (side, side), largest=False)
        variance, prior = torch.ones_like(mean), torch.full([side**2], side**-2.0)
        for _ in range(iterations + 1):
            likelihood = torch.distributions.Normal(mean, variance.sqrt()).log_prob(z[:, None]).sum(2)
            responsibility = (prior.log() + likelihood).softmax(1)
            mass = (w * responsibility).sum(0) + 1e-6
            membership = w * responsibility / mass
            mean, prior = membership.T @ z, mass / mass.sum()
            variance = (membership.T @ z**2 - mean**2).clamp(min=0) + 1e-2
        heads.append(responsibility @ membership.T @ v)
    return layer.proj(torch.cat(heads, dim=1))


FORMULAS = {
    f.__name__: f
    for f in (softmax, hydra, efficient, linear_angular, focused_linear, differential, agent, ei, cola, gmm)
}
PROJECTIONS = 4 * C * C + 4 * C


@pytest.mark.parametrize(
    ("name", "options", "extra_parameters"),
    [
        ("softmax", {}, 0),
        ("softmax", {"local": True}, 10 * C),
        ("hydra", {}, 0),
        ("efficient", {}, 0),
        ("linear_angular", {}, 9 * H),
        ("linear_angular", {"sparse": True}, 9 * H),
        ("focused_linear", {}, N * C + C + 26 * D),
        ("differential", {}, 6 * D),
        ("differential", {"halve_heads": False}, 3 * D),
        ("agent", {"side": 3}, 10 * C + 2 * H * 9 * (49 + 6 + 5)),
        ("ei", {"concepts": 7}, 10 * C * 5 + 10 * C + 7 * C + 2 * C * C + 2 * C),
        ("ei", {"concepts": 7, "inner": "hydra"}, 10 * C * 5 + 10 * C + 7 * C + 2 * C * C + 2 * C),
        ("cola", {"window": 4, "global_tokens": 3}, 3 * C),
        ("cola", {"window": 1, "global_tokens": 3}, 3 * C),
        ("cola", {"window": 8, "global_tokens": 0}, 0),
        ("gmm", {"side": 2}, H * (N + 2) - C * C - C),
    ],
)
def test_formula_and_parameter_count(name, options, extra_parameters):
    torch.manual_seed(0)
    layer = (
        randomised(create_attention(name, Site(C, H, GRID, DEPTH), options), spread=0.1).double().requires_grad_(False)
    )
    tokens = torch.randn(2, N, C, dtype=torch.float64)
    expected = torch.stack([FORMULAS[name](layer, x, **options) for x in tokens])
    assert relative_error(layer(tokens, GRID), expected) < 1e-6
    assert parameter_count(layer) == PROJECTIONS + extra_parameters
