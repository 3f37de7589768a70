"""VCA against its definition, written map by map for one image and one head at a time."""

import math
import random

import pytest
import torch
from helpers import randomised, relative_error

from vca_gen import UserError, VisualContrastAttention
from vca_gen.attention.kernels.depthwise import shifted_sums


def windows(side, cells):
    return [slice(cell * side // cells, math.ceil((cell + 1) * side / cells)) for cell in range(cells)]


def pool_by_hand(image, pool, largest):
    cells = [image]
    for axis, count in enumerate(pool):
        cells = [
            cell[(slice(None),) * axis + (window,)] for cell in cells for window in windows(image.shape[axis], count)
        ]
    return torch.stack([(torch.amax if largest else torch.mean)(cell.flatten(0, -2), 0) for cell in cells])


def taps_by_hand(image, weight, bias):
    padded = torch.nn.functional.pad(image, (0, 0, *[1, 1] * (image.ndim - 1)))
    total = bias.expand_as(image)
    for tap in torch.cartesian_prod(*[torch.arange(3)] * (image.ndim - 1)).tolist():
        shifted = padded[tuple(slice(at, at + side) for at, side in zip(tap, image.shape, strict=False))]
        total = total + shifted * weight[(slice(None), 0, *tap)]
    return total.flatten(0, -2)


def by_definition(layer, x, grid, pool, depth, **options):
    option = {
        "joint": True,
        "local": True,
        "stages": "both",
        "positive": "pool+embedding",
        "negative": "pool+embedding",
    }
    option = (option | options).get
    weights, d, prefix = dict(layer.named_parameters()), layer.head_dim, len(x) - math.prod(grid)
    q, k, v = (x @ weights["qkv.weight"].T + weights["qkv.bias"]).chunk(3, dim=1)
    image = q[prefix:].view(*grid, -1)
    if option("generator") == "conv":
        image = layer.reduce(image.movedim(-1, 0)).movedim(0, -1)
    pooled = pool_by_hand(image, pool, option("generator") == "max")
    embeddings = iter(weights.get("embedding", []))
    plus, minus = (
        pooled
        if option("differential")
        else ("pool" in form) * pooled + (next(embeddings) if "embedding" in form else 0)
        for form in (option("positive"), option("negative"))
    )
    start = 0.8 - 0.6 * math.exp(-0.3 * depth)

    def contrast(stage, positive, negative, values):
        a1, b1, a2, b2 = weights[f"{stage}.lambda_vectors"]
        z = (positive - (torch.exp(a1 @ b1) - torch.exp(a2 @ b2) + start) * negative) @ values
        return (1 - start) * weights[f"{stage}.gain"] * z / (z.square().mean(1, keepdim=True) + 1e-5).sqrt()

    heads = []
    for head in range(layer.num_heads):
        whole = first = second = slice(head * d, (head + 1) * d)
        if option("differential"):
            first, second = slice(head * d, head * d + d // 2), slice(head * d + d // 2, (head + 1) * d)
        size = first.stop - first.start
        maps = [(t[:, part] @ k[:, part].T / size**0.5).softmax(1) for t, part in ((plus, first), (minus, second))]
        u = (pooled[:, whole] @ k[:, whole].T / d**0.5).softmax(1) @ v[:, whole]
        u = u if option("stages") == "second" else contrast("stage1", *maps, v[:, whole])
        scale = (d / 2 if option("half_scale") else size) ** -0.5
        logits = [q[:, part] @ t[:, part].T * scale for t, part in ((plus, first), (minus, second))]
        joint = option("joint") and not option("differential")
        maps = torch.cat(logits, 1).softmax(1).chunk(2, 1) if joint else [each.softmax(1) for each in logits]
        heads.append(logits[0].softmax(1) @ u if option("stages") == "first" else contrast("stage2", *maps, u))
    mixed = torch.cat(heads, dim=1)
    if option("local"):
        mixed[prefix:] += taps_by_hand(v[prefix:].view(*grid, -1), weights["local.weight"], weights["local.bias"])
    return mixed @ weights["proj.weight"].T + weights["proj.bias"]


def check(grid, pool, prefix=0, depth=2, **options):
    torch.manual_seed(0)
    layer = (
        randomised(VisualContrastAttention(24, 2, pool, depth, **options), spread=0.2).double().requires_grad_(False)
    )
    tokens = torch.randn(2, prefix + math.prod(grid), 24, dtype=torch.float64)
    expected = torch.stack([by_definition(layer, x, grid, pool, depth, **options) for x in tokens])
    assert relative_error(layer(tokens, grid=grid), expected) < 1e-6


@pytest.mark.parametrize("seed", range(24))
def test_any_grid_pool_prefix_and_options(seed):
    pick = random.Random(seed)
    axes = 3 if seed % 4 == 0 else 2
    grid, pool = (tuple(pick.randint(1, top) for _ in range(axes)) for top in (7, 5))
    options = {name: pick.random() < 0.5 for name in ("joint", "half_scale", "local")}
    check(grid, pool, pick.randint(0, 2), pick.randint(0, 27), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"stages": "first"},
        {"stages": "second"},
        {"differential": True},
        {"positive": "embedding", "negative": "embedding"},
        {"positive": "pool"},
        {"negative": "pool"},
        {"generator": "max"},
        {"generator": "conv"},
    ],
    ids=str,
)
def test_ablations(options):
    check((6, 5), (2, 3), prefix=1, **options)


def test_a_grid_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match="does not fit 10 tokens"):
        VisualContrastAttention(16, 2)(torch.zeros(1, 10, 16), grid=(4, 4))


def test_a_misspelt_option_is_refused_with_its_nearest():
    with pytest.raises(UserError, match="Did you mean 'local'"):
        VisualContrastAttention(16, 2, locl=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_the_compiled_depthwise_term_has_the_convolution_s_gradients(dtype, tolerance):
    torch.manual_seed(0)
    ours = [torch.randn(2, 8, 4, 5).to(dtype), torch.randn(8, 1, 3, 3), torch.randn(8)]
    exact = [tensor.requires_grad_().detach().double().requires_grad_() for tensor in ours]
    torch.compile(shifted_sums, backend="aot_eager", fullgraph=True)(*ours).square().sum().backward()
    torch.nn.functional.conv2d(*exact, padding=1, groups=8).square().sum().backward()
    assert all(relative_error(mine.grad, other.grad) < tolerance for mine, other in zip(ours, exact, strict=True))
