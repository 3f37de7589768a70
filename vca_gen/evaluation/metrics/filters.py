"""Features from seeded random convolutions. They need no download, and see texture as well as layout."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIDE, _WIDTHS, _LAYOUT_FEATURES = 32, (32, 64, 64), 64


class RandomFilters(nn.Module):
    """From (batch, 3, height, width) in [0, 1] to (batch, 128).

    Half of the features say how strongly each filter of the first two scales answers, which tells noise and blur from
    real texture. The other half are a projection of the last layer's 4 x 4 map.
    """

    size = 16 + _WIDTHS[0] + 16 + _LAYOUT_FEATURES

    def __init__(self) -> None:
        super().__init__()
        random = np.random.RandomState(0)  # The one generator whose numbers NumPy promises never to change.

        def drawn(*shape: int, finds_edges: bool = False) -> nn.Parameter:
            weight = torch.from_numpy(random.standard_normal(shape)).float()
            if finds_edges:
                weight -= weight.mean((2, 3), keepdim=True)
            return nn.Parameter(weight * (2 / weight[0].numel()) ** 0.5, requires_grad=False)

        first, second, third = _WIDTHS
        self.finest, self.fine = drawn(16, 3, 3, 3, finds_edges=True), drawn(first, 3, 3, 3, finds_edges=True)
        self.colours = drawn(8, 3, 1, 1)
        self.middle, self.coarse = drawn(second, first + 8, 3, 3), drawn(third, second, 3, 3)
        self.layout = drawn(_LAYOUT_FEATURES, third * 16)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        large, small = (
            2 * F.interpolate(images, side, mode="bilinear", antialias=True) - 1 for side in (2 * _SIDE, _SIDE)
        )
        # A ReLU that stops just short of zero, whose root would take a slow path.
        finest = F.conv2d(large, self.finest).clamp_(min=1e-16)
        fine = F.conv2d(F.pad(small, [1] * 4, "replicate"), self.fine).clamp_(min=1e-16)
        joined = torch.cat([4 * fine, F.conv2d(small, self.colours)], dim=1)
        middle = F.conv2d(F.max_pool2d(joined, 2), self.middle, padding=1).relu()
        coarse = F.avg_pool2d(F.conv2d(F.max_pool2d(middle, 2), self.coarse, padding=1).relu(), 2)
        # The root makes faint noise on a plain background count.
        textures = [12 * each.sqrt().mean((2, 3)) for each in (finest, fine)]
        return torch.cat([*textures, middle[:, :16].mean((2, 3)), F.linear(coarse.flatten(1), self.layout)], dim=1)
