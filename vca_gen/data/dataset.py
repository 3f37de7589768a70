"""The dataset interface that training uses, a view of one by indices, and the dataset of images."""

import copy
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor

from vca_gen.data.conditions import ConditionConfig, ConditionValues
from vca_gen.data.images import FULL_RANGE
from vca_gen.data.labels.decision import describe_classes
from vca_gen.data.sources.base import ImageSource
from vca_gen.data.sources.containers import open_images
from vca_gen.models.autoencoders.base import Autoencoder, Scaling
from vca_gen.models.autoencoders.diffusers_vae import ScalingChoice
from vca_gen.models.autoencoders.names import PIXELS
from vca_gen.models.autoencoders.registry import load_autoencoder
from vca_gen.models.config import ConditionInput, meanings
from vca_gen.runtime.devices import Precision
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.runtime.seeds import batch_indices, generator_for
from vca_gen.runtime.settings.base import UserPath
from vca_gen.runtime.settings.image_size import ImageSize
from vca_gen.runtime.storage.fingerprints import digest_array

log = logging.getLogger(__name__)
# The key in `Dataset.fingerprint` that holds the fingerprint of the examples themselves.
CONTENT = "the data's content"
_DESCRIPTION = (
    "class_names", "named_classes", "image_size", "shape", "inputs", "vae", "autoencoder", "scaling", "fingerprint",
    "can_flip",
)  # fmt: skip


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
    fingerprint: dict[str, Any]
    """The values that must not change when a run resumes, keyed by the setting behind each."""
    autoencoder: Autoencoder | None = None
    scaling: Scaling | None = None
    """The latents' per-channel scaling, or None where it is the VAE's scalar factors."""
    named_classes: bool = True
    """False where the class names are placeholders, so that only their order means anything."""
    can_flip: bool = True
    digests: np.ndarray | None = None
    """The digest of each example's file, for data in which single files can be replaced."""
    inputs: dict[str, ConditionInput] = {}
    """The form of each condition that the model takes beside an example and its label."""
    budget: ImageSize | None = None
    """Where the examples have several shapes, the --image-size that those were chosen for."""

    def describe_as(self, other: "Dataset") -> None:
        """Takes over the description of a dataset that this one is made from."""
        for name in _DESCRIPTION:
            setattr(self, name, getattr(other, name))

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        rows, labels = self.read_batch([range(len(self))[index]], [False])
        return self.latents(rows, torch.randn(1, *self.shape))[0], int(labels)

    @property
    def by_shape(self) -> list["Dataset"]:
        """The examples in datasets of one shape each. Batches are read from those."""
        return [self]

    @property
    def encoder(self) -> str | None:
        """The fingerprint of the VAE that makes the latents, where it is known."""
        found = str(self.fingerprint.get("vae"))
        return found if found.startswith("encoder ") else None

    @property
    def picture_channels(self) -> int:
        """The channels of the pictures behind the examples."""
        if self.autoencoder:
            return self.autoencoder.image_channels
        return self.shape[0] if self.vae == PIXELS else 3

    def step_examples(self, batch_size: int, seed: int, step: int, balanced: bool = False) -> tuple["Dataset", Tensor]:
        """The dataset of one shape that a step reads, and the indices of its global batch there. If it is `balanced`,
        its classes take turns, and each gives a random example."""
        if not balanced:
            return self, batch_indices(len(self), batch_size, seed, step)
        by_class, starts, counts = self._sorted_by_class
        classes = batch_indices(len(counts), batch_size, seed, step)
        draws = torch.randint(2**62, (batch_size,), generator=generator_for(seed, "balance", step))
        return self, by_class[starts[classes] + draws % counts[classes]]

    @functools.cached_property
    def _sorted_by_class(self) -> tuple[Tensor, Tensor, Tensor]:
        """The examples' indices in order of class, and where each class that has any starts, and how many it has."""
        labels, by_class = self.read_labels().sort(stable=True)
        counts = labels.unique_consecutive(return_counts=True)[1]
        return by_class, counts.cumsum(0) - counts, counts

    def read_labels(self) -> Tensor:
        """Every example's label, even where that means reading them all."""
        if (labels := self.all_labels()) is not None:
            return torch.tensor(labels).long()
        batches = progress(torch.arange(len(self)).split(256), desc="reading labels", unit=" batches")
        return torch.cat([self.read_batch(batch.tolist(), [False] * len(batch))[1] for batch in batches])

    def all_labels(self) -> np.ndarray | None:
        """Every example's label, or None where that would mean opening a file for each."""
        return None

    def picture_digests(self) -> np.ndarray | None:
        """The digest of the file that each example is, or was encoded from. None where that is unknown."""
        return self.digests

    def file_of(self, index: int) -> tuple[ImageSource, int]:
        """Where `decodes_files` holds: the container of an example's picture, and its index there."""
        raise NotImplementedError

    def subset(self, indices: np.ndarray) -> "Dataset":
        return Subset(self, indices)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int] | None:
        """One example and its label: uint8 pixels, or a posterior's mean and deviation if `autoencoder` is None.

        None for a broken image that the user asked to skip.
        """
        raise NotImplementedError

    def decodes_files(self, with_images: bool) -> bool:
        """Whether reading a batch, with or without `images_of`, decodes image files, which takes many cores."""
        return False

    def _first_readable(self, start: int, flip: bool) -> tuple[np.ndarray, int]:
        """A skipped image is replaced by the next good one, so that no other example moves."""
        for offset in range(len(self)):
            if example := self.read((start + offset) % len(self), flip):
                return example
        raise UserError("No image of this set can be read.")

    def read_batch(self, indices: list[int], flips: list[bool], pinned: bool = False) -> tuple[Tensor, Tensor]:
        """Rows, (batch, channels, height, width), and their labels. `pinned` says that they are bound for a GPU."""
        rows, labels = zip(*map(self._first_readable, indices, flips), strict=True)
        return torch.from_numpy(np.stack(rows)), torch.tensor(labels)

    def find_images(self, folder: Path | None) -> None:
        """Prepares for `images_of`, or raises if there are no images. `folder` is where a cache's images are now."""
        raise UserError(
            "Alignment needs the images, and this cache does not record them. Make one with vca-gen encode."
        )

    def has_images(self, folder: Path | None) -> bool:
        """Whether the picture behind every example can be read. It then has prepared for `images_of`."""
        return self.autoencoder is not None

    def read_inputs(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        """A batch of each of `inputs`, which `encoded_inputs` then turns into what the model takes."""
        return {}

    def images_of(self, indices: list[int], flips: list[bool]) -> Tensor:
        """For a cache: the uint8 pixels behind those rows, with the same crop and flip."""
        raise NotImplementedError

    def latents(self, rows: Tensor, noise: Tensor) -> Tensor:
        """Samples latents, in the shape of `noise`, from the posteriors of rows that `read_batch` gave."""
        moments = rows if self.autoencoder is None else self.autoencoder.moments(rows)
        mean, spread = moments.chunk(2, dim=1)
        return torch.addcmul(mean, spread, noise)


def encoded_inputs(inputs: Mapping[str, Tensor], autoencoder: Any) -> dict[str, Tensor]:
    """A batch of each input as the model takes it. uint8 pictures become the means of their posteriors."""
    return {name: autoencoder.means(rows) if rows.dtype == torch.uint8 else rows for name, rows in inputs.items()}


class Subset(Dataset):
    """The examples of `whole` at `indices`."""

    def __init__(self, whole: Dataset, indices: np.ndarray) -> None:
        self.whole, self.indices = whole, indices
        self.describe_as(whole)
        self.digests = None if whole.digests is None else whole.digests[indices]

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int] | None:
        return self.whole.read(int(self.indices[index]), flip)

    def read_batch(self, indices: list[int], flips: list[bool], pinned: bool = False) -> tuple[Tensor, Tensor]:
        if self.decodes_files(with_images=False):  # A broken file must be replaced by one of this subset.
            return super().read_batch(indices, flips)
        return self.whole.read_batch(self.indices[indices].tolist(), flips, pinned)

    def read_inputs(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        return self.whole.read_inputs(self.indices[indices].tolist(), flips)

    def images_of(self, indices: list[int], flips: list[bool]) -> Tensor:
        return self.whole.images_of(self.indices[indices].tolist(), flips)

    def decodes_files(self, with_images: bool) -> bool:
        return self.whole.decodes_files(with_images)

    def find_images(self, folder: Path | None) -> None:
        self.whole.find_images(folder)

    def has_images(self, folder: Path | None) -> bool:
        return self.whole.has_images(folder)

    def all_labels(self) -> np.ndarray | None:
        labels = self.whole.all_labels()
        return None if labels is None else labels[self.indices]

    def picture_digests(self) -> np.ndarray | None:
        digests = self.whole.picture_digests()
        return None if digests is None else digests[self.indices]

    def file_of(self, index: int) -> tuple[ImageSource, int]:
        return self.whole.file_of(int(self.indices[index]))


def content_of(digests: np.ndarray, of_inputs: Sequence[np.ndarray]) -> str:
    """The fingerprint of a set's images and their inputs, from the digests of each."""
    return digest_array(np.concatenate([digests, *of_inputs]))


class ImageDataset(Dataset):
    """A dataset of images, which are decoded and cropped when read, and encoded by `latents`."""

    autoencoder: Autoencoder
    digests: np.ndarray

    def __init__(
        self,
        config: ImageConfig,
        loaded: Autoencoder | None = None,
        scaling: ScalingChoice = "config",
        source: ImageSource | None = None,
    ) -> None:
        self.source = source = source or open_images(config.data_path, config, labels=config.labels)
        log.info(describe_classes(len(source), source.class_names, config.data_path, source.origin))
        source.require_white_level()
        self.class_names, self.named_classes, self.digests = source.class_names, source.named_classes, source.digests
        self.autoencoder = loaded or load_autoencoder(config.vae, config.channels, config.vae_precision, scaling)
        if self.autoencoder.is_approximate:
            raise UserError(f"--vae {config.vae} is only for looking at samples. Train with the VAE that it imitates.")
        self.vae, self.scaling = self.autoencoder.source, self.autoencoder.scaling
        self.image_size, self.shape = config.image_size, self.autoencoder.latent_shape(config.image_size)
        self.input_values = {
            name: ConditionValues(name, options, source, self.shape[0])
            for name, options in config.asked_conditions().items()
        }
        self.inputs = {name: each.input for name, each in self.input_values.items()}
        self.fingerprint = {
            "data_path": source.listing(),
            CONTENT: content_of(self.digests, [each.digests for each in self.input_values.values()]),
            "image_size": config.image_size,
            "vae": self.autoencoder.fingerprint(),
            "exif_rotate": source.decoding.exif_rotate,
            "colour_profiles": source.decoding.colour_profiles,
            **config.model_dump(include={"split", "image_column"}, exclude_none=True),
        }
        if config.white_level not in (None, FULL_RANGE):
            self.fingerprint["white_level"] = config.white_level
        if self.inputs:
            self.fingerprint["conditions"] = meanings(self.inputs)

    def read_inputs(self, indices: list[int], flips: list[bool]) -> dict[str, Tensor]:
        size, channels = self.image_size, self.autoencoder.image_channels
        return {name: each.read(indices, flips, size, channels) for name, each in self.input_values.items()}

    def __len__(self) -> int:
        return len(self.digests)

    def find_images(self, folder: Path | None) -> None:
        pass

    def decodes_files(self, with_images: bool) -> bool:
        return True

    def file_of(self, index: int) -> tuple[ImageSource, int]:
        return self.source, index

    def at_size(self, image_size: ImageSize) -> Self:
        """The same images, cropped to another size."""
        resized = copy.copy(self)
        resized.image_size, resized.shape = image_size, self.autoencoder.latent_shape(image_size)
        resized.fingerprint = self.fingerprint | {"image_size": image_size}
        return resized

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int] | None:
        pixels = self.source.read(index, self.image_size, self.autoencoder.image_channels)
        if pixels is None:
            return None
        if flip:
            pixels = pixels[..., ::-1]
        return pixels, int(self.source.labels[index])

    def all_labels(self) -> np.ndarray:
        return self.source.labels

    def expect_any_order(self) -> None:
        """Prepares for training, which reads at random, or raises where that cannot be done."""
        source = self.source
        if self.inputs and source.config.skip_broken:
            # The image that stood in for a broken one would get the broken one's conditions.
            if None in source.all_headers():
                raise UserError("With conditions, only vca-gen encode can skip broken images. Train from its cache.")
            source.config = source.config.replace(skip_broken=False)
        source.expect_any_order()
