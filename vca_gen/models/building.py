"""Makes models from their configs: ready to train, or empty for counting and loading."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from vca_gen.models.config import ModelConfig, model_changes, shape_of
from vca_gen.models.network import build_network
from vca_gen.models.transformer import Backbone

_REDRAWN_LAYERS = (torch.nn.Linear, torch.nn.Embedding)


def empty_model(config: ModelConfig) -> Backbone:
    """A model whose parameters are on the meta device, for counting and loading."""
    from accelerate import init_empty_weights

    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        return build_network(config)


def create_model(
    name: str = "DiT-S/2",
    attention: str = "vca",
    input_size: int | tuple[int, int] = 32,
    in_channels: int = 4,
    num_classes: int = 1000,
    attention_options: Mapping[str, Any] | None = None,
    model_options: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Backbone:
    """A freshly initialised model, seeded from torch's global generator.

    Args:
        name: {DiT,SiT}-{Nano,S,B,L,XL,H}/{1,2,4,8,16,32}.
        attention: A mixer's name, or several with commas between, which repeat from block to block.
        input_size: The side, or the height and width, of the latents or pixels.
        in_channels: Their channels.
        num_classes: The number of classes. This label itself means no class.
        attention_options: The mixer's options.
        model_options: As `--model-options`, such as `{"depth": 6}`.
        **overrides: Any other field of `ModelConfig`, such as `backbone` and `backbone_options`.
    """
    given = {
        "attention": attention,
        "attention_options": attention_options,
        "input_size": input_size,
        "in_channels": in_channels,
        "num_classes": num_classes,
    }
    config = ModelConfig.parse(shape_of(name) | model_changes(model_options or {}) | given | overrides)
    device = torch.get_default_device()
    if device.type == "meta":
        return build_network(config)
    return fresh_model(config, int(torch.randint(2**31, (), device="cpu"))).to(device)


def _total(parameter: torch.Tensor) -> float:
    return parameter.abs().sum().item()


@contextmanager
def _noting_torch_s_defaults() -> Iterator[set[float]]:
    """Gives the `_total` of each parameter of a new linear layer or embedding, as torch makes it."""
    defaults: set[float] = set()

    def noting(reset: Callable[[Any], None]) -> Callable[[torch.nn.Module], None]:
        def reset_and_note(layer: torch.nn.Module) -> None:
            reset(layer)
            defaults.update(map(_total, layer.parameters(recurse=False)))

        return reset_and_note

    with ExitStack() as stack:
        for kind in _REDRAWN_LAYERS:
            stack.enter_context(mock.patch.object(kind, "reset_parameters", noting(kind.reset_parameters)))
        yield defaults


def fresh_model(config: ModelConfig, seed: int) -> Backbone:
    """A model ready to train. The caller's random state is left alone.

    Our transformer gets the original's initial weights, but for any that a plugin's constructor has set. Another
    backbone keeps all those of its constructor. Then each module that has an `init_weights()` method may set its own.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        with _noting_torch_s_defaults() as defaults:
            model = build_network(config)
        if isinstance(model, Backbone):
            layers = [layer for layer in model.modules() if isinstance(layer, _REDRAWN_LAYERS)]
            redrawn = [each for layer in layers for each in layer.parameters()]
            chosen = {each: each.clone() for each in redrawn if _total(each) not in defaults}
            model.initialise(seed)
            for parameter, values in chosen.items():
                parameter.copy_(values)
        for module in model.modules():
            if hasattr(module, "init_weights"):
                module.init_weights()
    return model
