"""Reads LightningDiT's latents: shards of single unscaled draws, with both flips."""

import bisect
import itertools
from pathlib import Path

import numpy as np

from vca_gen.data.dataset import CONTENT, Dataset
from vca_gen.data.labels.classes import default_class_names
from vca_gen.models.autoencoders.base import Autoencoder, read_scaling
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.progress import progress
from vca_gen.runtime.settings.image_size import size_of
from vca_gen.runtime.storage.file_digests import file_digests, remembered
from vca_gen.runtime.storage.fingerprints import digest_array
from vca_gen.runtime.storage.tensor_files import open_tensors

_STATISTICS = "latents_stats.pt"


def lightning_shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("latents_rank*_shard*.safetensors"))


class LightningCache(Dataset):
    """The dataset of LightningDiT's shards, scaled by their latents_stats.pt if present, or else as the VAE says."""

    def __init__(self, folder: Path, autoencoder: Autoencoder, num_classes: int | None) -> None:
        self._paths = lightning_shards(folder)
        labels, shapes, digests = [], set(), []
        for path in progress(self._paths, desc="opening shards"):
            with open_tensors(path) as file:
                if not {"latents", "latents_flip", "labels"} <= set(file.keys()):
                    raise UserError(f"{path} needs the tensors latents, latents_flip and labels.")
                labels.append(file.get_tensor("labels").numpy())
                shapes.add(tuple(file.get_slice("latents").get_shape()[1:]))
            digests.append(remembered(path, lambda at: {"digest": file_digests(at.parent, [at.name])})["digest"])
        self.shape, self._labels = shapes.pop(), np.concatenate(labels)
        if shapes or self.shape[0] != autoencoder.channels:
            raise UserError(
                f"The latents in {folder} are not all of --vae's {autoencoder.channels} channels and one size."
            )
        classes = num_classes or int(self._labels.max()) + 1
        if self._labels.min() < 0 or self._labels.max() >= classes:
            raise UserError(
                f"{folder} has labels from {self._labels.min()} to {self._labels.max()}, outside 0 to {classes - 1}."
            )
        self._starts = list(itertools.accumulate(map(len, labels), initial=0))
        self.class_names, self.named_classes = default_class_names(classes), False
        self.vae, self.image_size = autoencoder.source, size_of(*(side * autoencoder.stride for side in self.shape[1:]))
        has_own = (folder / _STATISTICS).is_file()
        self.scaling = read_scaling(folder / _STATISTICS, self.shape[0]) if has_own else autoencoder.scaling
        shift, scale = self.scaling or (autoencoder.shift, autoencoder.scale)
        self._shift, self._scale = np.array([shift, scale], np.float32)[..., None, None]
        self.fingerprint = {
            "data_path": f"{len(self)} rows",
            CONTENT: digest_array(np.concatenate(digests)),
            "image_size": self.image_size,
            "vae": autoencoder.fingerprint(),
            "the latents' scaling": digest_array(np.stack([self._shift, self._scale])),
        }

    def __len__(self) -> int:
        return len(self._labels)

    def all_labels(self) -> np.ndarray:
        return self._labels

    def read(self, index: int, flip: bool) -> tuple[np.ndarray, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        with open_tensors(self._paths[number]) as file:
            stored = file.get_slice("latents_flip" if flip else "latents")[index - self._starts[number]].float().numpy()
        if not (stored.any() and np.isfinite(stored).all()):
            raise UserError(f"{self._paths[number]} is damaged: a row is all zeros or not finite.")
        latent = (stored - self._shift) * self._scale
        return np.concatenate([latent, np.zeros_like(latent)]), int(self._labels[index])
