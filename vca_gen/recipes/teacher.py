"""The frozen DINOv2 whose patch features alignment aims at."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vca_gen.metrics.features import imagenet_normalised, load_dinov2
from vca_gen.runtime.precision import Precision, cast_linear_layers, computing_in, resolve_precision
from vca_gen.runtime.tensor_files import fingerprint_of

_CHUNK = 64


class Teacher:
    """A frozen DINOv2 that gives alignment's targets. It is not an `nn.Module`, so that it is neither trained, saved
    nor synchronised between ranks. It moves to its input's device."""

    def __init__(self, name: str, grid: tuple[int, int]) -> None:
        self.network, self.grid = load_dinov2(name, "--align-teacher").requires_grad_(False), grid
        self.width: int = self.network.config.hidden_size
        self.fingerprint = fingerprint_of(self.network.parameters())[:12]
        self._precision: Precision = "auto"
        self.token_side: int | None = None
        """The side of one of the model's tokens in pixels, where images come in several shapes."""

    def prepare(self, device: torch.device, precision: Precision, compiled: bool) -> None:
        """Moves it to the training step's device and number format, and compiles its layers if the model's are."""
        self._precision = precision
        cast_linear_layers(self.network.to(device), precision)
        for layer in self.network.encoder.layer if compiled else ():
            layer.compile(dynamic=False)

    def grid_of(self, images: Tensor) -> tuple[int, int]:
        """The model's token grid for these images. Under --buckets it follows their shape."""
        if self.token_side is None:
            return self.grid
        return images.shape[2] // self.token_side, images.shape[3] // self.token_side

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Maps (batch, channels, height, width) uint8 images to (batch, tokens, teacher width) features. The images are
        resized so that the teacher's patches match the model's token grid."""
        device = images.device
        if self.network.device != device:
            self.network.to(device)
        grid = self.grid_of(images)
        sides, features = [side * self.network.config.patch_size for side in grid], []
        for chunk in images.split(_CHUNK):
            resized = F.interpolate(imagenet_normalised(chunk.expand(-1, 3, -1, -1) / 255), sides, mode="bicubic")
            with computing_in(resolve_precision(self._precision, device), device):
                tokens = self.network(pixel_values=resized).last_hidden_state
            features.append(tokens[:, -grid[0] * grid[1] :].float())  # The class token comes first.
        return torch.cat(features)
