"""A network's derivative in forward mode, which no fused or compiled code supports."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import dual_level, make_dual, unpack_dual
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_active = False


def in_forward_mode() -> bool:
    """Whether a `forward_derivative` is being taken, in which case each fused op takes its plain form."""
    return _active


def _moves(value: object) -> bool:
    return isinstance(value, Tensor) and unpack_dual(value).tangent is not None


def _attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    return (q * (scale or q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


def _rms_norm(values: Tensor, gain: Tensor, eps: float) -> Tensor:
    return values * ((values * values).mean(-1, keepdim=True) + eps).rsqrt() * gain


def _with_constants(function: Callable[..., Tensor], moving: Tensor, *constants: Any) -> Tensor:
    """A sum, a product, a linear layer or a convolution, of which only the first argument has a tangent."""
    value, tangent = unpack_dual(moving)
    assert tangent is not None
    result = function(value, *constants)
    if function is Tensor.add:
        return make_dual(result, tangent.to(result.dtype).expand_as(result).clone())
    if function is Tensor.mul:
        return make_dual(result, tangent * constants[0])
    weight, layout = constants[0], constants[2:]
    return make_dual(result, function(tangent, weight, None, *layout))


class _SkipsZeroTangents(TorchFunctionMode):
    """torch gives each constant a tangent of zeros, which it then multiplies and adds, largely in Python. This takes
    the commonest calls by rules of their own, which about halves the time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # These two hide their constants inside, so they are spelt out.
        is_attention = function is F.scaled_dot_product_attention and kwargs.keys() <= {"scale"}
        if is_attention and all(mask is None for mask in args[3:]):
            with self:
                return _attention(*args[:3], **kwargs)
        if function is F.rms_norm and len(args[1]) == 1 and kwargs["weight"] is not None and kwargs["eps"]:
            with self:
                return _rms_norm(args[0], kwargs["weight"], kwargs["eps"])
        if function in (Tensor.mul, Tensor.add, F.linear, F.conv2d) and not kwargs:
            if function in (Tensor.mul, Tensor.add) and _moves(args[1]):
                args = args[::-1]
            if _moves(args[0]) and not any(map(_moves, args[1:])):
                return _with_constants(function, *args)
        return function(*args, **kwargs)


@functools.cache
def _load_rules_quietly() -> None:
    """torch loads its rules at the first dual tensor, through a function of its own that it warns is deprecated."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning), dual_level():
        make_dual(torch.zeros(1), torch.zeros(1))


def forward_derivative(function: Callable[..., Tensor], inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
    """How a network's output changes as its inputs move along the tangents. It is exact, and carries no gradient."""
    global _active
    _load_rules_quietly()
    _active = True
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
            dual_level(),
            _SkipsZeroTangents(),
        ):
            value, tangent = unpack_dual(function(*map(make_dual, inputs, tangents)))
    finally:
        _active = False
    return torch.zeros_like(value) if tangent is None else tangent
