"""The ways to launch each kernel. The self-check times them on the user's card; the first of each is the default.

Triton's own autotuner is not used, because it would choose anew in every process and so make runs differ.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class VCATiles:
    joined: bool
    """Run as many phases in one launch as may be. That moves the least memory, but a light phase then keeps only as
    many programs on a multiprocessor as the heaviest one does."""
    cell_block: int = 32
    """Tokens at a time in the backward phases that have cells as rows."""
    tap_block: int = 8
    """Tokens at a time in the depthwise term's backward phase."""


@dataclass(frozen=True)
class AdaLNTiles:
    block: int
    """Tokens at a time."""
    warps: int


VCA_TILES = {
    "joined": VCATiles(joined=True),
    "joined-wide": VCATiles(joined=True, cell_block=64, tap_block=16),
    "by-phase": VCATiles(joined=False),
}
ADALN_TILES = {"four-rows": AdaLNTiles(block=4, warps=4), "two-rows": AdaLNTiles(block=2, warps=4)}
