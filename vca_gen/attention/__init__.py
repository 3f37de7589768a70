"""Token mixers: the registry, and one file a mixer. Importing a file registers its mixer."""

from vca_gen.attention import (  # noqa: F401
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
    softmax,
    vca,
)
