"""The reader of conditions: their interface, the two built-in kinds, each example's values, and their dropout."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from vca_gen.data.images import FULL_RANGE, BrokenImage, Header, orientation_of_partner, to_array, turned, upright_rgb
from vca_gen.data.labels.layouts import split_named_by
from vca_gen.data.sources.base import ImageSource, ReadConfig, WhiteLevel
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.listing import composed
from vca_gen.data.sources.parquet import ParquetImages
from vca_gen.models.config import ConditionInput
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.registry import Builder, NoOptions, Registry
from vca_gen.runtime.seeds import generator_for
from vca_gen.runtime.settings.base import Settings, UserPath, as_items, as_list
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.runtime.storage.fingerprints import digest_bytes

CONDITIONS = Registry("condition")
IMAGE, COLUMNS = "image", "columns"
_OF_PAIRS = ("condition_white_level", "condition_orientation")
_TRUTH_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


def register_condition(name: str, options: type[Settings] = NoOptions) -> Callable[[Builder], Builder]:
    """A decorator for a class or function that takes its options and gives a `Condition`.

    Args:
        name: What `--conditions` calls it in training, and `--condition NAME=VALUE` in sampling.
        options: The class of its `--condition-options`.
    """
    if not name.isidentifier():
        raise UserError(f"A condition's name must be made of letters, digits and underscores, unlike '{name}'.")
    return CONDITIONS.register(name, options)


class Condition:
    """Finds a value for each training image, and turns a value into a picture or a vector for the model.

    A picture is cropped, flipped and encoded as its target is, and is added to the tokens. A vector is added to the
    embedding of the time and the class. Caching, dropout and guidance are the same for every condition.
    """

    names: Sequence[str] = ()
    """For a vector of a few quantities, their names. Each is then standardised, and can be left out by itself."""

    def values(self, images: Any) -> Sequence[Any]:
        """One value for each image. It raises a `UserError` for a missing one, before training starts.

        Args:
            images: The training images. `images.files` holds their names, and `images.column(name)` their cells in a
                column of the label file.
        """
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        """A PIL image or a sequence of numbers. It is called from several threads.

        Args:
            value: One of `values`, or what the user gave when sampling.
        """
        raise NotImplementedError

    def digests(self, values: Sequence[Any]) -> np.ndarray:
        """An int64 digest of each value, by which a resumed run notices a change.

        Args:
            values: What `values` gave. By default their `repr` is hashed.
        """
        return np.array([digest_bytes(repr(value).encode()) for value in values], np.int64)


class PairedImageOptions(Settings):
    """The options of the paired pictures, which --condition-images sets."""

    folder: UserPath
    white_level: WhiteLevel | None = None
    orientation: Literal["stored", "upright"] | None = None


class ColumnOptions(Settings):
    """The options of the numeric columns, which --condition-columns sets."""

    columns: list[str]


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(composed(name)).with_suffix("").parts


def _partners(targets: ImageSource, partners: ImageSource) -> list[int]:
    """For each target, the partner whose path is the same but for its extension. One path may lack leading folders."""
    by_path, by_tail = defaultdict(list), defaultdict(list)
    for index, parts in enumerate(_without_suffix(targets, partners)):
        by_path[parts].append(index)
        for start in range(len(parts)):
            by_tail[parts[start:]].append(index)
    taken: dict[int, str] = {}
    for name in targets.files:
        parts = _parts(name)
        candidates = [by_path.get(parts), by_tail.get(parts), *(by_path.get(parts[at:]) for at in range(len(parts)))]
        found = next(filter(None, candidates), None)
        if not found:
            raise UserError(f"{targets.root / name} has no picture of the same name in {partners.root}.")
        first = partners.root / partners.files[found[0]]
        if len(found) > 1:
            last = partners.root / partners.files[found[-1]]
            raise UserError(f"The partner of {targets.root / name} could be {first} or {last}. Remove one.")
        if (other := taken.setdefault(found[0], name)) != name:
            raise UserError(f"{first} could belong to {other} or to {name}. Give it the same folders as its image.")
    return list(taken)


def _without_suffix(targets: ImageSource, partners: ImageSource) -> list[tuple[str, ...]]:
    """The partners' paths, less any suffix that all of them add to their images' names, such as x4 or _mask."""
    paths, first = list(map(_parts, partners.files)), _parts(targets.files[0])[-1]
    stems = {parts[-1] for parts in paths}
    if first not in stems:
        for suffix in sorted(stem.removeprefix(first) for stem in stems if stem.startswith(first)):
            if not suffix[0].isdecimal() and all(stem.endswith(suffix) for stem in stems):
                return [(*parts[:-1], parts[-1].removesuffix(suffix)) for parts in paths]
    return paths


class _Pair(NamedTuple):
    """One image's partner, with the turn and the sides that lay it on the image."""

    partner: int
    orientation: int = 1
    sides: tuple[int, int] | None = None


@register_condition(IMAGE, PairedImageOptions)
class PairedImages(Condition):
    """For each image, the picture of the same name in another folder."""

    def __init__(self, options: PairedImageOptions) -> None:
        self.options, self.folder = options, options.folder

    def _open_partners(self, images: ImageSource) -> ImageSource:
        reading = {
            "exif_rotate": images.decoding.exif_rotate,
            "colour_profiles": images.decoding.colour_profiles,
            "white_level": self.options.white_level,
            "split": images.config.split or split_named_by(images.root.name),
            "skip_broken": True,  # A partner that is not there is reported with its image.
        }
        partners = open_images(self.folder, ReadConfig.derived(reading), by_class=False)
        partners.expect_any_order()
        partners.require_white_level("--condition-white-level", of_photographs=False)
        return partners

    def _orientation(self, photo: Header, partner: Header, name: Path) -> int:
        if self.options.orientation and partner.orientation == 1:
            return photo.orientation if self.options.orientation == "stored" else 1
        if orientation := orientation_of_partner(photo, partner):
            return orientation
        raise UserError(
            f"{name} has an EXIF rotation and its partner has none. Say whether the partner matches the photo as it is "
            "stored or as it is shown, with --condition-orientation stored or upright."
        )

    def values(self, images: ImageSource) -> Sequence[Any]:
        if images.root.resolve() in self.folder.resolve().parents:
            raise UserError(f"--condition-images {self.folder} is inside {images.root}, so it would be trained on too.")
        if isinstance(images, ParquetImages):
            raise UserError(
                "--condition-images pairs images by their file names, which parquet's rows lack. Unpack them."
            )
        partners = self._partners = self._open_partners(images)
        pairs, headers, turns = [], partners.all_headers(), images.decoding.exif_rotate
        for name, index, photo in zip(images.files, _partners(images, partners), images.all_headers(), strict=True):
            partner = headers[index]
            if partner is None and not images.config.skip_broken:
                partners.open(index)  # It raises, with the cause.
            if partner is None or photo is None:
                pairs.append(_Pair(index))
                continue
            orientation = self._orientation(photo, partner, images.root / name) if turns else 1
            if orientation != 1:
                partner = partner._replace(orientation=orientation)
            own, sides = partner.sides(turns), photo.sides(turns)
            # A smaller copy may have had each side rounded.
            if abs(own[0] * sides[1] - own[1] * sides[0]) >= max(*own, *sides):
                raise UserError(
                    f"{self.folder / partners.files[index]} is {own[0]}x{own[1]}, and {images.root / name} is "
                    f"{sides[0]}x{sides[1]}. A pair must have the same shape, or the crops would not match."
                )
            pairs.append(_Pair(index, orientation, sides))
        return pairs

    def convert(self, value: _Pair) -> Image.Image:
        image = turned(self._partners.open(value.partner), value.orientation)
        return image.resize(value.sides[::-1], Image.Resampling.BICUBIC) if value.sides else image

    def digests(self, values: Sequence[_Pair]) -> np.ndarray:
        turns = np.array([pair.orientation - 1 for pair in values])
        return self._partners.digests[[pair.partner for pair in values]] ^ turns


def as_number(cell: Any) -> float | None:
    """A cell's finite value, with true and yes as 1 and false and no as 0. None for anything else."""
    text = str(cell).strip().lower()
    try:
        number = float(_TRUTH_VALUES.get(text, text))
    except ValueError:
        return None
    return number if abs(number) < _LARGEST else None  # NaN fails the comparison too.


@register_condition(COLUMNS, ColumnOptions)
class Columns(Condition):
    """Numeric columns of the label file. A value is one image's list of numbers."""

    def __init__(self, options: ColumnOptions) -> None:
        self.names = options.columns

    def values(self, images: ImageSource) -> Sequence[Any]:
        columns = []
        for name in self.names:
            cells = images.column(name)
            numbers = list(map(as_number, cells))
            columns.append(numbers)
            if None in numbers:
                at = numbers.index(None)
                cell, image = cells[at], images.root / images.files[at]
                problem = "is blank" if cell is None or not str(cell).strip() else f"is '{cell}'"
                raise UserError(f"The '{name}' of {image} {problem}. A condition needs a number, such as 0.5.")
        return [list(row) for row in zip(*columns, strict=True)]

    def convert(self, value: Any) -> Any:
        return value


def _as_columns(value: Any) -> Any:
    """Splits names at commas only, since a column's name may have a space."""
    return list(dict.fromkeys(name.strip() for item in as_list(value) for name in str(item).split(",") if name.strip()))


class ConditionConfig(ReadConfig):
    """The settings that say what each image is conditioned on, besides its class."""

    condition_images: UserPath | None = None
    """A folder with a picture of the same name for each image, such as a small copy, a sketch or a depth map."""
    condition_white_level: WhiteLevel | None = None
    """The value that stands for white in those pictures, such as 3 for the class ids 0 to 3, or 5000 for depths."""
    condition_orientation: Literal["stored", "upright"] | None = None
    """Where a photo has an EXIF rotation and its partner none: whether the partner matches it before the turn."""
    condition_columns: Annotated[list[str], BeforeValidator(_as_columns)] = []
    """Numeric columns of the label file to condition on, such as age smiling."""
    conditions: Annotated[list[str], BeforeValidator(as_items)] = []
    """The names of conditions that a plugin registers."""
    condition_options: dict[str, Any] = {}
    """Their options, as name=value."""

    @model_validator(mode="after")
    def _only_plugins_by_name(self) -> Self:
        if {IMAGE, COLUMNS} & set(self.conditions):
            raise ValueError("--conditions is for a plugin's. Use --condition-images or --condition-columns")
        return self

    def check_stored(self, stored: Mapping[str, ConditionInput], cache: Path) -> None:
        """Raises unless a cache, which holds the `stored` conditions, has all that these settings name."""
        for name, options in self.asked_conditions().items():
            if name not in stored:
                raise UserError(f"{cache} was encoded without the condition '{name}'. Give it to encode too.")
            recorded = {"columns": stored[name].names} if name == COLUMNS else stored[name].options
            if name == IMAGE:
                self.refuse_idle(["condition_images", *_OF_PAIRS], "on a latent cache, which holds its own")
            elif options != recorded:
                raise UserError(f"{cache} was encoded with {recorded}, not {options}. Encode it again.")

    def input_columns(self) -> list[str] | None:
        if not (self.condition_columns or self.conditions):
            return None
        return [*self.condition_columns, *map(str, self.condition_options.values())]

    def asked_conditions(self) -> dict[str, dict[str, Any]]:
        """The options of each condition that these settings name. Each plugin takes those options that it has."""
        asked: dict[str, dict[str, Any]] = {}
        if self.condition_images:
            asked[IMAGE] = {
                "folder": self.condition_images,
                "white_level": self.condition_white_level,
                "orientation": self.condition_orientation,
            }
        else:
            self.refuse_idle(_OF_PAIRS, "without --condition-images")
        if self.condition_columns:
            asked[COLUMNS] = {"columns": self.condition_columns}
        known = {name: CONDITIONS[name].options.model_fields for name in self.conditions}
        for key in self.condition_options:
            if not any(key in fields for fields in known.values()):
                raise UserError(f"None of --conditions has the option '{key}'.")
        for name, fields in known.items():
            own = {key: value for key, value in self.condition_options.items() if key in fields}
            asked[name] = CONDITIONS[name].with_defaults(own)
        return asked


def as_array(converted: Any, name: str, size: ImageSize, channels: int, is_named: bool = False) -> np.ndarray:
    """What a condition's `convert` gave, as a uint8 (channels, height, width) crop or a vector.

    Named quantities stay in float64 until they are standardised, since fp32 would merge timestamps, for example.
    """
    if isinstance(converted, Image.Image):
        return to_array(upright_rgb(converted), size, channels)
    vector = torch.as_tensor(converted, dtype=torch.float64 if is_named else torch.float32).detach().cpu().numpy()
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise UserError(f"The condition '{name}' must give a PIL image, or a flat sequence of finite numbers.")
    return vector


def _recorded_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options that a model keeps: all of a plugin's, and an unusual white level of paired pictures."""
    if name not in (IMAGE, COLUMNS):
        return options
    if name == IMAGE and options["white_level"] not in (None, FULL_RANGE):
        return {"white_level": options["white_level"]}
    return {}


class ConditionValues:
    """One condition, with its value and that value's digest for each image of a set."""

    def __init__(self, name: str, options: dict[str, Any], images: ImageSource, latent_channels: int) -> None:
        self.name, self.condition = name, CONDITIONS[name].create(options=options)
        self.values = self.condition.values(images)
        if len(self.values) != len(images):
            raise UserError(f"The condition '{name}' gave {len(self.values)} values for {len(images)} images.")
        self.digests = self.condition.digests(self.values)
        self.input = self._form(_recorded_options(name, options), latent_channels)

    def _first_readable(self) -> Any:
        for value in self.values[:-1]:
            with suppress(BrokenImage):  # It is reported when its own turn comes.
                return self.condition.convert(value)
        return self.condition.convert(self.values[-1])

    def _form(self, options: dict[str, Any], latent_channels: int) -> ConditionInput:
        """The form in which these values reach the model."""
        first, names = self._first_readable(), list(self.condition.names)
        if isinstance(first, Image.Image):
            return ConditionInput(is_picture=True, size=latent_channels, options=options)
        size = len(as_array(first, self.name, 1, 1))
        if not names:
            return ConditionInput(size=size, options=options)
        table = np.array([self.condition.convert(value) for value in self.values], np.float64)
        # The deviation of a constant column is rounding error, which must not be divided by.
        deviation = np.where(np.ptp(table, axis=0) == 0, 1.0, table.std(0)).tolist()
        return ConditionInput(size=size, names=names, mean=table.mean(0).tolist(), deviation=deviation, options=options)

    def read(self, indices: Sequence[int], flips: Sequence[bool], size: ImageSize, channels: int) -> Tensor:
        """Those examples' uint8 crops, flipped as their targets are, or their vectors."""
        converted = (self.condition.convert(self.values[index]) for index in indices)
        rows = [as_array(each, self.name, size, channels, bool(self.input.names)) for each in converted]
        if self.input.is_picture:
            rows = [row[..., ::-1] if flip else row for row, flip in zip(rows, flips, strict=True)]
        elif wrong := {row.shape for row in rows} - {(self.input.size,)}:
            raise UserError(f"The condition '{self.name}' gave the shapes {(self.input.size,)} and {wrong.pop()}.")
        return torch.from_numpy(np.stack(rows))


def settings_for(forms: Mapping[str, ConditionInput], pairs: Path | None) -> dict[str, Any]:
    """The fields of `ConditionConfig` that give other images these same conditions. `pairs` holds their partners."""
    of_plugins = {name: form for name, form in forms.items() if name not in (IMAGE, COLUMNS)}
    settings = {
        "condition_images": pairs,
        "condition_columns": forms[COLUMNS].names if COLUMNS in forms else [],
        "conditions": list(of_plugins),
        "condition_options": {key: value for form in of_plugins.values() for key, value in form.options.items()},
    }
    if IMAGE in forms and forms[IMAGE].options:
        settings["condition_white_level"] = forms[IMAGE].options["white_level"]
    return settings


class DropoutConfig(Settings):
    """How often training hides an example's class and its conditions from the model."""

    label_dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of examples trained with no class, which guidance needs."""
    condition_dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of examples trained without their conditions, which --condition-scale needs."""

    def dropped_inputs(
        self, forms: Mapping[str, ConditionInput], label_draw: Tensor, seed: int, step: int
    ) -> dict[str, Tensor]:
        """For each condition, true where it is dropped, in a shape that broadcasts over a batch of its values.

        As in InstructPix2Pix, all conditions go together in half of the examples whose label is dropped, and in as many
        others. Where there are several, or several named quantities, each also goes alone, so that any may be left out.

        Args:
            label_draw: For each example of the global batch, the uniform draw that decides its label's dropout.
        """
        share, masks = self.condition_dropout, {}
        start = min(self.label_dropout - min(self.label_dropout, share) / 2, 1 - share)
        for name, form in forms.items():
            dropped = ((label_draw >= start) & (label_draw < start + share))[:, None]
            if len(forms) > 1 or len(form.names) > 1:
                generator = generator_for(seed, "condition", name, step)
                dropped = dropped | (torch.rand(len(label_draw), len(form.names) or 1, generator=generator) < share)
            masks[name] = dropped[..., None, None] if form.is_picture else dropped
        return masks
