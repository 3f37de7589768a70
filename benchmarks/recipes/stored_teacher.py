"""A teacher that looks its features up. At the comparison's size the real one costs ten times the whole student."""

import hashlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from vca_gen import open_dataset
from vca_gen.runtime.progress import progress
from vca_gen.training.recipes.alignment import Teacher


def _key(image: torch.Tensor) -> str:
    return hashlib.sha256(image.contiguous().numpy()).hexdigest()


def stored_teacher(name: str, grid: tuple[int, int], cache: Path, path: Path) -> AbstractContextManager[Any]:
    """A context in which runs on this cache take that teacher's features from `path`, which is made if need be."""
    teacher = Teacher(name)
    if not path.exists():
        examples, features = open_dataset(cache), {}
        examples.find_images(None)
        for index in progress(range(len(examples)), desc="running the teacher", unit=" images"):
            views = examples.images_of([index, index], [False, True])
            features |= {_key(view): seen.half() for view, seen in zip(views, teacher(views, grid), strict=True)}
        save_file(features, path)
    stored = load_file(path)

    def look_up(_teacher: Teacher, images: torch.Tensor, _grid: tuple[int, int]) -> torch.Tensor:
        return torch.stack([stored[_key(image)] for image in images.cpu()]).to(images.device, torch.float32)

    return mock.patch.object(Teacher, "__call__", look_up)
