"""The interface of a backbone, and the registry of backbones."""

import base64
import inspect
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vca_gen.models.config import BACKBONES, USUAL_HEADS, ModelConfig
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import Builder, NoOptions
from vca_gen.runtime.settings.base import Settings

CONFIG_KEY, CARD_KEY = "vca_gen", "vca_gen_card"
DESCRIPTION = "vca_gen_description:"
_MOST_DESCRIPTION_BYTES = 2**24
_SHOWN_BY_THE_TENSORS = {
    "family", "depth", "width", "num_heads", "patch_size", "input_size", "in_channels", "num_classes", "attention",
    "learn_sigma", "norm", "mlp", "qk_norm",
}  # fmt: skip
# Two sizes of micro-batch, each with and without gradients and on all rows or some, and room to spare.
_VARIANTS_OF_A_BLOCK = 16


@dataclass(frozen=True)
class BackboneSite:
    """The input and output shapes that a backbone is built for."""

    shape: tuple[int, int, int]
    """The channels, height and width of one example."""
    num_classes: int
    """Labels run from 0 to this number, which itself means no class."""
    output_channels: int
    """As many as the input's for SiT, and twice as many for DiT."""
    config: ModelConfig
    """The named model. Its family gives the range of t, and a backbone may use its size and attention."""


def register_backbone(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a class or function that takes (site, options) and gives a module called as `(x, t, y)`.

    Args:
        name: What `--backbone` calls it.
        options: The class of its `--backbone-options`.
    """
    return BACKBONES.register(name, options)


def _needs_describing(config: ModelConfig) -> bool:
    """Whether the names and shapes of the model's tensors would be taken for those of another model."""
    shown = config.model_dump(include=_SHOWN_BY_THE_TENSORS)
    is_square = config.input_size[0] == config.input_size[1]
    if USUAL_HEADS.get(config.width, config.num_heads) != config.num_heads:
        return True
    return config.attention not in ("softmax", "vca") or not is_square or config != ModelConfig.parse(shown)


def _describe(model: "Network", state: dict[str, Tensor], prefix: str, metadata: dict[str, Any]) -> None:
    """Puts the model's config and card in a state_dict's metadata, which `torch.save` keeps. safetensors keeps only
    names and tensors, so what those would not show also goes into the name of one empty tensor."""
    config = model.config.model_dump(mode="json")
    metadata[CONFIG_KEY], unshown = json.dumps(config), {}
    if model.card is not None:
        card = model.card.without_paths()
        metadata[CARD_KEY] = card.model_dump_json(exclude={"model"})
        unshown = card.model_dump(
            mode="json", include={"flow", "vae", "scaling", "image_size", "class_names", "named_classes"}
        )
    if _needs_describing(model.config) or (model.card is not None and model.card.needs_describing):
        packed = base64.urlsafe_b64encode(zlib.compress(json.dumps(unshown | {"model": config}).encode()))
        state[f"{prefix}{DESCRIPTION}{packed.decode()}"] = torch.empty(0)


def _pass_over_description(_model: "Network", state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in [name for name in state if name.startswith(prefix + DESCRIPTION)]:
        del state[name]


def take_description(state: dict[str, Tensor]) -> dict[str, Any]:
    """Takes a model's description out of its state_dict, and gives the fields of a card that it holds, if any."""
    for name in state:
        if name.startswith(DESCRIPTION):
            del state[name]
            try:
                packed = base64.urlsafe_b64decode(name.removeprefix(DESCRIPTION))
                return dict(json.loads(zlib.decompressobj().decompress(packed, _MOST_DESCRIPTION_BYTES)))
            except (ValueError, TypeError, zlib.error):
                raise UserError("The description in this state_dict is damaged.") from None
    return {}


class Network(nn.Module):
    """A backbone with its config. It is called as `model(x, t, y)`, with x as (batch, channels, height, width), and one
    time and one label for each example. The label `num_classes` means no class. The trainer drops labels."""

    card: Any = None
    """The `ModelCard` of the file that the model was loaded from, if there was one."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.activation_checkpointing = config, False
        self.register_state_dict_post_hook(_describe)
        self.register_load_state_dict_pre_hook(_pass_over_description)

    def tensors(self) -> dict[str, Tensor]:
        """The state_dict without its description, for files that have a card."""
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(DESCRIPTION)}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def offers(self, argument: str) -> bool:
        """Whether a call may also take this argument, such as `hidden`."""
        return argument in inspect.signature(self.forward).parameters

    def compile_blocks(self) -> None:
        """Compiles the costly parts in place, so that parameter names stay as they are."""
        raise NotImplementedError

    def _allow_a_compilation_for_each_shape(self) -> None:
        """torch stops compiling a function after eight variants, and each mixer and shape of input adds some."""
        limits, mixers = torch._dynamo.config, set(self.config.attention.split(","))
        needed = _VARIANTS_OF_A_BLOCK * len(mixers) * len(self.config.input_sizes)
        limits.recompile_limit = max(limits.recompile_limit, needed)
        limits.accumulated_recompile_limit = max(limits.accumulated_recompile_limit, needed)


class PluginNetwork(Network):
    """Holds a plugin's module as `network`, and gives it the config that the rest of the package reads."""

    def __init__(self, config: ModelConfig, network: nn.Module) -> None:
        super().__init__(config)
        self.network = network

    def forward(self, x: Tensor, t: Tensor, y: Tensor, **offered: Any) -> Any:
        given = {name: each for name, each in offered.items() if each is not None}
        if self.activation_checkpointing and torch.is_grad_enabled():
            result = checkpoint(self.network, x, t, y, use_reentrant=False, **given)
        else:
            result = self.network(x, t, y, **given)
        shape, expected = Prediction.of(result).output.shape, self.config.output_channels
        if shape != (x.shape[0], expected, *x.shape[2:]):
            raise UserError(
                f"The backbone '{self.config.backbone}' gave the shape {tuple(shape)} for {tuple(x.shape)}. It must "
                f"keep the batch, height and width, and give site.output_channels, which is {expected}."
            )
        return result

    def offers(self, argument: str) -> bool:
        return argument in inspect.signature(self.network.forward).parameters

    def compile_blocks(self) -> None:
        self._allow_a_compilation_for_each_shape()
        self.network.compile(dynamic=False)


class Prediction(NamedTuple):
    """All that one call of a model gives."""

    output: Tensor
    """(batch, channels, height, width)."""
    hidden: Tensor | None = None
    """The (batch, tokens, width) stream after some block, where it was asked for."""
    early: Tensor | None = None
    """The early head's output, where it was asked for."""

    @classmethod
    def of(cls, result: Any) -> "Prediction":
        """From what a backbone's `forward` returns: the output alone, or a tuple in this order."""
        return cls(*result) if isinstance(result, tuple) else cls(result)


def build_network(config: ModelConfig) -> Any:
    """The config's backbone, with the weights that its constructor gives it."""
    height, width = config.input_size
    site = BackboneSite((config.in_channels, height, width), config.num_classes, config.output_channels, config)
    built = BACKBONES[config.backbone].create(site, options=config.backbone_options)
    return built if isinstance(built, Network) else PluginNetwork(config, built)


def with_inputs(model: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Callable[..., Any]:
    """The model as a function of (x, t, y), which also passes it the examples' conditions, if there are any.

    A call on only some of the examples gives their indices as `rows`.
    """

    def call(*arguments: Tensor, rows: Any = slice(None), **named: Any) -> Any:
        named.setdefault("conditions", {name: values[rows] for name, values in inputs.items()})
        return model(*arguments, **named)

    return call if inputs else model
