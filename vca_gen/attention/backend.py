"""The choice between plain PyTorch and the Triton kernels. It is made at run time and never changes a parameter."""

import importlib.util
import os
from collections.abc import Mapping

import torch
from torch import nn

from vca_gen.attention.kernels import linear
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.forward_mode import in_forward_mode
from vca_gen.runtime.selfcheck.speedups import Backend

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@torch.compiler.assume_constant_result
def why_no_kernels(backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no kernel can run on this device in this format under this backend, or None."""
    if backend == "reference":
        return "it was asked for"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if _INTERPRETED:
        return "Triton's interpreter computes bf16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return "the kernels need bf16 or fp16"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an Ampere GPU or newer"
    return None


class HasKernels(nn.Module):
    """A module with a fused form beside its plain one."""

    backend: Backend = "auto"
    kernel_name: str
    tile_choices: tuple[str, ...] = ("default",)
    """The ways to launch the kernel, for the self-check to time."""
    tiles: str | None = None
    """The self-check's choice of tiles. While None, `auto` takes the plain form and `triton` the first choice."""

    def why_not_covered(self) -> str | None:
        """Why the kernels do not cover this module's options, or None."""
        return None

    def why_plain(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this module takes the plain form, or None. An explicit `triton` that cannot run is an error."""
        if (self.backend == "triton" or self.tiles) and in_forward_mode():
            return "the kernels have no forward derivative"
        reason = why_no_kernels(self.backend, device, dtype) or self.why_not_covered()
        if reason and self.backend == "triton":
            raise UserError(f"--backend triton cannot run {self.kernel_name}: {reason}. Use --backend auto.")
        if not reason and self.backend == "auto" and not self.tiles:
            return "no self-check chose the kernel"
        return reason


def set_backend(model: nn.Module, backend: Backend, tiles: Mapping[str, str] | None = None) -> None:
    """Puts every fused op in `model` on a backend.

    Args:
        model: Any module. One without fused ops is left as it is.
        backend: `reference` is plain PyTorch, `triton` the kernels, and `auto` the kernels that `tiles` names.
        tiles: For each kernel's name, the way to launch it, as the self-check reports them.
    """
    linear.use_onednn(model, backend == "auto" and linear.KERNEL_NAME in (tiles or {}))
    for module in model.modules():
        if isinstance(module, HasKernels):
            module.backend, module.tiles = backend, (tiles or {}).get(module.kernel_name)


def describe_backend(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    """What each fused op of the model will run on, and why."""
    verdicts: dict[str, list[str]] = {}
    for module in model.modules():
        if isinstance(module, HasKernels):
            reason = module.why_plain(device, dtype)
            if not reason:
                verdict = f"triton ({module.tiles or module.tile_choices[0]})"
            else:  # Without a GPU the plain form is the usual one, and needs no reason.
                verdict = f"reference ({reason})" if device.type == "cuda" else "reference"
            verdicts.setdefault(verdict, []).append(module.kernel_name)
        elif isinstance(module, linear.OneDnnLinear):
            verdicts[linear.ONEDNN] = ["linear layers"]
    return "; ".join(f"{' and '.join(dict.fromkeys(names))}: {verdict}" for verdict, names in verdicts.items())
