"""Token mixers: the registry, and one file a mixer. Importing a file registers its mixer."""

from vca_gen.attention import rivals, softmax, vca  # noqa: F401
