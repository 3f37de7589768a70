"""Muon (Jordan et al., 2024) for the blocks' hidden matrices, and AdamW for every other parameter."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vca_gen.training.optimizers import AdamW, Optimizer, register_optimizer
from vca_gen.training.recipe import Recipe

_MOMENTUM, _ROUNDS, _COEFFICIENTS = 0.95, 5, (3.4445, -4.7750, 2.0315)
# By name, since a lambda's vectors are a 2-D tensor too, and adaLN's matrix is no hidden layer.
_HIDDEN = re.compile(r"blocks\.\d+\.(attn|mlp)\..*\.weight")
# Layers that are several matrices packed in one. Each is orthogonalised alone.
_PARTS = {"qkv": 3, "w12": 2, "features_and_values": 2}


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of a stack, with its singular values brought near 1 by Newton-Schulz rounds."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else x
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.float()


@register_optimizer("muon")
class Muon(Optimizer):
    def __init__(self, parameters: Mapping[str, nn.Parameter], recipe: Recipe, lr: Tensor) -> None:
        super().__init__(parameters, recipe, lr)
        hidden = {name: each for name, each in parameters.items() if _HIDDEN.fullmatch(name) and each.ndim == 2}
        self._rest = AdamW({name: each for name, each in parameters.items() if name not in hidden}, recipe, lr)
        # Matrices of one shape go through the rounds together.
        self._groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, parameter in hidden.items():
            self._groups[_PARTS.get(name.split(".")[-2], 1), *parameter.shape].append(name)
        self._momenta = {key: lr.new_zeros(len(names), *key[1:]) for key, names in self._groups.items()}

    def state(self) -> dict[str, Tensor]:
        own = (zip(names, self._momenta[key], strict=True) for key, names in self._groups.items())
        return self._rest.state() | {f"{name}.momentum": momentum for group in own for name, momentum in group}

    def step(self, finite: Tensor, divisor: Tensor | None) -> None:
        rate = self.lr * self.recipe.muon_lr_ratio * finite
        for (parts, rows, columns), names in self._groups.items():
            weights: list[Tensor] = [self.parameters[name] for name in names]
            momentum = self._momenta[parts, rows, columns]
            gradients = torch.stack([torch.zeros_like(each) if each.grad is None else each.grad for each in weights])
            gradients = torch.where(finite, gradients if divisor is None else gradients / divisor, 0)
            momentum.lerp_(gradients, (1 - _MOMENTUM) * finite)
            directions = orthogonalised(gradients.lerp_(momentum, _MOMENTUM).view(-1, rows // parts, columns))
            moves = directions.reshape(momentum.shape) * (rate * max(1, rows / parts / columns) ** 0.5)
            if self.recipe.weight_decay:
                torch._foreach_mul_(weights, 1 - rate * self.recipe.weight_decay)
            torch._foreach_sub_(weights, moves.unbind())
        self._rest.step(finite, divisor)
