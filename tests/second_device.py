"""A second, simulated device, on which a tensor that was left behind fails as it would on a GPU.

Its tensors lie in the CPU's memory and hold real values. Each one's storage is marked, and a torch function mode
applies CUDA's rules to the marks. It also refuses what MPS does: float64, uneven adaptive pooling, and the skipping of
a step by the fused AdamW. It knows nothing of streams, autocast or kernels.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from vca_gen.runtime.processes import current_processes

SECOND = torch.device("cpu", 1)
# These may be given tensors of both devices.
_ACROSS = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}
_INDEXING = {"__getitem__", "__setitem__"}


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_there(tensor):
    return getattr(_storage(tensor), "is_on_second_device", False)


def _marked(value, there=True):
    if isinstance(value, torch.Tensor) and not value.is_meta:
        if there and value.dtype == torch.float64:
            raise TypeError("The second device has no float64.")
        _storage(value).is_on_second_device = there
    return value


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and not each.is_meta]


def _asked_device(name, args, kwargs):
    """The device that a call names, by a keyword, or as `to` and `cpu` do."""
    if name == "cpu":
        return torch.device("cpu")
    for each in (kwargs.get("device"), *(args[1:2] if name == "to" else ())):
        if isinstance(each, torch.Tensor):
            return SECOND if is_there(each) else each.device
        if isinstance(each, str | torch.device):
            return torch.device(each)
    return None


def _divides(image, size):
    sizes = [size] * 2 if isinstance(size, int) else size
    return not any(side % cells for side, cells in zip(image.shape[2:], sizes, strict=True))


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        given = _tensors((args, kwargs))
        there = any(map(is_there, given))
        if name == "__get__" and function.__self__.__name__ == "device" and there:
            return SECOND
        if name in ("numpy", "__array__") and there:
            raise TypeError("A tensor on the second device cannot become a NumPy array.")
        asked = None if name == "_parse_to" else _asked_device(name, args, kwargs)
        if asked is not None:
            result = function(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or result.is_meta:
                return result
            if any(_storage(each) is _storage(result) for each in given):
                result = args[0] if there == (asked == SECOND) and result.dtype == args[0].dtype else result.clone()
            return _marked(result, asked == SECOND)
        if name in _ACROSS:
            return function(*args, **kwargs)
        if there and name.startswith("adaptive_") and not _divides(*args[:2]):
            raise RuntimeError("The second device pools only by windows that divide the sides.")
        if (
            there
            and name == "_fused_adamw_"
            and any(kwargs.get(key) is not None for key in ("found_inf", "grad_scale"))
        ):
            raise RuntimeError("The second device's AdamW can neither skip a step nor unscale it.")
        checked = given
        if name in _INDEXING and is_there(args[0]):  # A GPU's tensor may be indexed by the host's.
            checked = []
        if there and any(each.ndim and not is_there(each) for each in checked):
            raise RuntimeError(f"{name} was given tensors on two devices.")
        result = function(*args, **kwargs)
        if there:
            hosts = [_storage(each) for each in given if not is_there(each)]
            tree_map(_marked, [each for each in _tensors(result) if all(_storage(each) is not host for host in hosts)])
        return result


@contextlib.contextmanager
def second_device():
    """Makes every job take the second device, as it would take a GPU."""
    with (
        mock.patch.object(current_processes(), "device", SECOND),
        mock.patch("vca_gen.sampling.pipeline.default_device", return_value=SECOND),
        _Rules(),
    ):
        yield
