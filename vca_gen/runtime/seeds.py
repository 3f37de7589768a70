"""All randomness is a function of a seed and a few counters, so no generator's state is ever saved."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    """A 62-bit seed hashed from the parts. They are hashed since the CPU generator uses only a seed's low 32 bits."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def generator_for(*parts: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*parts))
