"""What earlier releases offered and nothing uses any more."""

from typing import Literal

import torch

# The self-check has replaced this list of cards, which was empty.
CHECKED: tuple[tuple[int, int], ...] = ()
# The self-check now chooses among the adaLN kernel's tiles. These were the only ones.
FORWARD_TILES = {"BLOCK": 4, "num_warps": 4}
BACKWARD_TILES = {"BLOCK": 4, "CHUNK": 32, "num_warps": 4}


def is_checked(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in CHECKED


# The names of the samplers and of the features, from before a plugin could add to them.
Sampler = Literal["ddpm", "ddim", "euler", "heun", "dopri5", "sde", "sde_heun", "dpmpp", "unipc"]
FeatureSet = Literal["inception", "dinov2", "pixels"]
