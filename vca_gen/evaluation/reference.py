"""The real side of a comparison: ADM's files, a statistics file, or images."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vca_gen.data.likeness.pictures import Shapes
from vca_gen.data.likeness.store import PictureStore
from vca_gen.data.sources import npz
from vca_gen.data.sources.base import ReadConfig
from vca_gen.data.sources.containers import holds_images
from vca_gen.data.sources.shard_sets import matching
from vca_gen.evaluation.image_sets import ImageSet
from vca_gen.evaluation.metrics.features import Extractor, Inception
from vca_gen.evaluation.metrics.frechet import Gaussian
from vca_gen.evaluation.scorer.yardsticks import measure_real
from vca_gen.evaluation.summary import Summariser, Summary
from vca_gen.runtime.errors import UserError, suggestion
from vca_gen.runtime.storage.download import RemoteFile
from vca_gen.runtime.storage.files import atomic_write, require_known_version, user_path
from vca_gen.runtime.storage.fingerprints import sha256_of

STATISTICS_VERSION = 2
# As many as ADM keeps for precision and recall.
MOST_POINTS = 10_000
_MOST_CLASS_POINTS = 100_000
_ADM = "https://openaipublic.blob.core.windows.net/diffusion/jul-2021/ref_batches/imagenet"
NAMED = {
    "imagenet256": RemoteFile(
        f"{_ADM}/256/VIRTUAL_imagenet256_labeled.npz",
        "--ref",
        "b32732719497e42660a9affb4a966068cba0855ac449b82015e34ec376d20758",
    ),
    "imagenet512": RemoteFile(f"{_ADM}/512/VIRTUAL_imagenet512.npz", "--ref"),
}
_KEYS = {"main": ("mu", "sigma"), "spatial": ("mu_s", "sigma_s")}


def locate(name: str) -> Path:
    if name in NAMED:
        return NAMED[name].fetch()
    if not (path := user_path(name)).exists() and not matching(path):
        raise UserError(f"The reference {name} does not exist.{suggestion(name, NAMED)}")
    return path


def is_set_of_images(name: str) -> bool:
    """Whether a reference holds images and no statistics."""
    if name in NAMED:
        return False
    path = locate(name)
    return holds_images(path) or (not npz.read_arrays(path, ("mu",)) and bool(npz.image_shape(path)))


def summarise_images(
    images: ImageSet, extractor: Extractor, most_of_a_class: int = 0, store: PictureStore | None = None
) -> Summary:
    """The `store` keeps the features of a set that is small enough, and gives those that it has."""
    summariser = Summariser(images.count, MOST_POINTS, most_of_a_class)
    batches: Iterable[dict[str, torch.Tensor]]
    if store and images.count <= MOST_POINTS:
        batches = [rows for rows in [store.rows(images.pictures)] if len(rows["indices"])]
    else:
        batches = (measure_real(batch, extractor, images.shapes) | {"indices": own} for batch, own in images.batches())
    for batch in batches:
        summariser.add(batch | {"labels": images.labels[batch["indices"]]})
    summary = summariser.summary()
    summary.origin = images.describe() | {"count": summary.count, "extractor": extractor.fingerprint}
    return summary


def write_statistics(path: Path, summary: Summary) -> None:
    arrays: dict[str, Any] = {}
    for name, gaussian in summary.gaussians.items():
        arrays |= {key: tensor.numpy() for key, tensor in zip(_KEYS[name], gaussian, strict=True)}
    if summary.points is not None:
        arrays["points"] = summary.points.numpy()
        arrays["is_distinct"] = summary.distinct_points().numpy()
    # Provenance comes first and lists the other arrays, so that a damaged zip directory cannot lose one unnoticed.
    provenance = json.dumps(summary.origin | {"format_version": STATISTICS_VERSION, "arrays": list(arrays)})
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.savez(file, provenance=provenance, **arrays)


def _check_extractor(path: Path, recorded: dict[str, Any] | None, size: int, extractor: Extractor) -> None:
    ours = extractor.fingerprint
    if recorded and (recorded["name"], recorded["weights"]) != (ours["name"], ours["weights"]):
        if recorded["name"] == ours["name"]:
            other = f"other {ours['name']} weights"
        else:
            other = f"--features {recorded['model' if recorded['name'] == 'timm' else 'name']}"
        raise UserError(f"{path} was made with {other}. Use the same, or make it again with vca-gen stats.")
    if extractor.size not in (None, size):
        whose = " (Inception)" if size == Inception.size else ""
        raise UserError(
            f"{path} holds statistics of {size} features{whose}, but --features "
            f"{ours['name']} gives {extractor.size}. Make a reference for them with vca-gen stats."
        )


def _stored_gaussian(path: Path, arrays: dict[str, np.ndarray], keys: tuple[str, str]) -> Gaussian:
    stored = [arrays.get(key, np.empty(0)) for key in keys]
    if any(array.dtype.kind not in "fiu" for array in stored):
        raise UserError(f"{' and '.join(keys)} in {path} must hold numbers.")
    mean, covariance = (torch.from_numpy(array.astype(np.float64)) for array in stored)
    if mean.ndim != 1 or covariance.shape != mean.shape * 2 or not (covariance + mean).isfinite().all():
        raise UserError(f"{path} needs a finite vector {keys[0]} and a square matrix {keys[1]} of its size.")
    return Gaussian(mean, covariance)


def _stored(path: Path, arrays: dict[str, np.ndarray], extractor: Extractor, config: ReadConfig) -> Summary:
    origin = json.loads(str(arrays.get("provenance", "{}")))
    require_known_version(origin.pop("format_version", 0), STATISTICS_VERSION, path)
    if lost := [name for name in origin.pop("arrays", []) if name not in arrays]:
        raise UserError(f"{path} is damaged: it has lost {lost[0]}. Make it again with vca-gen stats.")
    gaussians = {name: _stored_gaussian(path, arrays, keys) for name, keys in _KEYS.items() if keys[0] in arrays}
    _check_extractor(path, origin.get("extractor"), len(gaussians["main"].mean), extractor)
    points = torch.from_numpy(arrays["points"]) if "points" in arrays else None
    is_distinct = torch.from_numpy(arrays["is_distinct"]) if "is_distinct" in arrays else None
    if points is None and isinstance(extractor, Inception) and npz.image_shape(path):
        images = ImageSet(path, config)
        points = summarise_images(images, extractor).points
        origin["image_size"] = images.size
    return Summary(
        origin.get("count"), gaussians, points, origin=origin | {"statistics": "stored"}, is_distinct=is_distinct
    )


def load_reference(
    name: str,
    extractor: Extractor,
    config: ReadConfig,
    shapes: Shapes,
    images: ImageSet | None = None,
    by_class: bool = False,
    store: PictureStore | None = None,
) -> Summary:
    """The reference's summary, from its stored statistics if it has any, or else from its images.

    ADM's statistics cover all of ImageNet, and the images in its files serve only for precision and recall.
    `images` are the reference's, where they are open already. With `by_class` the summary holds each class's features.
    """
    if name in NAMED and not isinstance(extractor, Inception):
        raise UserError(f"{name} holds Inception statistics. For other features, run vca-gen stats on the images.")
    path = locate(name)
    wanted = (*_KEYS["main"], *_KEYS["spatial"], "points", "is_distinct", "provenance")
    arrays = npz.read_arrays(path, wanted) if not holds_images(path) else {}
    if "provenance" in arrays and "mu" not in arrays and not npz.image_shape(path):
        raise UserError(f"{path} is damaged: it has lost mu. Make it again with vca-gen stats.")
    most_of_a_class = max(2, _MOST_CLASS_POINTS // len(images.class_names)) if images and by_class else 0
    if "mu" in arrays:
        if len(shapes.drawn) > 1:
            raise UserError(
                f"This model draws several shapes, and {name} holds the statistics of one. Give the images as --ref, "
                "or score one shape with --image-size."
            )
        summary = _stored(path, arrays, extractor, config)
        if images and by_class:
            summary.by_class = summarise_images(images, extractor, most_of_a_class).by_class
    else:
        summary = summarise_images(images or ImageSet(path, config, shapes), extractor, most_of_a_class, store)
    summary.origin |= {
        "name": name,
        "sha256": None if holds_images(path) else sha256_of(path),
        "count": summary.count,
        "precision_recall_count": None if summary.points is None else len(summary.points),
    }
    size = shapes.drawn[0]
    if summary.origin.get("image_size", size) != size:
        raise UserError(
            f"{name} holds statistics of {summary.origin['image_size']} px images, and the samples have {size} px. "
            f"Give the images as the reference, or run vca-gen stats on them with --image-size {size}."
        )
    return summary
