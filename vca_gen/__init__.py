"""Class-conditional image generation with DiT, SiT and Visual-Contrast Attention. docs/api.md describes the names."""

from typing import TYPE_CHECKING, Any

__version__ = "0.5.0"

if TYPE_CHECKING:
    from vca_gen.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Imports the public names when one is first used, so that `vca-gen --help` need not wait for torch."""
    import vca_gen.public as public

    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'vca_gen' has no attribute '{name}'")
    return globals().setdefault(name, getattr(public, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
