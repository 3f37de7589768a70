"""The transformer that DiT and SiT share."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.projected import PositionalMixer
from vca_gen.attention.registry import Site, create_attention
from vca_gen.attention.rotary import grid_positions
from vca_gen.models.block import Block, FinalLayer
from vca_gen.models.conditions import condition_embedding
from vca_gen.models.config import ModelConfig, model_changes, shape_of
from vca_gen.models.defaults import watching_defaults
from vca_gen.models.embeddings import LabelEmbedding, PatchEmbedding, TimeEmbedding, position_table
from vca_gen.models.network import TRANSFORMER, Network, build_network, register_backbone
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import generator_for


class Backbone(Network):
    """The transformer of DiT and SiT. A subclass may replace `head`, and so keep hidden states, routing and kernels.

    Args:
        config: The model's shape. A plugin finds it as `site.config`.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.width
        self.pos_embed = nn.Parameter(position_table(config.grid, width, config.stretched_from), requires_grad=False)
        self.x_embedder = PatchEmbedding(config.in_channels, width, config.patch_size, config.bottleneck)
        self.t_embedder = TimeEmbedding(width, config.time_frequency_shift)
        self.y_embedder = LabelEmbedding(config.num_classes + config.null_class, width)
        self.blocks = nn.ModuleList()
        for depth in range(config.depth):
            name = config.mixer_of(depth)
            site = Site(width, config.num_heads, config.grid, depth, stretched_from=config.stretched_from)
            mixer = create_attention(name, site, config.attention_options[name])
            if config.rope or config.qk_norm:
                if not isinstance(mixer, PositionalMixer):
                    raise UserError(f"{name} attention cannot take rope or qk_norm. softmax and vca can.")
                mixer.take_block_options(config.qk_norm)
            self.blocks.append(Block(width, mixer, config.mlp_norm_eps, config))
        self.final_layer = FinalLayer(width, config.patch_size**2 * config.head_channels, config)
        if config.class_tokens:
            self.class_positions = nn.Parameter(0.02 * torch.randn(1, config.class_tokens, width))
        if config.conditions:
            self.condition_embedders = nn.ModuleDict(
                {
                    f"of_{name}": condition_embedding(form, width, config.patch_size)
                    for name, form in config.conditions.items()
                }
            )
        if config.flow_map:
            self.interval_embedder = TimeEmbedding(width, config.time_frequency_shift)
        if config.early_head:  # Under the name that Internal Guidance's own files give it.
            self.final_layer_xr = FinalLayer(width, config.patch_size**2 * config.head_channels, config)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor,
        hidden: int | None = None,
        route: Tensor | None = None,
        end: Tensor | None = None,
        early: bool = False,
        conditions: Mapping[str, Tensor] | None = None,
    ) -> Any:
        """The prediction. With `hidden`, also the (batch, tokens, width) stream after that many blocks.

        `route` holds for each image the index of one token in each 2 x 2 cell. Only those go through the middle blocks.
        `end` is the time that a flow map steps to, by default t. With `early`, the result is the prediction, that
        stream, and the early head's prediction. `conditions` holds a batch of each of the model's conditions. One that
        is left out, or is NaN, counts as dropped.
        """
        config = self.config
        if x.shape[1:] != (config.in_channels, *(x.shape[-2:] if config.buckets else config.input_size)):
            raise UserError(
                f"This model takes (batch, {config.in_channels}, *{config.input_size}), not {tuple(x.shape)}."
            )
        if hidden is not None and not 0 <= hidden <= config.depth:
            raise UserError(f"This model has {config.depth} blocks, so it has no stream after {hidden}.")
        if route is not None and hidden in config.routed_blocks[1:]:
            raise UserError(f"The stream after {hidden} blocks is inside the route, where most tokens are absent.")
        grid, label = config.grid_of(x.shape[2:]), self.y_embedder(y)
        stream, condition = self.x_embedder(x) + self._position_table(grid), self.t_embedder(t) + label
        stream, condition = self._with_conditions(stream, condition, x, conditions or {})
        kept = shallow = stream
        if config.flow_map:
            condition = condition + self.interval_embedder(torch.zeros_like(t) if end is None else end - t)
        elif end is not None:
            raise UserError("This model is no flow map, so it takes no end time. Train it with --objective flow-map.")
        routed = range(0) if route is None else config.routed_blocks
        positions = [self._positions(grid)] if config.rope and (config.stretch_at(grid) or config.class_tokens) else []
        image_tokens = slice(-grid[0] * grid[1], None)
        for index, block in enumerate(self.blocks):
            if config.class_tokens and index == config.class_token_block:
                stream = torch.cat([(label[:, None] + self.class_positions).to(stream.dtype), stream], dim=1)
                # At position zero, they are not rotated.
                positions = [F.pad(each, (0, 0, config.class_tokens, 0)) for each in positions]
            if index not in routed:
                stream = self._through(block, stream, condition, grid, *positions)
            elif route is not None and index == routed.start:
                stream = self._along_route(stream, condition, route, grid)
            kept = stream if index + 1 == hidden else kept
            shallow = stream if index + 1 == config.early_head else shallow
        if config.class_tokens:
            stream, kept, shallow = (each[:, image_tokens] for each in (stream, kept, shallow))
        out = self._as_image(self.head(stream, condition, x, t), grid)
        if early:
            return out, kept, self._as_image(self.final_layer_xr(shallow, condition), grid)
        return out if hidden is None else (out, kept)

    def head(self, stream: Tensor, condition: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """From the last block's (batch, tokens, width) stream to each token's output patch, as (batch, tokens, patch
        area x channels). `condition` is the (batch, width) embedding of time and label, and x and t are the inputs."""
        return self.final_layer(stream, condition)

    def _as_image(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        size = self.config.patch_size
        patches = patches.view(len(patches), *grid, size, size, -1).permute(0, 5, 1, 3, 2, 4)
        return patches.reshape(len(patches), -1, grid[0] * size, grid[1] * size)[:, : self.config.output_channels]

    def _position_table(self, grid: tuple[int, int]) -> Tensor:
        if grid == self.config.grid:
            return self.pos_embed
        return position_table(grid, self.config.width, self.config.stretch_at(grid), self.pos_embed.device)

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        return grid_positions(grid, self.pos_embed.device, self.config.stretch_at(grid))

    def _with_conditions(
        self, stream: Tensor, condition: Tensor, x: Tensor, given: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The tokens with each picture added, and the embedding of time and label with each vector added."""
        for name in given.keys() - self.config.conditions.keys():
            raise UserError(f"This model has no condition '{name}'.")
        for name, form in self.config.conditions.items():
            shape = len(x), form.size, *(x.shape[2:] if form.is_picture else ())
            values = given[name] if name in given else x.new_full(shape, torch.nan)
            if values.shape != shape:
                raise UserError(f"The condition '{name}' must have the shape {shape}, not {tuple(values.shape)}.")
            embedded = self.condition_embedders[f"of_{name}"](values)
            stream, condition = (stream + embedded, condition) if form.is_picture else (stream, condition + embedded)
        return stream, condition

    def _along_route(self, stream: Tensor, condition: Tensor, route: Tensor, grid: tuple[int, int]) -> Tensor:
        places = route[..., None].expand(-1, -1, stream.shape[-1])
        positions = self._positions(grid)[0][route] if self.config.rope else None
        chosen = stream.gather(1, places)
        for index in self.config.routed_blocks:
            chosen = self._through(self.blocks[index], chosen, condition, (grid[0] // 2, grid[1] // 2), positions)
        return stream.scatter(1, places, chosen)

    @torch.no_grad()
    def initialise(self, seed: int, keep: Collection[Tensor] = ()) -> None:
        """Initialises the weights as the original DiT does, except the parameters in `keep`.

        Each layer is seeded by its name, so models that differ only in a mixer share all their other weights.
        """
        kept = set(map(id, keep))
        for name, layer in self.named_modules():
            if not (isinstance(layer, nn.Linear | nn.Embedding) or layer is self.x_embedder.proj):
                continue
            generator = generator_for(seed, "init", name.replace(".inner", ""))
            if id(layer.weight) in kept:
                pass
            elif "adaLN_modulation" in name or name.startswith(("final_layer", "interval_embedder.mlp.2")):
                layer.weight.zero_()
            elif name.startswith(("t_embedder", "y_embedder")):
                layer.weight.normal_(std=0.02, generator=generator)
            else:
                nn.init.xavier_uniform_(layer.weight.flatten(1), generator=generator)
            if (bias := getattr(layer, "bias", None)) is not None and id(bias) not in kept:
                bias.zero_()

    def compile_blocks(self) -> None:
        """Compiles each block in place, so that parameter names stay and equal blocks share one compilation."""
        self._allow_a_compilation_for_each_shape()
        for block in (*self.blocks, self.final_layer):
            block.compile(dynamic=False)


register_backbone(TRANSFORMER)(lambda site, _options: Backbone(site.config))


def fresh_model(config: ModelConfig, seed: int) -> Backbone:
    """A model ready to train. The caller's random state is left alone.

    Our transformer gets the original's initial weights, and another backbone keeps those of its constructor. Then each
    module that has an `init_weights()` method may set its own.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), watching_defaults() as set_by_hand:
        torch.default_generator.manual_seed(seed)
        model = build_network(config)
        if isinstance(model, Backbone):
            model.initialise(seed, keep=set_by_hand(model))
        with torch.no_grad():
            for module in model.modules():
                getattr(module, "init_weights", lambda: None)()
    return model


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
    given = {"attention": attention, "input_size": input_size, "in_channels": in_channels, "num_classes": num_classes}
    config = ModelConfig.parse(
        shape_of(name)
        | model_changes(model_options or {})
        | given
        | {"attention_options": attention_options}
        | overrides
    )
    device = torch.get_default_device()
    if device.type == "meta":
        return build_network(config)
    return fresh_model(config, int(torch.randint(2**31, (), device="cpu"))).to(device)
