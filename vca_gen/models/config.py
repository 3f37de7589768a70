"""The size table, and the settings that fix a model's shape."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from vca_gen.attention.mixer import BLOCK_NORM_EPS
from vca_gen.attention.registry import mixer_names, options_by_mixer
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.registry import Registry
from vca_gen.runtime.settings.base import Settings, Sides, as_items
from vca_gen.runtime.settings.limits import MOST_TOKENS, ClassCount
from vca_gen.runtime.settings.names import respelt

BACKBONES = Registry("backbone")
TRANSFORMER = "transformer"
Family = Literal["DiT", "SiT"]
# depth, width, heads
SIZES = {
    "Nano": (4, 64, 2),
    "S": (12, 384, 6),
    "B": (12, 768, 12),
    "L": (24, 1024, 16),
    "XL": (28, 1152, 16),
    "H": (32, 1280, 16),
}
USUAL_HEADS = {width: heads for _, width, heads in SIZES.values()}
"""The heads that a bare file of a named size's width is taken to have."""
_PATCHES = (1, 2, 4, 8, 16, 32)
MODEL_NAMES = [f"{family}-{size}/{patch}" for family in ("DiT", "SiT") for size in SIZES for patch in _PATCHES]
ModelName = Annotated[str, AfterValidator(lambda name: respelt(name, MODEL_NAMES))]


def shape_of(name: str) -> dict[str, Any]:
    """The fields of `ModelConfig` that a name such as DiT-S/2 fixes."""
    if name not in MODEL_NAMES:
        raise UserError(
            f"Unknown model '{name}'.{suggestion(name, MODEL_NAMES)} "
            "Models are {DiT,SiT}-{Nano,S,B,L,XL,H}/{1,2,4,8,16,32}."
        )
    family, size, patch = re.split("[-/]", name)
    depth, width, heads = SIZES[size]
    return {"family": family, "depth": depth, "width": width, "num_heads": heads, "patch_size": int(patch)}


class BlockOptions(Settings):
    """The choices within a transformer block: its norm, its MLP, rotary positions and the query-key norm."""

    norm: Literal["layer", "rms"] = "layer"
    """rms has a learned gain."""
    mlp: Literal["gelu", "swiglu"] = "gelu"
    rope: bool = False
    """Rotary positions for queries and keys, beside the position table."""
    qk_norm: bool | Literal["layer"] = False
    """An RMS norm of each head's queries and keys. layer is a layer norm with a bias, as REPA has it."""


class LayerOptions(BlockOptions):
    """The choices within a block, and those of the layers around the blocks."""

    bottleneck: PositiveInt | None = None
    """The patch embedding passes through this many values, as JiT's does."""
    stem: Annotated[list[PositiveInt], BeforeValidator(as_items)] = []
    """The channels of each level of convolutions around the blocks, from the finest, such as 16,32. They give the model
    a U's shape, and take the place of the patch embedding and the output layer."""
    class_tokens: NonNegativeInt = 0
    """The number of tokens that repeat the label's embedding in front of the image's, as in JiT."""
    class_tokens_after: NonNegativeInt | None = None
    """The number of blocks before those tokens join. By default a third of them."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout in the middle half of the blocks, after the mixer and inside the MLP, as in JiT."""
    learn_sigma: bool = True
    """Whether the head has a second set of channels. SiT keeps and ignores them, as the original does."""


class ModelOptions(LayerOptions):
    """What --model-options may change of a named model."""

    depth: PositiveInt | None = None
    width: PositiveInt | None = None
    heads: PositiveInt | None = None


def model_changes(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ModelConfig` that these options set."""
    given = ModelOptions.parse({name: value for name, value in options.items() if value is not None})
    changes = given.model_dump(exclude_unset=True)
    if "heads" in changes:
        changes["num_heads"] = changes.pop("heads")
    return changes


class ConditionInput(Settings):
    """The form in which one condition reaches a model. NaN in its tensor means that it is absent."""

    is_picture: bool = False
    """Whether it is (size, height, width), with the sides of the model's input, or else a vector of (size,)."""
    size: PositiveInt
    names: list[str] = []
    mean: list[float] = []
    deviation: list[float] = []
    """The statistics of named quantities in the first training set, by which they are standardised."""
    options: dict[str, Any] = {}
    """A plugin's options, or the white level of paired pictures."""

    def in_order(self, names: list[str]) -> Self:
        """The same form, with its named quantities in that order, if they are the same ones."""
        if sorted(names) != sorted(self.names):
            return self
        order = [self.names.index(name) for name in names]
        mean, deviation = [self.mean[at] for at in order], [self.deviation[at] for at in order]
        return self.replace(names=names, mean=mean, deviation=deviation)

    def meaning(self) -> dict[str, Any]:
        """What must agree between two data sets for one model to take both."""
        return self.model_dump(mode="json", exclude={"mean", "deviation"}, exclude_defaults=True)


def meanings(forms: Mapping[str, ConditionInput]) -> dict[str, Any]:
    return {name: form.meaning() for name, form in forms.items()}


class ModelConfig(LayerOptions):
    """Everything that fixes a model's architecture and the shapes of its input and output."""

    family: Family
    depth: int = Field(gt=0, le=1024)
    width: int = Field(gt=0, le=16_384)
    num_heads: PositiveInt
    patch_size: int = Field(gt=0, le=256)
    input_size: Sides = (32, 32)
    """Height and width of the latents or pixels that the model sees."""
    stretched_from: tuple[PositiveInt, PositiveInt] | None = None
    """For a model that was carried to another size: the token grid whose positions are stretched over its own."""
    buckets: list[tuple[PositiveInt, PositiveInt]] = []
    """The input sizes that it was trained on, under --buckets. It then takes any size, with stretched positions."""
    conditions: dict[str, ConditionInput] = {}
    """What it is conditioned on, besides the class."""
    in_channels: int = Field(4, gt=0, le=4096)
    num_classes: ClassCount = 1000
    attention: str = "vca"
    """A mixer's name, or several with commas between, which repeat from block to block."""
    attention_options: dict[str, Any] = {}
    backbone: str = TRANSFORMER
    backbone_options: dict[str, Any] = {}
    flow_map: bool = False
    """Whether the model also takes the time that a step ends at, and gives the mean velocity up to then."""
    early_head: PositiveInt | None = None
    """A second output layer reads the stream after this many blocks, for internal guidance."""
    null_class: bool = True
    """Whether the label table has a row for no class, which guidance needs."""
    time_frequency_shift: int = 0
    """1 for weights from diffusers, which divides the time frequencies' exponents by 127 rather than 128."""
    mlp_norm_eps: PositiveFloat = BLOCK_NORM_EPS

    @model_validator(mode="before")
    @classmethod
    def _spell_out_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        names = as_items(mixer_names(values.get("attention", "vca")))
        if not names:
            raise ValueError("attention is empty")
        options = options_by_mixer(names, values.get("attention_options") or {})
        values = values | {"attention": ",".join(names), "attention_options": options}
        backbone, backbone_options = values.get("backbone", TRANSFORMER), values.get("backbone_options") or {}
        if backbone != TRANSFORMER or backbone_options:
            values["backbone_options"] = BACKBONES[backbone].with_defaults(backbone_options)
        return values

    @field_validator("input_size")
    @classmethod
    def _two_sides(cls, size: tuple[int, ...]) -> tuple[int, ...]:
        if len(size) not in (1, 2):
            raise ValueError("give one side, or a height and a width")
        return size * 2 if len(size) == 1 else size

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        for height, width in self.input_sizes:
            if height % self.patch_size or width % self.patch_size:
                advice = "Change --image-size or the number after the slash in --model"
                if self.buckets:
                    advice += ". A cache's buckets were chosen for smaller patches, so train from the images"
                raise ValueError(
                    f"The patch size {self.patch_size} does not divide the model's input, {height} x {width}. {advice}"
                )
        if self.patch_size % 2 ** len(self.stem):
            raise ValueError(
                f"Each of the stem's {len(self.stem)} levels halves the sides, so the patch size must be "
                f"{2 ** len(self.stem)} or more, not {self.patch_size}"
            )
        if self.stem and self.bottleneck:
            raise ValueError("A stem takes the place of the patch embedding, so it cannot go with a bottleneck")
        if self.class_tokens and self.class_token_block >= self.depth:
            raise ValueError(f"class_tokens_after must be less than the model's {self.depth} blocks")
        if self.width % 4 or self.width % self.num_heads:
            raise ValueError(f"The width, {self.width}, must be a multiple of 4 and of the {self.num_heads} heads")
        if self.rope and self.width // self.num_heads % 4:
            raise ValueError(f"rope needs a head size that 4 divides, not {self.width // self.num_heads}")
        if self.early_head and self.early_head > self.depth - (0 if self.stem else 1):
            raise ValueError(f"--early-head must come before the last of the model's {self.depth} blocks")
        tokens = math.prod(self.grid)
        if tokens > MOST_TOKENS:
            raise ValueError(f"The model would have {tokens:,} tokens, and the limit is {MOST_TOKENS:,}")
        return self

    @property
    def name(self) -> str:
        sizes = {shape: size for size, shape in SIZES.items()}
        size = sizes.get((self.depth, self.width, self.num_heads), f"{self.depth}x{self.width}")
        return f"{self.family}-{size}/{self.patch_size}"

    @property
    def title(self) -> str:
        """What a table calls the model. A plugin's backbone may have nothing of the named model but its family."""
        return self.name if self.backbone == TRANSFORMER else f"{self.family} with the backbone {self.backbone}"

    @property
    def description(self) -> str:
        """The model in a few words, such as `SiT-S/2 with vca attention`."""
        if self.backbone == TRANSFORMER:
            stem = f" and a stem of {' and '.join(map(str, self.stem))} channels" if self.stem else ""
            return f"{self.name} with {self.attention} attention{stem}"
        return self.title

    @property
    def input_sizes(self) -> list[tuple[int, ...]]:
        """Every size of input that the model is trained on, the usual one first."""
        return list(dict.fromkeys([self.input_size, *self.buckets]))

    @property
    def last_time(self) -> int:
        """The model's times run from 0 to this."""
        return 999 if self.family == "DiT" else 1

    @property
    def grid(self) -> tuple[int, int]:
        return self.grid_of(self.input_size)

    def grid_of(self, input_size: Sequence[int]) -> tuple[int, int]:
        return input_size[0] // self.patch_size, input_size[1] // self.patch_size

    def stretch_at(self, grid: tuple[int, int]) -> tuple[int, int] | None:
        """`stretched_from` for this model on another grid of tokens."""
        first = self.stretched_from or self.grid
        return None if first == grid else first

    def at_input_size(self, input_size: Sequence[int]) -> Self:
        """The same model, with its positions stretched over another size."""
        return self.replace(input_size=tuple(input_size), stretched_from=self.stretch_at(self.grid_of(input_size)))

    @property
    def stem_stride(self) -> int:
        """The input's side over that of the stem's finest level."""
        return self.patch_size >> len(self.stem)

    @property
    def noise_and_room(self) -> tuple[int, int]:
        """The values of noise at one place of the narrowest way through the model, and how many that way holds."""
        if self.stem:
            return self.stem_stride**2 * self.in_channels, self.stem[0]
        return self.patch_size**2 * self.in_channels, min(self.width, self.bottleneck or self.width)

    @property
    def class_token_block(self) -> int:
        """The index of the first block that sees the class tokens."""
        return self.depth // 3 if self.class_tokens_after is None else self.class_tokens_after

    def dropout_of(self, block: int) -> float:
        return self.dropout if self.depth // 4 <= block < self.depth - self.depth // 4 else 0.0

    @property
    def head_channels(self) -> int:
        return self.in_channels * (2 if self.learn_sigma else 1)

    @property
    def output_channels(self) -> int:
        """The channels that the model returns. SiT drops the second set, kept only to match the original's files."""
        return self.head_channels if self.family == "DiT" else self.in_channels

    @property
    def routed_blocks(self) -> range:
        """The indices of the blocks that see only a route's tokens: all but two at each end, or one in a shallow model.

        An early head needs every token, so a route that would pass it starts after it.
        """
        first = ends = 2 if self.depth >= 8 else 1
        if self.early_head and ends < self.early_head < self.depth - ends:
            first = self.early_head
        return range(first, self.depth - ends)

    def options(self) -> dict[str, Any]:
        """This model's shape, as the values of --model-options."""
        shown = {*BlockOptions.model_fields, *self.off_default(LayerOptions)}
        layers = self.model_dump(include=shown)
        return layers | {"depth": self.depth, "width": self.width, "heads": self.num_heads}

    def parts(self) -> list[str]:
        """The registered parts that the model is built from, each as `kind name`."""
        return [f"backbone {self.backbone}", *(f"attention {name}" for name in self.attention.split(","))]

    def mixer_of(self, block: int) -> str:
        names = self.attention.split(",")
        return names[block % len(names)]
