"""The ways to launch each kernel. The self-check times them on the user's GPU; the first of each is the default.

Triton's own autotuner is not used, because it would choose anew in every process and so make runs differ.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class VCATiles:
    """One launch configuration of the VCA kernels."""

    joined: bool
    """Run as many phases as possible in one launch.

    That moves the least memory, but limits a light phase to the occupancy of the heaviest one.
    """
    cell_block: int = 32
    """Tokens at a time in the backward phases that have cells as rows."""
    tap_block: int = 8
    """Tokens at a time in the depthwise term's backward phase."""


@dataclass(frozen=True)
class AdaLNTiles:
    """One launch configuration of the adaLN kernels."""

    block: int
    """Tokens at a time."""
    warps: int


VCA_TILES = {
    "joined": VCATiles(joined=True),
    "joined-wide": VCATiles(joined=True, cell_block=64, tap_block=16),
    "by-phase": VCATiles(joined=False),
}
ADALN_TILES = {"four-rows": AdaLNTiles(block=4, warps=4), "two-rows": AdaLNTiles(block=2, warps=4)}
