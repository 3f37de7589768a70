"""Linear layers through oneDNN, for a CPU in fp32.

PyTorch's own products go through MKL, which leaves out AVX-512 on AMD's processors. Which is faster depends on the
processor, so the self-check times both.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vca_gen.runtime.forward_mode import in_forward_mode

KERNEL_NAME, ONEDNN = "linear", "oneDNN"
# With fewer rows, starting a product costs more than it saves.
FEWEST_ROWS = 256
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_LEAST_TRANSPOSED_WIDTH = 128


def why_no_onednn(device: torch.device, dtype: torch.dtype, rows: int) -> str | None:
    if device.type != "cpu" or dtype != torch.float32:
        return "it is for fp32 on a CPU"
    if not _HAS_ONEDNN:
        return "this PyTorch has no oneDNN"
    return f"it needs {FEWEST_ROWS} tokens in a batch" if rows < FEWEST_ROWS else None


# An op of our own, because the compiler takes oneDNN's only with frozen weights.
@torch.library.custom_op("vca_gen::onednn_linear", mutates_args=())
def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(count, inputs) times the transpose of (outputs, inputs), plus the bias."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@_product.register_fake
def _(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])


class _Linear(torch.autograd.Function):
    """A linear layer's forward and backward pass through oneDNN, on (count, inputs) rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.has_bias = bias is not None
        return _product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        # oneDNN copies its first operand to transpose it, which only a wide layer repays. The narrower goes first.
        if min(weight.shape) < _LEAST_TRANSPOSED_WIDTH:
            of_weight = upstream.T @ rows
        elif rows.shape[1] < upstream.shape[1]:
            of_weight = _product(rows.T, upstream.T).T.contiguous()
        else:
            of_weight = _product(upstream.T, rows.T)
        return _product(upstream, weight.T), of_weight, upstream.sum(0) if ctx.has_bias else None


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that runs through oneDNN where it can, and otherwise through `F.linear`."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if in_forward_mode() or torch.is_autocast_enabled("cpu") or why_no_onednn(rows.device, rows.dtype, len(rows)):
            return F.linear(inputs, self.weight, self.bias)
        return _Linear.apply(rows, self.weight, self.bias).view(*inputs.shape[:-1], self.out_features)


def use_onednn(model: nn.Module, on: bool) -> None:
    """Switches every plain linear layer of the model, in place. Parameters and their names stay as they are."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, OneDnnLinear):
            layer.__class__ = OneDnnLinear if on else nn.Linear
