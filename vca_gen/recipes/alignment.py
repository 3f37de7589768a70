"""Representation alignment (REPA; Yu et al., arXiv 2410.06940), and iREPA's projector and normalisation."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.diffusion.base import Batch, Objective
from vca_gen.ops.tokens import from_grid, to_grid
from vca_gen.recipes.base import ModelCall, Recipe
from vca_gen.recipes.teacher import Teacher
from vca_gen.runtime.precision import Precision

_PROJECTOR_WIDTH, _MEAN_REMOVED = 2048, 0.6


class Alignment(Recipe):
    """Adds REPA's loss until step `until`: the negative cosine similarity between the teacher's features and a
    projection of the hidden state after `block` blocks."""

    def __init__(
        self,
        inner: Objective,
        teacher: Teacher,
        width: int,
        block: int,
        weight: float,
        until: int | None,
        spatial: bool,
    ) -> None:
        super().__init__(inner)
        self.teacher, self.block, self.weight, self.until, self.spatial = teacher, block, weight, until, spatial
        self.projector: nn.Module
        if spatial:
            self.projector = nn.Conv2d(width, teacher.width, 3, padding=1)
        else:
            layers = [nn.Linear(width, _PROJECTOR_WIDTH), nn.SiLU(), nn.Linear(_PROJECTOR_WIDTH, _PROJECTOR_WIDTH)]
            self.projector = nn.Sequential(*layers, nn.SiLU(), nn.Linear(_PROJECTOR_WIDTH, teacher.width))

    def _aligns_at(self, step: int) -> bool:
        return self.until is None or step < self.until

    def wants_images(self, step: int) -> bool:
        return self._aligns_at(step) or self.inner.wants_images(step)

    def prepare_frozen(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        self.teacher.prepare(device, precision, compiled)
        self.inner.prepare_frozen(device, precision, compiled)

    def extras_from_images(self, images: Tensor, step: int) -> dict[str, Tensor]:
        """Passes the images on as an extra, so that the teacher runs inside the step and its CUDA graph."""
        extras = self.inner.extras_from_images(images, step) if self.inner.wants_images(step) else {}
        return extras | ({"teacher_images": images} if self._aligns_at(step) else {})

    def look_at(self, images: Tensor) -> dict[str, Tensor]:
        features = self.teacher(images)
        if self.spatial:
            features = features - _MEAN_REMOVED * features.mean(1, keepdim=True)
            features = features / (features.std(1, keepdim=True) + 1e-6)
        return {"teacher": features}

    def needs(self, batch: Batch) -> dict[str, Any]:
        return {"hidden": self.block} if {"teacher", "teacher_images"} & batch.extras.keys() else {}

    def losses(self, trained: Callable[[], ModelCall], batch: Batch) -> dict[str, tuple[float, Tensor]]:
        if not self.needs(batch):
            return {"align": (0, batch.data.new_zeros(len(batch.data)))}
        targets = self.look_at(batch.extras["teacher_images"]) if "teacher_images" in batch.extras else batch.extras
        stream = cast(Tensor, trained().stream)
        grid = (
            self.teacher.grid_of(batch.extras["teacher_images"])
            if "teacher_images" in batch.extras
            else self.teacher.grid
        )
        projected = from_grid(self.projector(to_grid(stream, grid))) if self.spatial else self.projector(stream)
        return {"align": (self.weight, -F.cosine_similarity(projected.float(), targets["teacher"], dim=-1).mean(1))}
