"""A quick check that a device computes as the CPU does, on a small network of the operations that our models use."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.runtime.errors import first_line
from vca_gen.runtime.seeds import generator_for

_WIDTH, _MOST_ERROR = 16, 1e-3
_SHAPES = ((2, 3, 16, 16), (_WIDTH, 3, 2, 2), (3, _WIDTH), (3 * _WIDTH, _WIDTH), (_WIDTH, 1, 3, 3), (12, _WIDTH, 1, 1))


def _loss_and_gradients(device: torch.device) -> list[Tensor]:
    generator = generator_for("probe")
    tensors = [(0.3 * torch.randn(shape, generator=generator)).to(device).requires_grad_() for shape in _SHAPES]
    images, patches, labels, projection, depthwise, last = tensors
    maps = F.conv2d(images, patches, stride=2).contiguous(memory_format=torch.channels_last)
    maps = maps + F.conv2d(F.silu(maps), depthwise, padding=1, groups=_WIDTH) + F.adaptive_avg_pool2d(maps, 1)
    tokens = maps.flatten(2).mT + F.embedding(torch.arange(2, device=device), labels)[:, None]
    queries, keys, values = F.linear(F.layer_norm(tokens, [_WIDTH]), projection)[:, None].chunk(3, dim=-1)
    mixed = F.scaled_dot_product_attention(F.rms_norm(queries, [_WIDTH]), keys, values)[:, 0]
    output = F.conv2d(F.gelu(mixed, approximate="tanh").mT.unflatten(2, (8, 8)), last)
    loss = (F.pixel_shuffle(output, 2) - images).square().mean()
    return [each.detach().cpu() for each in (loss, *torch.autograd.grad(loss, tensors))]


def why_unlike_the_cpu(device: torch.device) -> str | None:
    """What is wrong with the loss or the gradients there, if anything is."""
    try:
        found = _loss_and_gradients(device)
    except (RuntimeError, TypeError) as error:
        return f"a small network fails ({first_line(error)})"
    pairs = zip(found, _loss_and_gradients(torch.device("cpu")), strict=True)
    if not all((ours - theirs).norm() <= _MOST_ERROR * theirs.norm() for ours, theirs in pairs):
        return "a small network's loss or gradients are not the CPU's"
    return None
