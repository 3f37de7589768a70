"""The dataset interface that training uses, and its implementation for images."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor

from vca_gen.autoencoders.base import Autoencoder, Scaling
from vca_gen.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.autoencoders.registry import load_autoencoder
from vca_gen.conditions.base import ConditionInput, meanings
from vca_gen.data.conditions import ConditionConfig, ConditionValues
from vca_gen.data.labels.decision import describe_classes
from vca_gen.data.sources.containers import open_images
from vca_gen.data.sources.subset import Subset
from vca_gen.runtime.content import digest_array
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.precision import Precision
from vca_gen.runtime.settings import UserPath

log = logging.getLogger(__name__)
T = TypeVar("T")
# The key in `Dataset.identity` that holds the fingerprint of the examples themselves.
CONTENT = "the data's content"


class ImageConfig(ConditionConfig):
    """The settings that say where the images are, and how to crop and encode them."""

    data_path: UserPath
    """Your images, as class folders, or as zip, tar or parquet files. Training also takes a latent cache."""
    labels: str | None = None
    """A CSV, text or JSON-lines file that gives each image's class. none ignores the set's own label files and columns.
    folders takes each top folder or archive for a class, and subfolders the folders inside those."""
    image_size: ImageSize = 256
    """The side of the centre crop, or its height and width, as in 256x384. A latent cache knows its own."""
    buckets: bool = False
    """Crop each image to the nearest of five aspect ratios, each with at most the area of --image-size."""
    vae: str = "ema"
    """ema, mse, a hub id, a folder, or none for pixels. A latent cache knows its own."""
    channels: Annotated[Literal[1, 3], BeforeValidator(lambda value: {"1": 1, "3": 3}.get(str(value), value))] = 3
    """With --vae none: 1 for grey, 3 for colour."""
    vae_precision: Precision = "auto"
    """The VAE's number format. auto is tf32."""


class Dataset(torch.utils.data.Dataset):
    """Labelled examples that can be read in any order, from several threads.

    `data[i]` is a float tensor as the model sees it, and its label. Under a VAE it is a fresh draw from the posterior.
    """

    class_names: list[str]
    image_size: ImageSize
    vae: str
    shape: tuple[int, int, int]
    """One example's (channels, height, width), as the model sees it."""
    identity: dict[str, Any]
    """The values that must not change when a run resumes, keyed by the setting behind each."""
    autoencoder: Autoencoder | None = None
    scaling: Scaling | None = None
    """The latents' per-channel scaling, or None where it is the VAE's scalar factors."""
    named_classes: bool = True
    """False where the class names are placeholders, so that only their order means anything."""
    digests: np.ndarray | None = None
    """The digest of each example's file, for data in which single files can be replaced."""
    conditions: dict[str, ConditionInput] = {}
    """What each example is conditioned on, besides its class."""

    def describe_as(self, other: "Dataset") -> None:
        """Takes over the description of a dataset that this one is made from."""
        self.class_names, self.named_classes, self.identity = other.class_names, other.named_classes, other.identity
        self.image_size, self.shape, self.conditions = other.image_size, other.shape, other.conditions
        self.vae, self.autoencoder, self.scaling = other.vae, other.autoencoder, other.scaling

    @property
    def buckets(self) -> list["Dataset"]:
        """The examples in datasets of one shape each. Batches are read from those."""
        return [self]

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        rows, labels = self.read_batch([range(len(self))[index]], [False])
        return self.latents(rows, torch.randn(1, *self.shape))[0], int(labels)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        """One example and its label: uint8 pixels, or a posterior's mean and deviation if `autoencoder` is None."""
        raise NotImplementedError

    def read_first(self, among: Any, start: int, flip: bool) -> tuple[np.ndarray, int]:
        """Reads example `among[start]`, or where broken images are skipped the next good one of `among`."""
        return self.read(int(among[start]), flip)

    def expect_any_order(self) -> None:
        """Raises where examples can be read only in order."""

    def decodes_files(self, with_images: bool) -> bool:
        """Whether reading a batch, with or without `images_of`, decodes image files, which takes many cores."""
        return False

    def read_batch(self, indices: list[int], flips: list[bool]) -> tuple[Tensor, Tensor]:
        rows, labels = zip(*map(self.read, indices, flips), strict=True)
        return torch.from_numpy(np.stack(rows)), torch.tensor(labels)

    def read_conditions(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        """A batch of each condition, which `conditions.encoded` turns into the model's input."""
        return {}

    def find_images(self, folder: Path | None) -> None:
        """Prepares for `images_of`, or raises if there are no images. `folder` is where a cache's images are now."""
        raise UserError(
            "Alignment needs the images, and this cache does not record them. Make one with vca-gen encode."
        )

    def images_of(self, indices: list[int], flips: list[bool], rows: Tensor) -> Tensor:
        """The uint8 pixels behind rows that `read_batch` gave, with the same crop and flip."""
        raise NotImplementedError

    def latents(self, rows: Tensor, noise: Tensor) -> Tensor:
        """Samples latents, in the shape of `noise`, from the posteriors of rows that `read_batch` gave."""
        mean, spread = (rows if self.autoencoder is None else self.autoencoder.moments(rows)).chunk(2, dim=1)
        return torch.addcmul(mean, spread, noise)


def content_of(digests: np.ndarray, of_conditions: Sequence[np.ndarray]) -> str:
    """The fingerprint of a set's images and conditions, from the digests of each."""
    return digest_array(np.concatenate([digests, *of_conditions]))


class ImageDataset(Dataset):
    """A dataset of images, which are decoded and cropped when read, and encoded by `latents`."""

    autoencoder: Autoencoder
    digests: np.ndarray

    def __init__(
        self, config: ImageConfig, loaded: Autoencoder | None = None, scaling: ScalingChoice = "config"
    ) -> None:
        self.folder = open_images(config.data_path, config, labels=config.labels)
        log.info(describe_classes(len(self.folder), self.folder.class_names, config.data_path, self.folder.origin))
        self.autoencoder = loaded or load_autoencoder(config.vae, config.channels, config.vae_precision, scaling)
        self.scaling = self.autoencoder.scaling
        self.class_names, self.image_size, self.vae = (
            self.folder.class_names,
            config.image_size,
            self.autoencoder.source,
        )
        self.shape = self.autoencoder.latent_shape(config.image_size)
        self.condition_values = {
            name: ConditionValues.find(name, options, self.folder, self.shape[0])
            for name, options in config.asked_conditions().items()
        }
        self.conditions = {name: each.input for name, each in self.condition_values.items()}
        self.named_classes, self.digests = self.folder.named_classes, self.folder.digests
        self.identity = {
            "data_path": self.folder.fingerprint(),
            CONTENT: content_of(self.digests, [each.digests for each in self.condition_values.values()]),
            "image_size": config.image_size,
            "vae": self.autoencoder.fingerprint(),
            "exif_rotate": config.exif_rotate,
        }
        self.identity |= config.model_dump(include={"split", "image_column"}, exclude_none=True)
        self.identity |= {"conditions": meanings(self.conditions)} if self.conditions else {}

    def subset(self, indices: np.ndarray, image_size: ImageSize) -> Self:
        """Those examples alone, cropped to another size."""
        part = copy.copy(self)
        part.folder, part.digests = Subset(self.folder, indices), self.digests[indices]
        part.image_size, part.shape = image_size, self.autoencoder.latent_shape(image_size)
        part.condition_values = {name: each.subset(indices) for name, each in self.condition_values.items()}
        part.identity = self.identity | {"data_path": part.folder.fingerprint(), "image_size": image_size}
        return part

    def read_conditions(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        size = self.image_size, self.autoencoder.image_channels
        return {name: each.read(indices, flips, *size) for name, each in self.condition_values.items()}

    def __len__(self) -> int:
        return len(self.folder)

    def find_images(self, folder: Path | None) -> None:
        pass

    def decodes_files(self, with_images: bool) -> bool:
        return True

    def images_of(self, indices: list[int], flips: list[bool], rows: Tensor) -> Tensor:
        return rows

    def pixels(self, index: int) -> np.ndarray | None:
        return self.folder.read(index, self.image_size, self.autoencoder.image_channels)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        return self.read_first(range(len(self)), index, flip)

    def expect_any_order(self) -> None:
        if self.conditions and self.folder.config.skip_broken:
            raise UserError("With conditions, only vca-gen encode takes --skip-broken. Train from its cache.")
        self.folder.expect_any_order()

    def read_first(self, among: Any, start: int, flip: bool) -> tuple[np.ndarray, int]:
        """Reads `among[start]`. A skipped image is replaced by the next good one, so that no other example moves."""
        for offset in range(len(among)):
            candidate = int(among[(start + offset) % len(among)])
            if (pixels := self.pixels(candidate)) is not None:
                return pixels[..., ::-1] if flip else pixels, int(self.folder.labels[candidate])
        raise UserError(f"No image in {self.folder.root} can be read.")


def as_first_recorded(attempt: Callable[[bool], T], is_as_recorded: Callable[[T], bool]) -> T:
    """Opens images the way a run or cache recorded them, retrying with the top folders as the classes.

    Earlier releases took each top folder for a class, whatever lay beside or in it.

    Args:
        attempt: Opens the images, under `--labels folders` if its argument is true.
        is_as_recorded: Whether that gave the images and classes which the work has recorded.
    """
    try:
        if is_as_recorded(found := attempt(False)):
            return found
        refusal = None
    except UserError as error:
        refusal = error
    with suppress(UserError):
        if is_as_recorded(literal := attempt(True)):
            log.info("The classes are the top folders, as they were when this work began.")
            return literal
    log.warning(
        "An earlier release began this work, and may have read these images or their labels differently. "
        "--label-column, --image-column and --labels say how to read them."
    )
    if refusal:
        raise refusal
    return found
