"""The transformer that DiT and SiT share."""

from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vca_gen.attention.mixer import PositionalMixer
from vca_gen.attention.registry import Site, create_attention
from vca_gen.attention.rotary import grid_positions
from vca_gen.models.conditions import ConditionEmbedders
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.models.layers import Block, FinalLayer, LabelEmbedding, PatchEmbedding, TimeEmbedding, position_table
from vca_gen.models.network import Network, Prediction, register_backbone
from vca_gen.models.stem import Decoder, EarlyHead, Encoder
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.seeds import generator_for

# Training hands the model two more inputs among its conditions: the (batch, width) embedding of each example's
# augmentation, and the (batch,) keys of its dropout. No condition can have these names.
AUGMENTATION, DROPOUT_KEYS = "(augmentation)", "(dropout keys)"


def _mixer(config: ModelConfig, block_index: int) -> nn.Module:
    name = config.mixer_of(block_index)
    site = Site(config.width, config.num_heads, config.grid, block_index, config.stretched_from)
    mixer = create_attention(name, site, config.attention_options[name])
    if config.rope or config.qk_norm:
        if not isinstance(mixer, PositionalMixer):
            raise UserError(f"{name} attention cannot take rope or qk_norm. softmax and vca can.")
        mixer.take_block_options(config.qk_norm)
    return mixer


def rotary_positions(config: ModelConfig, grid: tuple[int, int], device: torch.device) -> Tensor | None:
    """The (1, tokens, 2) positions to hand a block. None for the plain grid, whose positions a block makes itself,
    since that compiles to faster code."""
    if config.rope and (config.stretch_at(grid) or config.class_tokens):
        return grid_positions(grid, device, config.stretch_at(grid))
    return None


class Backbone(Network):
    """The transformer of DiT and SiT. A subclass may replace `head`, and so keep hidden states, routing and kernels.

    Args:
        config: The model's shape. A plugin finds it as `site.config`.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.width
        self.grid = config.grid
        if config.stem and type(self).head is not Backbone.head:
            raise UserError(f"A stem's decoder takes the place of `head`, so {type(self).__name__} cannot have one.")
        self.routed_blocks = config.routed_blocks
        self.output_channels = config.output_channels
        self.pos_embed = nn.Parameter(position_table(self.grid, width, config.stretched_from), requires_grad=False)
        if config.stem:
            self.encoder, self.decoder = Encoder(config), Decoder(config)
        else:
            self.x_embedder = PatchEmbedding(config.in_channels, width, config.patch_size, config.bottleneck)
        self.t_embedder = TimeEmbedding(width, config.time_frequency_shift)
        self.y_embedder = LabelEmbedding(config.num_classes + config.null_class, width)
        self.blocks = nn.ModuleList(Block(_mixer(config, index), config, index) for index in range(config.depth))
        if not config.stem:
            self.final_layer = FinalLayer(config)
        if config.class_tokens:
            self.class_positions = nn.Parameter(0.02 * torch.randn(1, config.class_tokens, width))
        self.condition_embedders = ConditionEmbedders(config)
        if config.flow_map:
            self.interval_embedder = TimeEmbedding(width, config.time_frequency_shift)
        if config.early_head:  # Under the name that Internal Guidance's own files give it.
            self.final_layer_xr = EarlyHead(config) if config.stem else FinalLayer(config)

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
        """The prediction for x, (batch, channels, height, width), at the times t and under the labels y.

        Args:
            hidden: Also return the (batch, tokens, width) stream after that many blocks.
            route: For each image, the index of one token in each 2 x 2 cell. Only those go through the middle blocks.
            end: The time that a flow map steps to, by default t.
            early: Return the prediction, that stream, and the early head's prediction.
            conditions: A batch of each of the model's conditions. One that is left out, or is NaN, counts as dropped.
        """
        config = self.config
        self._check_call(x, hidden, route, end)
        grid = x.shape[2] // config.patch_size, x.shape[3] // config.patch_size
        label = self.y_embedder(y)
        added, vector = self._position_table(grid), self.t_embedder(t) + label
        conditions = dict(conditions or {})
        keys = conditions.pop(DROPOUT_KEYS, None)
        if AUGMENTATION in conditions:
            vector = vector + conditions.pop(AUGMENTATION)
        if config.conditions or conditions:
            added, vector = self.condition_embedders(added, vector, x, conditions)
        if config.flow_map:
            vector = vector + self.interval_embedder(torch.zeros_like(t) if end is None else end - t)
        tokens, skips = self._recomputed(self.encoder, x, vector) if config.stem else (self.x_embedder(x), [])
        keep = {hidden, config.early_head, config.depth}
        after = self._run_blocks(tokens + added, vector, label, grid, route, keys, keep)
        if config.stem:
            output = self._recomputed(self.decoder, after[config.depth], vector, skips)
        else:
            output = self._as_image(self.head(after[config.depth], vector, x, t), grid)
        if early:
            if config.stem:
                early_output = self.final_layer_xr(after[config.early_head], vector, skips)
            else:
                early_output = self._as_image(self.final_layer_xr(after[config.early_head], vector), grid)
            return Prediction(output, after[hidden or 0], early_output)
        return output if hidden is None else (output, after[hidden])

    def head(self, stream: Tensor, condition: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """From the last block's (batch, tokens, width) stream to each token's output patch, as (batch, tokens, patch
        area x channels). `condition` is the (batch, width) embedding of time and label, and x and t are the inputs."""
        return self.final_layer(stream, condition)

    def _as_image(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        size = self.config.patch_size
        patches = patches.view(patches.shape[0], *grid, size, size, -1).permute(0, 5, 1, 3, 2, 4)
        return patches.reshape(patches.shape[0], -1, grid[0] * size, grid[1] * size)[:, : self.output_channels]

    def _check_call(self, x: Tensor, hidden: int | None, route: Tensor | None, end: Tensor | None) -> None:
        config = self.config
        takes_size = config.buckets or x.shape[2:] == config.input_size
        if x.ndim != 4 or x.shape[1] != config.in_channels or not takes_size:
            raise UserError(
                f"This model takes (batch, {config.in_channels}, *{config.input_size}), not {tuple(x.shape)}."
            )
        if hidden is not None and not 0 <= hidden <= config.depth:
            raise UserError(f"This model has {config.depth} blocks, so it has no stream after {hidden}.")
        if route is not None and hidden in self.routed_blocks[1:]:
            raise UserError(f"The stream after {hidden} blocks is inside the route, where most tokens are absent.")
        if end is not None and not config.flow_map:
            raise UserError("This model is no flow map, so it takes no end time. Train it with --objective flow-map.")

    def _position_table(self, grid: tuple[int, int]) -> Tensor:
        if grid == self.grid:
            return self.pos_embed
        return position_table(grid, self.config.width, self.config.stretch_at(grid), self.pos_embed.device)

    def _run_blocks(
        self,
        stream: Tensor,
        vector: Tensor,
        label: Tensor,
        grid: tuple[int, int],
        route: Tensor | None,
        keys: Tensor | None,
        keep: Collection[int | None],
    ) -> dict[int | None, Tensor]:
        """The image's (batch, tokens, width) stream after each number of blocks in `keep`."""
        config = self.config
        prefix = 0  # The number of class tokens in front of the image's.
        positions = rotary_positions(config, grid, stream.device)
        after: dict[int | None, Tensor] = {0: stream}
        for index, block in enumerate(self.blocks):
            if config.class_tokens and index == config.class_token_block:
                prefix = config.class_tokens
                stream = torch.cat([(label[:, None] + self.class_positions).to(stream.dtype), stream], dim=1)
                if positions is not None:  # At position zero, the class tokens are not rotated.
                    positions = F.pad(positions, (0, 0, prefix, 0))
            if route is None or index not in self.routed_blocks:
                stream = self._maybe_checkpoint(block, stream, vector, grid, positions, keys)
            elif index == self.routed_blocks.start:
                stream = self._along_route(stream, vector, route, grid, keys)
            if index + 1 in keep:
                after[index + 1] = stream[:, prefix:] if prefix else stream
        return after

    def _maybe_checkpoint(self, block: nn.Module, *inputs: Any) -> Tensor:
        # Our blocks draw only for dropout without keys, and a subclass's may draw anywhere.
        draws = self.config.backbone != TRANSFORMER or (bool(self.config.dropout) and inputs[-1] is None)
        return self._recomputed(block, *inputs, draws=draws)

    def _recomputed(self, part: nn.Module, *inputs: Any, draws: bool = False) -> Any:
        """Calls a part, to be computed again in the backward pass under activation checkpointing."""
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(part, *inputs, use_reentrant=False, preserve_rng_state=draws)
        return part(*inputs)

    def _along_route(
        self, stream: Tensor, vector: Tensor, route: Tensor, grid: tuple[int, int], keys: Tensor | None
    ) -> Tensor:
        """Sends the route's tokens through all of the middle blocks. They form a grid of half the sides."""
        places = route[..., None].expand(-1, -1, stream.shape[-1])
        chosen, half_grid = stream.gather(1, places), (grid[0] // 2, grid[1] // 2)
        positions = None
        if self.config.rope:
            positions = grid_positions(grid, stream.device, self.config.stretch_at(grid))[0][route]
        for index in self.routed_blocks:
            chosen = self._maybe_checkpoint(self.blocks[index], chosen, vector, half_grid, positions, keys)
        return stream.scatter(1, places, chosen)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Initialises the weights as the original DiT does.

        Each layer is seeded by its name, so models that differ only in a mixer share all their other weights.
        """
        for name, layer in self.named_modules():
            is_of_the_stem = isinstance(layer, nn.Conv2d) and name.startswith(("encoder.", "decoder.", "final_layer"))
            if not (isinstance(layer, nn.Linear | nn.Embedding) or is_of_the_stem or name == "x_embedder.proj"):
                continue
            layer, generator = cast(nn.Linear, layer), generator_for(seed, "init", name.replace(".inner", ""))
            if "adaLN_modulation" in name or name.startswith(
                ("final_layer", "decoder.last", "interval_embedder.mlp.2")
            ):
                layer.weight.zero_()
            elif is_of_the_stem:
                bound = layer.weight[0].numel() ** -0.5
                layer.weight.uniform_(-bound, bound, generator=generator)
            elif name.startswith(("t_embedder", "y_embedder")):
                layer.weight.normal_(std=0.02, generator=generator)
            else:
                nn.init.xavier_uniform_(layer.weight.flatten(1), generator=generator)
            bias = getattr(layer, "bias", None)
            if bias is not None:
                bias.zero_()
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
                layer.weight[layer.padding_idx] = 0

    def compile_blocks(self) -> None:
        """Compiles each block in place, so that parameter names stay and equal blocks share one compilation. A stem
        stays as it is, since compiling it gained nothing on a CPU."""
        self._allow_a_compilation_for_each_shape()
        for block in self.blocks if self.config.stem else (*self.blocks, self.final_layer):
            block.compile(dynamic=False)


register_backbone(TRANSFORMER)(lambda site, _options: Backbone(site.config))
