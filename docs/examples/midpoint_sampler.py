"""The midpoint method, as a sampler for any SiT.

vca-gen sample RUN --plugin docs/examples/midpoint_sampler.py --sampler midpoint --num-sampling-steps 20
"""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

import vca_gen


@vca_gen.register_sampler("midpoint")
def midpoint(velocity: Callable[[Tensor, float], Tensor], x: Tensor, times: list[float], options: object) -> Tensor:
    for now, then in pairwise(times):
        halfway = x + (then - now) / 2 * velocity(x, now)
        x = x + (then - now) * velocity(halfway, (now + then) / 2)
    return x
