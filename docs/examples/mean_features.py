"""A feature extractor: the mean colour of each cell of a coarse grid. Its distance is fd_means.

vca-gen evaluate --ckpt RUN --ref IMAGES --plugin docs/examples/mean_features.py --features means
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

import vca_gen


class Options(vca_gen.Settings):
    cells: int = 2
    """The side of the grid."""


@vca_gen.register_features("means", Options)
def means(options: Options) -> Callable[[Tensor], Tensor]:
    return lambda images: F.adaptive_avg_pool2d(images / 255, options.cells).flatten(1)
