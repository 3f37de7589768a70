"""The mixers that VCA is compared with, one file for each. Importing a file registers its mixer."""

from vca_gen.attention.rivals import (  # noqa: F401
    agent,
    cola,
    cswin,
    differential,
    efficient,
    ei,
    focused_linear,
    gmm,
    hydra,
    linear_angular,
)
