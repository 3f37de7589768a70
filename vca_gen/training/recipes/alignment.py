"""Representation alignment (REPA; Yu et al., arXiv 2410.06940), and iREPA's projector and normalisation."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.attention.mixer import from_grid, to_grid
from vca_gen.diffusion.objective import Batch
from vca_gen.evaluation.metrics.features import imagenet_normalised, load_dinov2
from vca_gen.models.config import ModelConfig
from vca_gen.models.network import Prediction
from vca_gen.runtime.devices import Precision, cast_linear_layers, computing_in, resolve_precision
from vca_gen.runtime.storage.fingerprints import digest_tensors
from vca_gen.training.loss import TERM_IMAGES, RecipeConfig, Term

_CHUNK, _PROJECTOR_WIDTH, _MEAN_REMOVED = 64, 2048, 0.6


class Teacher:
    """A frozen DINOv2 that gives alignment's targets. It is not an `nn.Module`, so that it is neither trained, saved
    nor synchronised between ranks. It moves to its input's device."""

    def __init__(self, name: str) -> None:
        self.network = load_dinov2(name, "--align-teacher").requires_grad_(False)
        self.width: int = self.network.config.hidden_size
        self.fingerprint = digest_tensors(self.network.parameters())[:12]
        self._precision: Precision = "auto"

    def prepare(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        """Moves it to the training step's device and number format, and compiles its layers if the model's are."""
        self._precision = precision
        cast_linear_layers(self.network.to(device), precision)
        if compiled:
            for layer in self.network.encoder.layer:
                layer.compile(dynamic=False)

    @torch.no_grad()
    def __call__(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        """Maps (batch, channels, height, width) uint8 images to (batch, tokens, teacher width) features. The images are
        resized so that the teacher's patches match the model's token grid."""
        device = images.device
        if self.network.device != device:
            self.network.to(device)
        sides, features = [side * self.network.config.patch_size for side in grid], []
        for chunk in images.split(_CHUNK):
            resized = F.interpolate(imagenet_normalised(chunk.expand(-1, 3, -1, -1) / 255), sides, mode="bicubic")
            with computing_in(resolve_precision(self._precision, device), device):
                tokens = self.network(pixel_values=resized).last_hidden_state
            features.append(tokens[:, -grid[0] * grid[1] :].float())  # The class token comes first.
        return torch.cat(features)


class Alignment(Term):
    """The negative cosine between the teacher's features and a projection of the stream after `block` blocks."""

    name = "align"

    def __init__(self, teacher: Teacher, model: ModelConfig, block: int, recipes: RecipeConfig) -> None:
        super().__init__()
        self.teacher, self.model_config, self.block = teacher, model, block
        self.weight, self.until, self.spatial = recipes.align_weight, recipes.align_until, recipes.align_spatial
        self.projector: nn.Module
        if self.spatial:
            self.projector = nn.Conv2d(model.width, teacher.width, 3, padding=1)
        else:
            self.projector = nn.Sequential(
                nn.Linear(model.width, _PROJECTOR_WIDTH),
                nn.SiLU(),
                nn.Linear(_PROJECTOR_WIDTH, _PROJECTOR_WIDTH),
                nn.SiLU(),
                nn.Linear(_PROJECTOR_WIDTH, teacher.width),
            )

    def wants_images(self, step: int) -> bool:
        return self.until is None or step < self.until

    def prepare(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        self.teacher.prepare(device, precision, compiled)

    def model_arguments(self, batch: Batch) -> dict[str, Any]:
        return {"hidden": self.block} if TERM_IMAGES in batch.extras else {}

    def targets(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        """The teacher's (batch, tokens, width) features, which iREPA normalises over each image."""
        features = self.teacher(images, grid)
        if self.spatial:
            features = features - _MEAN_REMOVED * features.mean(1, keepdim=True)
            features = features / (features.std(1, keepdim=True) + 1e-6)
        return features

    def forward(self, prediction: Prediction, batch: Batch) -> Tensor:
        if TERM_IMAGES not in batch.extras:
            return batch.data.new_zeros(len(batch.data))
        stream, grid = cast(Tensor, prediction.hidden), self.model_config.grid_of(batch.data.shape[2:])
        targets = self.targets(batch.extras[TERM_IMAGES], grid)
        projected = from_grid(self.projector(to_grid(stream, grid))) if self.spatial else self.projector(stream)
        return -F.cosine_similarity(projected.float(), targets, dim=-1).mean(1)
