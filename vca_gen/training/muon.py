"""Muon (Jordan et al., 2024) for the blocks' hidden matrices and the stem's, and AdamW for every other parameter."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from vca_gen.runtime.errors import UserError
from vca_gen.training.optimizers import AdamW, OptimizationConfig, Optimizer, register_optimizer

_MOMENTUM, _ROUNDS, _COEFFICIENTS = 0.95, 5, (3.4445, -4.7750, 2.0315)
# Matched by name, not by shape: a lambda's vectors form a 2-D tensor too, and adaLN's matrix is not a hidden layer.
_HIDDEN = re.compile(r"(network\.)?blocks\.\d+\.(attn|mlp)\..*\.weight")
_OF_THE_STEM = re.compile(r"(encoder|decoder)\.(levels\.\d+\.conv\d|(down|up)\.\d+)\.weight")
# Layers that are several matrices packed in one. Each is orthogonalised alone.
_PARTS = {"qkv": 3, "w12": 2, "features_and_values": 2}


def _rounds_dtype(device: torch.device) -> torch.dtype:
    in_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if in_bf16 else torch.float32


def orthogonalised(matrices: Tensor) -> Tensor:
    """Orthogonalises a (count, rows, columns) stack: Newton-Schulz iterations bring the singular values near 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = (matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(_rounds_dtype(matrices.device))
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.float()


def share_out(stacks: Sequence[Sequence[int]], ranks: int) -> list[list[int]]:
    """For each stack of (count, rows, columns), how many of its matrices each rank orthogonalises. What does not divide
    evenly goes to the ranks with the least work so far, the costliest matrices first."""
    costs = [min(sides) ** 2 * (2 * max(sides) + min(sides)) for _, *sides in stacks]
    shares = [[count // ranks] * ranks for count, *_ in stacks]
    loads = [0] * ranks
    for stack in sorted(range(len(stacks)), key=costs.__getitem__, reverse=True):
        for _ in range(stacks[stack][0] % ranks):
            rank = loads.index(min(loads))
            shares[stack][rank] += 1
            loads[rank] += costs[stack]
    return shares


@dataclass
class _Group:
    """Weights of one shape, which are orthogonalised as one batch."""

    names: list[str]
    momentum: Tensor
    """(weights, rows, columns). A convolution has its channels and two sides in place of the columns."""
    parts: int
    """The matrices that each weight packs along its rows."""
    mine: slice = field(init=False)
    """The matrices that this rank orthogonalises."""
    directions: list[Tensor] = field(init=False)
    """For each rank, the place of its orthogonalised matrices in the shared buffer."""

    def matrices(self, stack: Tensor) -> Tensor:
        return stack.view(len(stack) * self.parts, stack.shape[1] // self.parts, -1)


def hidden_matrices(parameters: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """The parameters that Muon takes."""
    return {
        name: each
        for name, each in parameters.items()
        if (_HIDDEN.fullmatch(name) and each.ndim == 2) or _OF_THE_STEM.fullmatch(name)
    }


class Muon(Optimizer):
    """Muon for the blocks' hidden matrices and AdamW for the rest. Ranks divide the orthogonalisation, but each keeps
    all of the momentum, so a checkpoint does not depend on the number of ranks."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimizationConfig, lr: Tensor) -> None:
        super().__init__(parameters, settings, lr)
        hidden = hidden_matrices(parameters)
        if not hidden:
            raise UserError(
                "--optimizer muon finds no matrix named blocks.N.attn.* or blocks.N.mlp.* in this backbone."
            )
        self._rest = AdamW({name: each for name, each in parameters.items() if name not in hidden}, settings, lr)
        by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, parameter in hidden.items():
            by_shape[_PARTS.get(name.split(".")[-2], 1), *parameter.shape].append(name)
        self._groups = [
            _Group(names, lr.new_zeros(len(names), *shape), parts) for (parts, *shape), names in by_shape.items()
        ]
        self._lay_out(0, 1)
        self._divided = False

    def _lay_out(self, rank: int, count: int) -> Tensor:
        shapes = [group.matrices(group.momentum).shape for group in self._groups]
        shares = share_out(shapes, count)
        sizes = [
            [own[each] * math.prod(shape[1:]) for own, shape in zip(shares, shapes, strict=True)]
            for each in range(count)
        ]
        buffer = self.lr.new_zeros(count, max(map(sum, sizes)), dtype=_rounds_dtype(self.lr.device))
        slots = [row[: sum(own)].split(own) for row, own in zip(buffer, sizes, strict=True)]
        for index, (group, own, shape) in enumerate(zip(self._groups, shares, shapes, strict=True)):
            group.mine = slice(sum(own[:rank]), sum(own[: rank + 1]))
            group.directions = [slots[each][index].view(own[each], *shape[1:]) for each in range(count)]
        self._rank = rank
        return buffer

    def divide_work(self, rank: int, count: int) -> Tensor | None:
        self._divided = True
        return self._lay_out(rank, count)

    def state(self) -> dict[str, Tensor]:
        own = (zip(group.names, group.momentum, strict=True) for group in self._groups)
        return self._rest.state() | {f"{name}.momentum": momentum for group in own for name, momentum in group}

    def compute_share(self, finite: Tensor, divisor: Tensor | None) -> None:
        for group in self._groups:
            weights = [self.parameters[name] for name in group.names]
            gradients = torch.stack([torch.zeros_like(each) if each.grad is None else each.grad for each in weights])
            gradients = torch.where(finite, gradients if divisor is None else gradients / divisor, 0)
            group.momentum.lerp_(gradients, (1 - _MOMENTUM) * finite)
            gradient, momentum = (group.matrices(stack)[group.mine] for stack in (gradients, group.momentum))
            if len(gradient):
                group.directions[self._rank].copy_(orthogonalised(gradient.lerp_(momentum, _MOMENTUM)))

    def step(self, finite: Tensor, divisor: Tensor | None) -> None:
        if not self._divided:
            self.compute_share(finite, divisor)
        rate = self.lr * self.settings.muon_lr_ratio * finite
        for group in self._groups:
            weights: list[Tensor] = [self.parameters[name] for name in group.names]
            _, rows, columns = group.matrices(group.momentum).shape
            directions = torch.cat(group.directions).view_as(group.momentum).float()
            moves = directions.mul_(rate * max(1, rows / columns) ** 0.5)
            if self.settings.weight_decay:
                torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
            torch._foreach_sub_(weights, moves.unbind())
        self._rest.step(finite, divisor)


@register_optimizer("muon")
def _build(parameters: Mapping[str, nn.Parameter], settings: OptimizationConfig, lr: Tensor) -> Optimizer:
    if settings.trainable and not hidden_matrices(parameters):
        return AdamW(parameters, settings, lr)  # It is what Muon gives all that is left.
    return Muon(parameters, settings, lr)
