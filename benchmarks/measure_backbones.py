"""Prints what VCA costs in Swin, PVTv2 and on point sets, and how well each learns scikit-learn's digits.

Run it as `python benchmarks/measure_backbones.py [cost] [points] [learning]`. It needs timm.
"""

import copy
import itertools
import statistics
import sys
import timeit

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from timm.models.swin_transformer import SwinTransformer
from torch import nn

from vca_gen import Site, VisualContrastAttention, swap_attention
from vca_gen.attention.counting import traced_multiply_adds
from vca_gen.attention.registry import create_attention
from vca_gen.models.cost import parameter_count

WIDTH, EPOCHS, BATCHES = 32, 8, 30


def size_of(model):
    count = traced_multiply_adds(copy.deepcopy(model).to("meta").eval(), torch.empty(1, 3, 224, 224, device="meta"))
    return f"{parameter_count(model) / 1e6:.2f} M, {count / 1e9:.3f} G"


def cost():
    for name in ("swin_tiny_patch4_window7_224", "pvt_v2_b0", "pvt_v2_b2"):
        model = timm.create_model(name)
        before = size_of(model)
        pools = {each.dim: each.pool for each in swap_attention(model).modules() if hasattr(each, "stage1")}
        print(f"{name}: {before} become {size_of(model)}, with the pools {list(pools.values())}")


def cost_of_points(layer, count):
    """Seconds forward and backward, and the bytes kept for the backward pass."""
    tokens, coordinates, kept = torch.randn(1, count, layer.dim), torch.rand(1, count, 3), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(tokens, coordinates=coordinates)
    return min(timeit.repeat(lambda: layer(tokens, coordinates=coordinates).sum().backward(), number=1)), sum(
        kept.values()
    )


def points():
    layer = VisualContrastAttention(64, 2, local=False)
    found = {count: cost_of_points(layer, count) for count in (1_000, 10_000, 100_000)}
    for count, (seconds, size) in found.items():
        print(
            f"{count:7,} points: {seconds / found[1000][0]:.1f} times the time, {size / found[1000][1]:.1f} the memory"
        )


class Classifier(nn.Module):
    """Two blocks over a digit's pixels, each given by its place and its ink. As points, blank pixels are padding."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.places = kind, torch.cartesian_prod(*[torch.linspace(-1, 1, 8)] * 2)
        self.embed = nn.Sequential(nn.Linear(3, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.mixers = nn.ModuleList(self.mixer(depth) for depth in range(2))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10))

    def mixer(self, depth):
        if self.kind == "points, vca":
            return VisualContrastAttention(WIDTH, 2, pool=(2, 4), depth=depth, local=False)
        if self.kind == "points, softmax":
            return nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        return create_attention("cswin", Site(WIDTH, 2, (8, 8), depth), {"inner": self.kind.split()[1]})

    def forward(self, images):
        ink, places = images.flatten(1), self.places.expand(len(images), -1, -1)
        real = ink > -1 if self.kind.startswith("points") else torch.ones_like(ink, dtype=torch.bool)
        x = self.embed(torch.cat([3 * places, ink[..., None]], -1))
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            normed = F.layer_norm(x, [WIDTH])
            if self.kind == "points, vca":
                x = x + mixer(normed, coordinates=places, mask=real)
            elif self.kind == "points, softmax":
                x = x + mixer(normed, normed, normed, key_padding_mask=~real, need_weights=False)[0]
            else:
                x = x + mixer(normed, (8, 8))
            x = x + mlp(x)
        return self.head((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))


def build(kind):
    shared = {"in_chans": 1, "num_classes": 10, "num_heads": (1, 2), "drop_path_rate": 0}
    if kind.startswith("swin"):
        model = SwinTransformer(32, embed_dim=WIDTH, depths=(2, 1), window_size=4, mlp_ratio=2, **shared)
    elif kind.startswith("pvt"):
        stages = {"depths": (2, 1), "embed_dims": (WIDTH, 2 * WIDTH), "sr_ratios": (2, 1), "mlp_ratios": (2, 2)}
        model = PyramidVisionTransformerV2(**stages, **shared)
    else:
        return Classifier(kind)
    return nn.Sequential(nn.Upsample(32), swap_attention(model, image_size=32) if kind.endswith("vca") else model)


def accuracy(kind, seed, rate):
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target)
    torch.manual_seed(seed)
    training, held_out = torch.randperm(len(images)).split(1500)
    batches = [batch for _ in range(EPOCHS) for batch in training[torch.randperm(len(training))].chunk(BATCHES)]
    model = build(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return 100 * (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()


def learning(rates=(1e-3, 5e-3)):
    for backbone in ("swin", "pvt", "cswin", "points"):
        for kind, rate in itertools.product((f"{backbone}, softmax", f"{backbone}, vca"), rates):
            found = [accuracy(kind, seed, rate) for seed in range(3)]
            print(f"{kind}, rate {rate}: {statistics.mean(found):.1f} ± {statistics.stdev(found):.1f}%", flush=True)


if __name__ == "__main__":
    for part in (cost, points, learning):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
