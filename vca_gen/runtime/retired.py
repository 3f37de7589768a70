"""What the first release offered and nothing uses any more."""

import torch

# The self-check has replaced this list of cards, which was empty.
CHECKED: tuple[tuple[int, int], ...] = ()
# The self-check now chooses among the adaLN kernel's tiles. These were the only ones.
FORWARD_TILES = {"BLOCK": 4, "num_warps": 4}
BACKWARD_TILES = {"BLOCK": 4, "CHUNK": 32, "num_warps": 4}


def is_checked(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in CHECKED
