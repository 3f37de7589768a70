"""A model in memory, as `Pipeline.from_model` takes it. It may be a subclass, a wrapper, or have hooks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from vca_gen.attention.kernels.linear import OneDnnLinear
from vca_gen.models.building import empty_model
from vca_gen.models.network import Network
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import generator_for
from vca_gen.weights.card import ModelCard
from vca_gen.weights.importers.original import foreign_card


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without DDP's and torch.compile's wrappers, which change no output."""
    while isinstance(model, DistributedDataParallel | DataParallel | torch._dynamo.OptimizedModule):
        model = model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model.module
    return model


def backbone_in(model: nn.Module) -> Network:
    """The model of ours that this one is, or wraps."""
    for module in model.modules():
        if isinstance(module, Network):
            return module
    raise UserError(f"from_model takes a model from create_model or load_model, not a {type(model).__name__}.")


def card_of(backbone: Network, class_names: Sequence[str] | None) -> ModelCard:
    """The card of the file that it came from, or else a guess, with any names that were given for its classes."""
    card = (backbone.card or foreign_card(backbone.config)).replace(step=None)
    if class_names is None:
        return card
    if len(class_names) != (count := backbone.config.num_classes):
        raise UserError(f"The model has {count} classes, and {len(class_names)} names were given.")
    return card.replace(class_names=list(class_names), named_classes=True)


def tensors_of(backbone: Network) -> dict[str, Tensor]:
    """Its weights, for a plain model of its config. Those of a layer that a subclass has replaced are zeros."""
    own, expected = backbone.tensors(), empty_model(backbone.config).tensors()
    return {name: own[name] if name in own else torch.zeros(each.shape) for name, each in expected.items()}


def is_plain(model: nn.Module) -> bool:
    """Whether the model computes just what a new one of its config would with its weights."""
    if not isinstance(model, Network):
        return False

    def layers(of: nn.Module) -> list[tuple[str, type]]:
        return [(name, nn.Linear if type(each) is OneDnnLinear else type(each)) for name, each in of.named_modules()]

    patched = any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in model.modules())
    return not patched and layers(model) == layers(empty_model(model.config))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(each, each.training) for each in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training


class LiveModel(nn.Module):
    """Calls the user's own model in eval mode, on its own device.

    The model is not a submodule, so moving or casting this wrapper leaves it alone.
    """

    def __init__(self, model: nn.Module, backbone: Network) -> None:
        super().__init__()
        self.config, self._held = backbone.config, (model, backbone)

    @property
    def device(self) -> torch.device:
        return self._held[1].device

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, **offered: Any) -> Any:
        model = self._held[0]
        with _evaluating(model):
            return model(x.to(next(model.parameters()).dtype), t, labels, **offered)

    @torch.no_grad()
    def agrees_with(self, other: Network) -> bool:
        """Whether the two give the same output for noise, at several times and labels."""
        config, device = self.config, self.device
        x = torch.randn(4, config.in_channels, *config.input_size, generator=generator_for("probe")).to(device)
        t = torch.linspace(0.05, 0.95, 4, device=device) * config.last_time
        labels = torch.linspace(0, config.num_classes - 1 + config.null_class, 4, device=device).long()
        ours, theirs = self(x, t, labels).float(), other.to(device)(x, t, labels)
        return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-5)
