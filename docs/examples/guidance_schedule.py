"""Guidance that grows from none at pure noise to --cfg-scale at the clean image.

vca-gen sample RUN --plugin docs/examples/guidance_schedule.py --guidance ramp --guidance-options power=2
"""

from torch import Tensor

import vca_gen


class Options(vca_gen.Settings):
    power: float = 1.0
    """Above 1, guidance comes in later. At 0 this is ordinary classifier-free guidance."""


@vca_gen.register_guidance("ramp", Options)
def ramp(conditional: Tensor, unconditional: Tensor, scale: float, noise_level: float, options: Options) -> Tensor:
    now = 1 + (scale - 1) * (1 - noise_level) ** options.power
    return unconditional + now * (conditional - unconditional)
